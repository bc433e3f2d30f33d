"""Giving an adapter to whatever a user brings."""

from typing import Any

from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError
from harness.core.info import DatasetInfo


class ModuleAdapter(ModelAdapter):
    """A module that knows nothing of the harness. It is taken as trained."""

    def __init__(self, dataset: DatasetInfo, network: nn.Module) -> None:
        super().__init__(dataset)
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return self.network(images)


def adapter_for(model: object, dataset: DatasetInfo) -> ModelAdapter:
    if isinstance(model, ModelAdapter):
        return model
    if isinstance(model, nn.Module):
        return ModuleAdapter(dataset, model)
    raise ModelError(f"its factory returned {type(model).__name__}. Return a torch.nn.Module.")
