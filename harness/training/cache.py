"""Trained weights, kept under a hash of the model, its recipe, the data and the seed.

Trainings that share that key but behave differently lie side by side, as KEY.VARIANT.
"""

import glob
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.storage import (
    PARTIAL_SUFFIX,
    atomic,
    cache_folder,
    digest,
    file_digest,
    require_format,
)
from harness.core.tensors import is_packed_by_torchao
from harness.training.loop import Job
from harness.training.stored import History, Stored

FORMAT = 1
_SUPERSEDED = "superseded"


def weights_path(name: str, code: str, model: ModelAdapter, job: Job) -> Path:
    # Fields at their defaults are left out, so that a new field keeps old weights findable.
    recipe = {
        field.name: getattr(job.recipe, field.name)
        for field in fields(job.recipe)
        if getattr(job.recipe, field.name) != field.default
    }
    shapes = {key: list(value.shape) for key, value in _tensors(model.state_dict()).items()}
    key = digest(name, code, shapes, recipe, job.split.fingerprint, job.seed, job.most_images)
    label = re.sub(r"[^\w-]+", "_", f"{name}-{model.dataset.name}", flags=re.ASCII)[:60]
    return cache_folder() / f"{label}-{key}.safetensors"


def variant(path: Path, tag: str) -> Path:
    return path.with_name(f"{_key_of(path)}.{tag}{path.suffix}")


def variants(path: Path) -> list[Path]:
    """The files of this kind under the same key, itself among them if it exists."""
    return sorted(path.parent.glob(f"{glob.escape(_key_of(path))}*{path.suffix}"))


def find(file_name: str, weights_hash: str) -> Path | None:
    """The cached file with these weights, also if it was set aside."""
    name = Path(file_name).name
    for folder in (cache_folder(), cache_folder() / _SUPERSEDED):
        for path in variants(folder / name):
            if (stored := read(path)) and state_hash(stored.state) == weights_hash:
                return path
    return None


def read(path: Path) -> Stored | None:
    """None means that there is no such file, or that it is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        state = safetensors.torch.load(path.read_bytes())
        version, checksum = int(metadata["format"]), metadata.get("checksum")
        evidence = json.loads(metadata.get("evidence", "null"))
    except Exception:
        return None
    require_format(version, FORMAT, path)
    if checksum != digest(state_hash(state), metadata.get("history")):
        return None
    return Stored(state, json.loads(metadata["history"]), evidence)


def load(model: ModelAdapter, path: Path) -> History | None:
    """Give `model` the weights in this file, and return the history of their training."""
    if (stored := read(path)) is None:
        return None
    model.load_state_dict(stored.state)
    return stored.history


def save(stored: Stored, path: Path, replaced: list[Path]) -> Path:
    """Write to `path`, or beside it if other weights stay there. Hold its lock meanwhile."""
    state = {
        key: value.cpu().clone(memory_format=torch.contiguous_format)
        for key, value in _tensors(stored.state).items()
    }
    history, weights_hash = json.dumps(stored.history), state_hash(state)
    metadata = {
        "format": str(FORMAT),
        "history": history,
        "checksum": digest(weights_hash, history),
    }
    if stored.evidence:
        metadata["evidence"] = json.dumps(stored.evidence)
    if path not in replaced and read(path):
        path = variant(path, digest(weights_hash, stored.evidence))
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(state, metadata))
        set_aside(replaced)
    return path


def set_aside(paths: Iterable[Path]) -> None:
    for path in paths:
        folder = path.parent / _SUPERSEDED
        folder.mkdir(exist_ok=True)
        path.replace(variant(folder / path.name, file_digest(path)))


def lock(path: Path) -> FileLock:
    """Every writer of the files under this key holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def remove_leftovers() -> None:
    """Remove the half-written files of killed runs. While any run trains, they may be its own."""
    folder = cache_folder()
    if leftovers := list(folder.glob(f".*{PARTIAL_SUFFIX}")):
        with suppress(Timeout, OSError):  # the folder may be read-only
            for path in folder.glob("*.lock"):
                with FileLock(path, blocking=False):
                    pass
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)


def state_hash(state: Mapping[str, object]) -> str:
    hashed = hashlib.sha256()
    for key, value in sorted((_tensors(state) | unpacked(state)).items()):
        hashed.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
        hashed.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def unpacked(state: Mapping[str, object]) -> dict[str, Tensor]:
    """The weights of quantised layers, as floats. Those of a linear one lie in a tuple."""
    found: dict[str, Tensor] = {}
    for key, value in state.items():
        packed = value if key.endswith("._packed_params") and isinstance(value, tuple) else ()
        found |= {f"{key}.{at}": each for at, each in enumerate(packed) if each is not None}
        if isinstance(value, Tensor) and (value.is_quantized or is_packed_by_torchao(value)):
            found[key] = value
    return {key: value.dequantize() for key, value in found.items()}


def _tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _key_of(path: Path) -> str:
    return path.name.partition(".")[0]
