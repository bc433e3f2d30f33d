"""BPDA (Athalye, Carlini and Wagner, 2018): gradients through a step that has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import ModelError


def bpda(function: Callable[[Tensor], Any]) -> nn.Module:
    """A module that applies `function` forwards, and passes the gradient through unchanged.

    `function` gets a tensor with no graph, and returns a tensor or an array of the same shape.
    """
    return _StraightThrough(function)


class _StraightThrough(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor) -> Tensor:
        with torch.no_grad():
            result = torch.as_tensor(self.function(values.detach().clone())).to(values)
        if result.shape != values.shape:
            raise ModelError(
                f"the function in harness.bpda turned the shape {tuple(values.shape)} into "
                f"{tuple(result.shape)}. It must keep the shape: resize outside it."
            )
        # The difference is exactly zero, so the function's result is not rounded.
        return result + (values - values.detach())
