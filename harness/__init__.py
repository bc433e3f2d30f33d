"""How an image classifier holds up under attack, and whether it can tell that it is attacked.

The names in `__all__` are the public interface. Everything in submodules is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness import builtin as _builtin  # noqa: F401  (registers the built-in names)
from harness.core.errors import InputError, ModelError
from harness.core.info import DatasetInfo, Framing, Recipe
from harness.core.registry import register_attack, register_model

if TYPE_CHECKING:
    from harness.analysis.results import Results
    from harness.api import evaluate
    from harness.core.adapter import ModelAdapter, Prediction
    from harness.core.attack import Attack, AttackTask

__version__ = "0.2.1"
__all__ = [
    "Attack",
    "AttackTask",
    "DatasetInfo",
    "Framing",
    "InputError",
    "ModelAdapter",
    "ModelError",
    "Prediction",
    "Recipe",
    "Results",
    "evaluate",
    "register_attack",
    "register_model",
]

# Imported on first use, so that `--help` and `list` start without torch.
_LAZY = {
    "Attack": "core.attack",
    "AttackTask": "core.attack",
    "ModelAdapter": "core.adapter",
    "Prediction": "core.adapter",
    "Results": "analysis.results",
    "evaluate": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    return getattr(importlib.import_module(f"harness.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
