"""A network on one ℓ∞ region, reduced to its unstable ReLUs.

Within the region every stable ReLU is linear. So the input y of each unstable ReLU is an affine
function of the pixels x and of the outputs z = relu(y) of the unstable ReLUs before it:

    y = W·(x, z) + b ± e        l ≤ y ≤ u

The error e is the most that the model's float32 rounding can add. A margin is such a function too.
Whatever the architecture, a pass through this form takes one product for each layer of ReLUs.

Each pixel is rescaled to [−1, 1], and each y is divided by the width of its first bounds. The
search therefore does not depend on the units in which a network's neurons happen to be.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.branching.matrix import Matrix

# These sizes are our choices. A CPU is fastest while a batch stays in its cache.
_VALUES_PER_THREAD = 2**17
_VALUES_ON_A_GPU = 2**24
_BATCH_SIZES = (8, 4096)


class ReluLayer(NamedTuple):
    neurons: slice
    """The layer's rows among all unstable ReLUs."""
    outputs: slice
    """Its rows among the variables (x, z). The layer reads the variables before those."""
    weights: Matrix
    cut_weights: Matrix
    """The matrix M of `cuts.py`."""
    abs_cut_weights: Matrix


class Objectives(NamedTuple):
    """Affine functions of the variables (x, z) that are to be bounded from below."""

    weights: Tensor
    """Variables × functions."""
    constants: Tensor

    def select(self, indices: Tensor, dtype: torch.dtype) -> "Objectives":
        weights = self.weights.to(dtype).index_select(1, indices)
        return Objectives(weights, self.constants[indices].to(dtype))


@dataclass(frozen=True)
class ReducedNetwork:
    """The tensors are float64 columns, with a row for each unstable ReLU."""

    pixels: int
    layers: tuple[ReluLayer, ...]
    bias: Tensor
    error: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def relus(self) -> int:
        return len(self.bias)

    @property
    def batch_size(self) -> int:
        """The number of subdomains to bound at once."""
        values = _VALUES_ON_A_GPU
        if self.bias.device.type == "cpu":
            values = _VALUES_PER_THREAD * torch.get_num_threads()
        fewest, most = _BATCH_SIZES
        return min(max(values // (self.pixels + self.relus), fewest), most)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the variables (x, z) and the ReLUs' inputs y."""
        y = self.bias.to(x).repeat(1, x.shape[1])
        variables = torch.cat([x, y])
        for layer in self.layers:
            inputs = y[layer.neurons].add_(layer.weights.times(variables[: layer.outputs.start]))
            variables[layer.outputs] = inputs.relu()
        return variables, y
