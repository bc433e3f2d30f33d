"""Choosing the adapter for any kind of model that a user can pass."""

import inspect
from typing import Any

from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError
from harness.core.info import DatasetInfo
from harness.loading.adapters.function import FunctionAdapter
from harness.loading.adapters.sklearn import EstimatorAdapter, is_estimator
from harness.models.declarations import module_declaration

MODEL_KINDS = "a torch.nn.Module, a fitted scikit-learn classifier or a function"


class ModuleAdapter(ModelAdapter):
    """A plain `nn.Module`, which is taken as trained."""

    _network_name = "network"

    def __init__(self, dataset: DatasetInfo, network: nn.Module) -> None:
        super().__init__(dataset)
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return self.network(images)


def is_model(value: object) -> bool:
    """Return whether the value is a module, a scikit-learn classifier or a function."""
    return (callable(value) and not inspect.isclass(value)) or is_estimator(value)


def adapter_for(model: Any, dataset: DatasetInfo) -> ModelAdapter:
    """Wrap the model if it needs it, and apply what its attributes declare about its input."""
    if isinstance(model, ModelAdapter):
        is_users = not type(model).__module__.startswith("harness.")
        if is_users and model.class_names is None and not model.recipe():
            module_declaration(model).apply_to(model)
        return model
    if isinstance(model, nn.Module):
        declared = module_declaration(model)
        adapter = ModuleAdapter(dataset, model)
        declared.require_task(f"The {type(model).__name__}", dataset)
        declared.apply_to(adapter)
        return adapter
    if not is_model(model):
        raise ModelError(f"its factory returned {type(model).__name__}. Return {MODEL_KINDS}.")
    if is_estimator(model):
        return EstimatorAdapter(dataset, model)
    return FunctionAdapter(dataset, model)
