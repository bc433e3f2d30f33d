"""The device, the package versions, and the global state that a run must restore."""

import platform
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import product

import numpy as np
import torch
from torch.backends import cudnn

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
_EXTRAS = ("foolbox", "pyautoattack")
"""The versions of these packages are recorded only if an attack of the run has imported them."""
_PRECISION_SCOPES = (
    ("generic", "all"),
    *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")),
)
"""These are the backends and operations for which torch has an `fp32_precision` flag."""


def choose_device(name: str | None) -> torch.device:
    if name is None or name.lower() == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.lower().partition(":")[0] == "mps":
        raise InputError(
            f"--device {name} is not supported: Apple's MPS has no float64, which parts of the "
            "evaluation need. Use --device cpu."
        )
    try:
        device = torch.device(name.lower())
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise InputError(
            f"--device {name} is not available on this machine (usable GPUs: "
            f"{_usable_gpus()}). Use --device cpu, or leave it out."
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"{device} ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"


def versions() -> dict[str, str]:
    extras = [package for package in _EXTRAS if sys.modules.get(package)]
    libraries = {package: version(package) for package in (*_PACKAGES, *extras)}
    return {"advharness": __version__, "python": platform.python_version(), **libraries}


def seed_everything(seed: int) -> None:
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # `torch.manual_seed` is slow here, as it formats a stack trace for each absent device.
        torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)


@contextmanager
def isolated() -> Iterator[None]:
    """Turn on exact kernels and gradients, then restore the caller's modes and random state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with (
            _restoring_kernel_flags(),
            torch.random.fork_rng(range(_usable_gpus()), device_type="cuda"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
        ):
            use_exact_kernels()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def use_exact_kernels() -> None:
    """Use deterministic float32 kernels, so that neither TF32 nor bfloat16 decides a verdict."""
    # torch has old and new flags for precision, and refuses to read the old if the two disagree.
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for scope in _PRECISION_SCOPES:
        _set_precision(scope, "ieee")
    cudnn.deterministic, cudnn.benchmark = True, False


@contextmanager
def _restoring_kernel_flags() -> Iterator[None]:
    """Restore torch's kernel flags when the block ends."""
    switches = cudnn.enabled, cudnn.deterministic, cudnn.benchmark
    precisions = {}
    # An unset flag reads as the flag above it, so each is cleared before those below it are read.
    for scope in _PRECISION_SCOPES:
        precisions[scope] = torch._C._get_fp32_precision_getter(*scope)
        _set_precision(scope, "none")
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        allow_tf32 = cudnn.allow_tf32
    except RuntimeError:  # torch raises this if the old flag disagrees with the cleared ones.
        allow_tf32 = True
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = allow_tf32
        for scope, precision in precisions.items():
            _set_precision(scope, precision)
        cudnn.enabled, cudnn.deterministic, cudnn.benchmark = switches


def _set_precision(scope: tuple[str, str], precision: str) -> None:
    # torch.backends has no attribute that sets ("mkldnn", "all").
    torch._C._set_fp32_precision_setter(*scope, precision)


def _usable_gpus() -> int:
    """Count the GPUs. `device_count` alone includes those whose driver is too old for torch."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
