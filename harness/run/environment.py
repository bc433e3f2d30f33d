"""The device, the package versions, and global state that a run must put back."""

import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
import torch

from harness import __version__
from harness.core.errors import InputError

_PACKAGES = (
    "torch",
    "torchvision",
    "adversarial-robustness-toolbox",
    "gpytorch",
    "numpy",
    "pandas",
)


def choose_device(name: str | None) -> torch.device:
    # Apple's MPS is never the default: it has no float64, which the GP needs.
    if name is None or name.lower() == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.lower())
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise InputError(
            f"--device {name} is not available on this machine (GPUs found: "
            f"{torch.cuda.device_count()}). Use --device cpu, or leave it out."
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({platform.machine()}, {torch.get_num_threads()} threads)"


def versions() -> dict[str, str]:
    own = {"advharness": __version__, "python": platform.python_version()}
    return own | {package: version(package) for package in _PACKAGES}


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)


@contextmanager
def isolated() -> Iterator[None]:
    """Full precision and gradients inside; the caller's modes and random state afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:  # TF32 and bfloat16 must never decide a verdict
            backend.fp32_precision = "ieee"
        with (
            torch.random.fork_rng(range(torch.cuda.device_count())),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
        ):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
