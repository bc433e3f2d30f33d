"""Evaluates the adversarial robustness of image classifiers, and of their attack detectors.

The names in `__all__` here and in `harness.toolkit` are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness import builtin as _builtin  # noqa: F401  (This registers the built-in names.)
from harness.core.errors import InputError, ModelError
from harness.core.info import DatasetInfo, Framing, ModelTraits, Recipe
from harness.core.registry import register_attack, register_model, register_threat
from harness.core.traits import Traits

if TYPE_CHECKING:
    from harness.analysis.results import Results
    from harness.api import evaluate, load
    from harness.core.adapter import ModelAdapter, Prediction
    from harness.core.attack import Attack, AttackTask, Proposal
    from harness.core.bpda.straight_through import bpda
    from harness.core.threat import Ball, Legal, Threat
    from harness.hardening.api import harden
    from harness.monitoring import robust_accuracy

__version__ = "0.8.0"
__all__ = [
    "Attack",
    "AttackTask",
    "Ball",
    "DatasetInfo",
    "Framing",
    "InputError",
    "Legal",
    "ModelAdapter",
    "ModelError",
    "ModelTraits",
    "Prediction",
    "Proposal",
    "Recipe",
    "Results",
    "Threat",
    "Traits",
    "bpda",
    "evaluate",
    "harden",
    "load",
    "register_attack",
    "register_model",
    "register_threat",
    "robust_accuracy",
]

# These names are imported on first use, so that `--help` and `list` start without torch.
_LAZY = {
    "Attack": "core.attack",
    "AttackTask": "core.attack",
    "Ball": "core.threat",
    "Legal": "core.threat",
    "ModelAdapter": "core.adapter",
    "Prediction": "core.adapter",
    "Proposal": "core.attack",
    "Results": "analysis.results",
    "Threat": "core.threat",
    "bpda": "core.bpda.straight_through",
    "evaluate": "api",
    "harden": "hardening.api",
    "load": "api",
    "robust_accuracy": "monitoring",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    return getattr(importlib.import_module(f"harness.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
