"""Writing a model folder of the kind that transformers or timm saved."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from harness.toolkit import import_extra

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def save_like(network: Any, state: Mapping[str, Tensor], original: Path, folder: Path) -> None:
    """Save a network that was loaded from `original`. A LoRA adapter is saved as merged."""
    folder.mkdir(exist_ok=True)
    if not hasattr(network, "save_pretrained"):
        shutil.copyfile(original / "config.json", folder / "config.json")
        safetensors.torch.save_file(dict(state), folder / "model.safetensors")
        return
    network.save_pretrained(folder, state_dict=dict(state))
    utils = import_extra("transformers.utils", "hf")
    # An adapter's folder may leave the processor to its base model, which is in the cache by now.
    for source in (str(original), network.config.name_or_path):
        found = (
            utils.cached_file(
                source, name, local_files_only=True, _raise_exceptions_for_missing_entries=False
            )
            for name in _PROCESSOR_FILES
        )
        if files := [Path(file) for file in found if file]:
            for file in files:
                shutil.copyfile(file, folder / file.name)
            return
