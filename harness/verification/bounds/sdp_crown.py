"""SDP-CROWN: tighter upper lines under ℓ2, since a layer's neurons cannot all move far at once.

Chiu, Chen, Zhang and Zhang, "SDP-CROWN: Efficient Bound Propagation for Neural Network Verification
with Tightness of Semidefinite Programming", ICML 2025. https://arxiv.org/abs/2506.06665

CROWN knows only each neuron's own bounds. But the inputs y of a layer of ReLUs also lie in a ball
‖y − ŷ‖ ≤ ρ around their clean values. With a ≥ 0 the size of a neuron's negative coefficient, any
slopes s and any multiplier τ > 0,

    Σ a·relu(y)  ≤  Σ a·s·y  +  Σ max[ a·(relu(y) − s·y) − τ/2·(y − ŷ)² ]  +  τ/2·ρ².

Each maximum is over l ≤ y ≤ u, and lies at the top of one of two parabolas.

Departures from the paper:

- The slopes s follow from τ in closed form. α-CROWN optimises τ along with the lower slopes.
- The lines also serve the intermediate bounds. They are tried after α-CROWN's, and the tighter
  bound is kept.
- ρ is carried through any graph by the layers' Lipschitz constants, with their rounding errors.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.bounds.coefficients import Coefficients, row_dot
from harness.verification.bounds.crown import Crown
from harness.verification.bounds.regions import L2Region
from harness.verification.bounds.relaxations import Relu
from harness.verification.graph.layers import Interval, Layer

# We chose these three values on training images. They affect only how tight a bound is.
_TAU_RANGE = 10
"""The largest τ is this many times the smallest."""
FIRST_LOG_TAU = 0.5
"""The optimisation starts in the middle of that range, on a logarithmic scale."""
_LARGEST_SHARE = 0.7
"""A ball is used if its radius is below this share of the distance to a corner of the bounds."""
_TINY = 1e-50
"""This keeps denominators above 0."""


class Ball(NamedTuple):
    centre: Tensor
    radius: Tensor


def binding_balls(crown: Crown) -> dict[Layer, Ball]:
    """Return the ball around the inputs of each layer of ReLUs, where it adds to their bounds."""
    network, region, errors = crown.network, crown.region, crown.rounding_errors
    if crown.timed_out or not isinstance(region, L2Region):
        return {}
    radii = {network.input: region.radius * region.scale.max()}
    for layer in network.layers[1:]:
        pairs = zip(layer.lipschitz_constants, layer.sources, strict=True)
        parts = [constant * radii[source] for constant, source in pairs if constant]
        radii[layer] = sum(parts, errors.get(layer, region.image.new_zeros(())).norm())
    clean, balls = network.values(region.image), dict[Layer, Ball]()
    for layer, (lower, upper) in crown.intermediate_bounds.items():
        ball = Ball(clean[layer.sources[0]][0], radii[layer.sources[0]])
        half_widths = (upper - lower) / 2 * layer.is_unstable(lower, upper)
        if isinstance(layer, Relu) and ball.radius < _LARGEST_SHARE * half_widths.norm():
            balls[layer] = ball
    return balls


def substitute_in_ball(
    A: Coefficients, bounds: Interval, ball: Ball, lower_slope: Tensor, log_tau: Tensor
) -> tuple[Coefficients, Tensor]:
    """Replace relu(y) by its lines, and return the coefficients on y and the constant.

    `log_tau` is each row's log τ, rescaled so that 0 is the smallest τ and 1 the largest.
    """
    lower, upper, centre = A.crop(bounds.lower), A.crop(bounds.upper), A.crop(ball.centre)
    is_unstable = (lower < 0) & (upper > 0)
    lower, upper = lower.clamp(max=0), upper.clamp(min=0)
    a = -A.values.clamp(max=0) * is_unstable
    # The largest τ is the best one if every ŷ is 0 and only the ball limits the neurons.
    largest_tau = row_dot(a, a).detach().sqrt() / (2 * ball.radius) + _TINY
    tau = (largest_tau * _TAU_RANGE ** (log_tau - 1)).view(-1, *[1] * (a.ndim - 1))
    reach = a / tau + _TINY
    # Any slope is sound, and the best makes the two maxima equal. Without bounds they then lie at
    # ∓a/2τ. So the slope is that of relu(y) − τ/2a·(y − ŷ)² between those points, within bounds.
    left, right = lower.maximum(-reach / 2), upper.minimum(reach / 2)
    chord = right / (right - left + _TINY)
    slope = (chord - (left + right - 2 * centre) / (2 * reach)).clamp(0, 1)
    with torch.no_grad():
        tops = centre - slope * reach, centre + (1 - slope) * reach
    below, above = tops[0].clamp(max=0).maximum(lower), tops[1].clamp(min=0).minimum(upper)
    maxima = torch.maximum(
        -a * slope * below - tau / 2 * (below - centre).square(),
        a * (1 - slope) * above - tau / 2 * (above - centre).square(),
    )
    constant = -row_dot(maxima, is_unstable) - tau.flatten() / 2 * ball.radius**2
    return replace(A, values=(A.values + a) * lower_slope - a * slope), constant
