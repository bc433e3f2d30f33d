"""Building a `ReducedNetwork` from CROWN's bounds, one layer of ReLUs at a time.

Each layer's bounds are optimised, with cuts, on the part of the reduced network that exists so far.
A ReLU that this shows to be stable is left out.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.bounds.coefficients import Coefficients
from harness.verification.bounds.crown import Crown
from harness.verification.bounds.relaxations import Activation
from harness.verification.branching.beta_crown import BetaCrown, Subdomains, sound_bounds
from harness.verification.branching.cuts import common_part
from harness.verification.branching.matrix import Matrix
from harness.verification.branching.reduced import Objectives, ReducedNetwork, ReluLayer
from harness.verification.graph.checked import MIN_MARGIN
from harness.verification.graph.layers import Layer

# These values are our choices.
_STEPS = 8
_MOST_WEIGHTS = 2**24
"""The reduced network may have this many nonzero weights, which take up to about 1 GB."""
_WEIGHTS_AT_ONCE = 2**21
_PRICE_OF_A_CUT = 0.01
"""A cut needs the bounds of its own linear functions. Those replace bounds that were tighter, as
intervals can be, only if that costs less than this share of their width."""


class Unsolvable(Exception):
    """More time would not settle this image, as when its bounds are infinite."""


class _Affine(NamedTuple):
    """Functions W·(x, z) + b ± e, with one in each row."""

    weights: Tensor
    bias: Tensor
    error: Tensor


class _Neurons(NamedTuple):
    """Some of a layer's unstable ReLUs, with one in each row. The matrices are sparse."""

    indices: Tensor
    width: Tensor
    weights: Tensor
    cut_weights: Tensor
    bias: Tensor
    error: Tensor
    lower: Tensor
    upper: Tensor


class Reducer:
    """The constructor builds `network`, and tightens the bounds of `crown` in place.

    `require_time` is called between steps, and may raise to end the work.
    """

    def __init__(self, crown: Crown, require_time: Callable[[], None]) -> None:
        self._crown, self._require_time = crown, require_time
        region = crown.region
        self._centre = (region.upper + region.lower).flatten() / 2
        self._scales = (region.upper - region.lower).flatten() / 2
        """The size of one unit of each variable (x, z)."""
        self._unstable: dict[Activation, Tensor] = {}
        self._weight_count = 0
        none = self._centre.new_zeros(0, 1)
        self.network = ReducedNetwork(len(self._centre), (), none, none, none, none)
        for relu in crown.network.activations:
            if not all(bound.isfinite().all() for bound in crown.intermediate_bounds[relu]):
                raise Unsolvable
            if len(crown.unstable_neurons(relu)):
                self._add_layer(relu)

    def margins(self, label: int, other_classes: Tensor) -> Objectives:
        """Return functions that are above 0 only where the margin is verified."""
        crown = self._crown
        C = crown.margin_coefficients(label, other_classes)
        weights, bias, error = self._affine(crown.network.output, C)
        if not error.isfinite().all():
            raise Unsolvable
        return Objectives(weights.T.contiguous(), bias - error - MIN_MARGIN)

    def image(self, x: Tensor) -> Tensor:
        """Return the 1×C×H×W image at a point of the reduced network's pixels."""
        return (self._centre + self._scales[: len(x)] * x).view_as(self._crown.region.image)

    def _add_layer(self, relu: Activation) -> None:
        network, variables = self.network, len(self._scales)
        size = min(self._crown.network.rows_per_pass, _WEIGHTS_AT_ONCE // variables + 1)
        parts = [
            self._neurons(relu, part) for part in self._crown.unstable_neurons(relu).split(size)
        ]
        new = _Neurons._make(map(torch.cat, zip(*parts, strict=True)))
        if not (count := len(new.indices)):
            return
        layer = ReluLayer(
            slice(network.relus, network.relus + count),
            slice(variables, variables + count),
            Matrix(new.weights),
            Matrix(new.cut_weights),
            Matrix(new.cut_weights.abs()),
        )
        self.network = ReducedNetwork(
            network.pixels,
            (*network.layers, layer),
            bias=torch.cat([network.bias, new.bias[:, None]]),
            error=torch.cat([network.error, new.error[:, None]]),
            lower=torch.cat([network.lower, new.lower[:, None]]),
            upper=torch.cat([network.upper, new.upper[:, None]]),
        )
        self._unstable[relu], self._scales = new.indices, torch.cat([self._scales, new.width])

    def _neurons(self, relu: Activation, indices: Tensor) -> _Neurons:
        """Tighten the bounds of these neurons, and return those that stay unstable."""
        crown = self._crown
        old_lower, old_upper = (
            bound.flatten()[indices] for bound in crown.intermediate_bounds[relu]
        )
        width = old_upper - old_lower
        old_lower, old_upper = old_lower / width, old_upper / width
        weights, bias, error = self._affine(
            relu.sources[0], crown.neuron_coefficients(relu, indices)
        )
        inputs = _Affine(weights.div_(width[:, None]), bias / width, error / width)
        lower, upper, cut_weights = self._linear_bounds(inputs)
        # A cut is sound only with the very l and u that came with its M. So a neuron that keeps a
        # tighter bound from before gets an M of 0.
        has_cut = (lower > old_lower - _PRICE_OF_A_CUT) & (upper < old_upper + _PRICE_OF_A_CUT)
        lower = lower.where(has_cut, lower.fmax(old_lower))
        upper = upper.where(has_cut, upper.fmin(old_upper))
        both_bounds = torch.cat([indices, indices + relu.shape.numel()])
        crown.tighten(relu, both_bounds, torch.cat([lower * width, -upper * width]))
        kept = relu.is_unstable(*crown.intermediate_bounds[relu]).flatten()[indices]
        cut_weights = cut_weights.masked_fill(~has_cut[:, None], 0)
        matrices = [matrix[kept].to_sparse() for matrix in (inputs.weights, cut_weights)]
        self._weight_count += sum(len(matrix.values()) for matrix in matrices)
        if self._weight_count > _MOST_WEIGHTS:
            raise Unsolvable
        vectors = (vector[kept] for vector in (inputs.bias, inputs.error, lower, upper))
        return _Neurons._make([indices[kept], width[kept], *matrices, *vectors])

    def _linear_bounds(self, inputs: _Affine) -> tuple[Tensor, Tensor, Tensor]:
        """Return l, u and the matrix M of `cuts.py`."""
        weights, bias, error = inputs
        if not self.network.layers:
            radius = weights.abs().sum(1) + error
            return bias - radius, bias + radius, weights
        parts = []
        for rows in torch.arange(len(bias), device=bias.device).split(self.network.batch_size // 2):
            self._require_time()
            objectives = Objectives(
                torch.cat([weights[rows], -weights[rows]]).T.contiguous(),
                torch.cat([bias[rows] - error[rows], -bias[rows] - error[rows]]),
            )
            start = Subdomains.whole_region(self.network, 2 * len(rows))
            in_float32 = Objectives._make(part.float() for part in objectives)
            beta_crown = BetaCrown(self.network, in_float32, start.splits)
            optimised = beta_crown.optimise(start, _STEPS, is_warm=False).subdomains
            bounds, on_pixels = sound_bounds(self.network, objectives, optimised)
            (lower, minus_upper), (below, minus_above) = bounds.chunk(2), on_pixels.T.chunk(2)
            parts.append((lower, -minus_upper, common_part(below, -minus_above)))
        lower, upper, cut_weights = map(torch.cat, zip(*parts, strict=True))
        return lower, upper, cut_weights

    def _affine(self, start: Layer, C: Coefficients) -> _Affine:
        """Write C·(the output of `start`) in the variables (x, z) that exist so far."""
        self._require_time()
        on_outputs = {
            relu: C.values.new_zeros(len(C.values), len(indices))
            for relu, indices in self._unstable.items()
        }

        def substitute(relu: Activation, A: Coefficients) -> tuple[Coefficients, float]:
            """Keep the coefficients of the unstable neurons, and pass on those of active ones."""
            if relu in on_outputs:
                on_outputs[relu] = A.to_dense().values.flatten(1)[:, self._unstable[relu]]
            return A.times((self._crown.intermediate_bounds[relu].lower >= 0).double()), 0.0

        on_image, bias, error = self._crown.backward(start, C, substitute)
        on_pixels = on_image.to_dense().values.flatten(1)
        weights = torch.cat([on_pixels, *on_outputs.values()], 1).mul_(self._scales)
        return _Affine(weights, bias + on_pixels @ self._centre, error)
