"""Optional dependencies."""

import importlib
from typing import Any

from harness.core.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"This needs {package}, which could not be imported ({error}). Install it with "
            f'`pip install {package}`, or `pip install ".[{extra}]"` in the advharness checkout.'
        ) from error
