"""Trained weights, kept under a hash of the model, its recipe, the data and the seed."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError
from harness.core.storage import cache_folder, digest, require_format, write_bytes
from harness.data.splits import hold_out
from harness.training.loop import History, Job, train

FORMAT = 1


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


def load_or_train(
    model: ModelAdapter,
    job: Job,
    path: Path,
    device: torch.device,
    report: Callable[[int, History], None],
) -> History:
    """Give `model` its trained weights, and return the history of their training."""
    if (history := load(model, path)) is not None:
        return history
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if (history := load(model, path)) is not None:  # another run trained it meanwhile
            return history
        checkpoint = path.with_suffix(".checkpoint")
        history = train(model, job, device, checkpoint, report)
        accuracy = history[-1]["validation_accuracy"]
        if not _beats_guessing(accuracy, job):
            checkpoint.unlink(missing_ok=True)
            raise ModelError(
                f"it failed to learn: {accuracy:.1%} on the validation images is no better than "
                "guessing. Nothing was cached. Check the labels, or raise --epochs."
            )
        _save(model, history, path)
        checkpoint.unlink(missing_ok=True)
        return history


def load(model: ModelAdapter, path: Path) -> History | None:
    """Load cached weights. None means that there are none, or that the file is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        state = safetensors.torch.load(path.read_bytes())
        version, checksum = int(metadata["format"]), metadata.get("checksum")
    except Exception:
        return None
    require_format(version, FORMAT, path)
    if checksum != digest(state_hash(state), metadata.get("history")):
        return None
    model.load_state_dict(state)
    history: History = json.loads(metadata["history"])
    return history


def find(file_name: str, weights_hash: str) -> Path | None:
    """The cached file that holds these weights."""
    path = cache_folder() / Path(file_name).name
    try:
        state = safetensors.torch.load(path.read_bytes())
    except Exception:
        return None
    return path if state_hash(state) == weights_hash else None


def state_hash(state: Mapping[str, object]) -> str:
    hashed = hashlib.sha256()
    for key, value in sorted(_tensors(state).items()):
        hashed.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
        hashed.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def _tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _save(model: ModelAdapter, history: History, path: Path) -> None:
    state = {
        key: value.cpu().clone(memory_format=torch.contiguous_format)
        for key, value in _tensors(model.state_dict()).items()
    }
    text = json.dumps(history)
    metadata = {"format": str(FORMAT), "history": text, "checksum": digest(state_hash(state), text)}
    write_bytes(path, safetensors.torch.save(state, metadata))


def _beats_guessing(accuracy: float, job: Job) -> bool:
    """Whether it beats always naming the commonest class, by a margin that luck rarely gives."""
    labels = job.split.labels[hold_out(job.split)[1]]
    guess = np.bincount(labels).max() / len(labels)
    luck = 2 * math.sqrt(guess * (1 - guess) / len(labels))
    return bool(accuracy >= min(guess + luck, (1 + guess) / 2))
