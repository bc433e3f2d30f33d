"""Upper lines for a ReLU that also use the pixels, and so cut off part of the triangle relaxation.

The chord over relu(y) is loosest where y is in the middle of its bounds. But at a corner of the
region, where linear bounds take their minimum, a neuron that is affine in the pixels has no slack:
the convex hull of (x, relu(y)) is exact there. Anderson, Huchette, Ma, Tjandraatmadja and Vielma
describe that hull in "Strong mixed-integer programming formulations for trained neural networks",
2020 (https://arxiv.org/abs/1811.01988), and Tjandraatmadja et al. (2020,
https://arxiv.org/abs/2006.14076) propagate bounds through it.

Departures from the papers: the hull has exponentially many faces, which they separate neuron by
neuron. Here one point σ in [−1, 1]ᵖ selects a line for all neurons at once, in three matrix
products, and every layer's lines are in terms of the pixels and not of the layer before.

Let a neuron have linear bounds in x whose extremes over the region are l and u. Let M hold what
their coefficients have in common: the smaller one where the signs agree, and 0 elsewhere. With
tⱼ = sign(Mⱼ)·xⱼ, that gives

    y − l ≥ Σ|Mⱼ|·(1 + tⱼ)        u − y ≥ Σ|Mⱼ|·(1 − tⱼ).

Let μ = M·σ and P = Σ|Mⱼ|·σⱼ·xⱼ. With τⱼ = sign(Mⱼ)·σⱼ, which lies in [−1, 1],

    P + μ = Σ|Mⱼ|·τⱼ·(1 + tⱼ) ≤ y − l        P − μ = −Σ|Mⱼ|·τⱼ·(1 − tⱼ) ≤ u − y.

For any q with 0 ≤ q ≤ min(s, 1 − s), the line

    s·y + c − q·P        with    s = (u + 2qμ) / (u − l),    c = −s·l − q·μ

is then at least (s − q)·(y − l) ≥ 0, and at least y + (1 − s − q)·(u − y) ≥ y. So it lies above
relu(y) for every σ. It is the chord at σ = 0. We take the largest q.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.branching.reduced import ReducedNetwork

_ABOVE_ONE = 1.001
"""This stands for 1 in the largest q. It avoids 0/0, and a smaller q is valid too."""


class UpperLines(NamedTuple):
    slope: Tensor  # s
    intercept: Tensor  # c
    cut: Tensor  # q


class Cuts:
    """The upper lines of a batch of subdomains. A ReLU that is split is its own upper line."""

    def __init__(self, network: ReducedNetwork, splits: Tensor) -> None:
        self.network = network
        width = network.upper - network.lower
        is_free = 1 - splits.abs()
        self.chord_slope = torch.addcmul(splits.relu(), is_free, (network.upper / width).to(splits))
        self.lower = is_free * network.lower.to(splits)
        self._slope_to_one = 1 - self.chord_slope
        self._two_by_width = (2 / width).to(splits)

    def upper_lines(self, sigma: Tensor) -> UpperLines:
        mu = torch.empty_like(self.lower)
        for layer in self.network.layers:
            mu[layer.neurons] = layer.cut_weights.times(sigma)
        # With ν = 2μ / (u − l), which lies in [−1, 1], the slope is s = (the chord's) + q·ν.
        nu = mu * self._two_by_width
        q = (self.chord_slope / (_ABOVE_ONE - nu)).minimum(self._slope_to_one / (_ABOVE_ONE + nu))
        slope = self.chord_slope.addcmul(q, nu)
        return UpperLines(slope, (slope * self.lower).addcmul_(q, mu).neg_(), q)


def common_part(of_lower_bound: Tensor, of_upper_bound: Tensor) -> Tensor:
    """Return M, given the coefficients on the pixels of each neuron's two linear bounds."""
    both_positive = of_lower_bound.minimum(of_upper_bound).relu_()
    return both_positive.add_(of_lower_bound.maximum(of_upper_bound).clamp_(max=0))
