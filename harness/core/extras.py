"""Optional dependencies."""

import importlib
from typing import Any

from harness.core.errors import InputError

_PACKAGES = {"imagecorruptions": "imagecorruptions-imaug"}
"""Where the name to install is not the name to import."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        root = module.partition(".")[0]
        package = _PACKAGES.get(root, root)
        raise InputError(
            f"This needs {package}, which could not be imported ({error}). Install it with "
            f'`pip install {package}`, or `pip install ".[{extra}]"` in the advharness checkout.'
        ) from error
