"""A checkpoint holds the state of unfinished training, and is saved after each epoch."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.core.storage import require_format, write_bytes
from harness.training.counters import Counters, set_counters
from harness.training.stored import History, StoredWeights, TrainingFingerprint

FORMAT = 1
"""This is the version of a checkpoint's layout. A file of a later version is refused."""


def save_checkpoint(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer,
    history: History,
    counters: Counters,
    fingerprint: TrainingFingerprint | None,
) -> None:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
    write_saved(path, {**state, "counters": counters, "evidence": fingerprint})


def read_checkpoint(path: Path) -> StoredWeights | None:
    """Return the checkpoint's weights, or None if the file is missing or damaged."""
    saved = read_saved(path)
    return StoredWeights(saved["model"], saved["history"], saved.get("evidence")) if saved else None


def resume(path: Path, model: nn.Module, optimizer: Optimizer) -> History:
    """Restore the last finished epoch. The history is empty if the file is missing or damaged."""
    if not (saved := read_saved(path)):
        return []
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    set_counters(model, saved.get("counters", {}))
    history: History = saved["history"]
    return history


def write_saved(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **content}, buffer)
    write_bytes(path, buffer.getvalue())


def read_saved(path: Path) -> dict[str, Any]:
    """Return what `write_saved` wrote, or nothing if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # `torch.load` does not check the checksums.
                return {}
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        return {}
    require_format(saved["format"], FORMAT, path)
    return saved
