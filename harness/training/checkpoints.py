"""The state of an unfinished training run, saved after each epoch."""

import io
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from harness.core.storage import require_format, write_bytes

FORMAT = 1


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer, history: list[dict[str, float]]
) -> None:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **state}, buffer)
    write_bytes(path, buffer.getvalue())


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> list[dict[str, float]]:
    """Restore the last finished epoch and return the history; empty if none or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load skips the checksums
                return []
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        return []
    require_format(state["format"], FORMAT, path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    history: list[dict[str, float]] = state["history"]
    return history
