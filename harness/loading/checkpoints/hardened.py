"""Reading the weights file that `harden` wrote, with the record of its training."""

import json
from pathlib import Path

import safetensors.torch
from torch import nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError, describe
from harness.core.storage import require_format
from harness.records.hardening import FORMAT, Hardening

RECORD_KEY = "advharness_hardening"
"""The record is stored in the file's metadata under this key."""


def own_network(adapter: ModelAdapter) -> nn.Module:
    """Return the user's own architecture, without what the harness has put around it."""
    if adapter._is_wrapper:
        assert isinstance(adapter._inner, ModelAdapter)
        return own_network(adapter._inner)
    return adapter.get_submodule(adapter._network_name)


def read_hardening(path: Path) -> Hardening:
    if not path.is_file():
        raise InputError(f"The hardened weights {path} are not a file. Check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = file.metadata()[RECORD_KEY]
        require_format(json.loads(record)["format"], FORMAT, path)
        return Hardening.from_json(record)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or was not written by harden. Copy it again. Other checkpoints go "
            "after --weights."
        ) from error


def load_hardened(adapter: ModelAdapter, path: Path) -> None:
    """Replace the original's weights. All that its checkpoint declared still applies."""
    try:
        own_network(adapter).load_state_dict(safetensors.torch.load(path.read_bytes()))
    except RuntimeError as error:
        raise InputError(
            f"{path} was hardened from another architecture ({describe(error)[:200]}). Give the "
            "model that harden was given."
        ) from error
