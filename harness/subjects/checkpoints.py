"""Users' checkpoints: PyTorch and safetensors files. Pickled code is never run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from harness.core.errors import InputError, describe, some

_NESTS = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")
_WRAPPERS = ("module", "_orig_mod")


def load_weights(model: nn.Module, path: Path, name: str) -> None:
    """Load `path` into the model, or into the one network inside it that has the same keys."""
    state = _unwrapped(_read(path))
    # Lightning saves its network under "model.".
    states = [state, {key.removeprefix("model."): value for key, value in state.items()}]
    holders = [*(child for child in model.children() if _holds_all_parameters(child, model)), model]
    attempts = [(holder, tensors) for holder in holders for tensors in states]
    holder, state = min(attempts, key=lambda pair: len(_keys(pair[0]).keys() ^ pair[1].keys()))
    keys, own = _keys(holder), holder.state_dict()
    shared = keys.keys() & state.keys()
    faults = {
        "Missing keys": keys.keys() - shared,
        "Extra keys": state.keys() - shared,
        "Wrong shapes": {key for key in shared if state[key].shape != own[keys[key]].shape},
    }
    if listed := [f"{kind}: {some(sorted(found), 12)}." for kind, found in faults.items() if found]:
        raise InputError(
            f"{path} does not fit {name}. {' '.join(listed)} Use the checkpoint of this "
            "architecture."
        )
    holder.load_state_dict({keys[key]: value for key, value in state.items()})


def _holds_all_parameters(child: nn.Module, model: nn.Module) -> bool:
    return len(list(child.parameters())) == len(list(model.parameters()))


def _keys(model: nn.Module) -> dict[str, str]:
    return {_bare(key): key for key in model.state_dict()}


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist. Check the path.")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds pickled objects besides tensors, which could run code, or is no "
            "checkpoint. Save it with torch.save(model.state_dict(), FILE)."
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot read the checkpoint {path} ({describe(error)[:200]}). Copy it again."
        ) from error


def _unwrapped(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {}
    for nest in _NESTS:
        if isinstance(content.get(nest), Mapping):
            return _unwrapped(content[nest])
    return {_bare(str(key)): value for key, value in content.items() if isinstance(value, Tensor)}
