"""Importing optional dependencies."""

import importlib
from typing import Any

from harness.core.errors import InputError

_PACKAGES = {"imagecorruptions": "imagecorruptions-imaug", "faster_coco_eval": "faster-coco-eval"}
"""The package to install for a module, where the two names differ."""


def import_extra(module: str, extra: str) -> Any:
    """Import a module, or raise an `InputError` that names its package and our `extra` for it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        root = module.partition(".")[0]
        package = _PACKAGES.get(root, root)
        raise InputError(
            f"This needs {package}, which could not be imported ({error}). Install it with "
            f'`pip install {package}`, or `pip install ".[{extra}]"` in the advharness checkout.'
        ) from error
