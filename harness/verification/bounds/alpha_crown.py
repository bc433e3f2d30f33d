"""α-CROWN: tighter bounds, by gradient ascent on the slopes of CROWN's relaxations.

Xu, Zhang, Wang, Wang, Jana, Lin and Hsieh, "Fast and Complete: Enabling Complete Neural Network
Verification with Rapid and Massively Parallel Incomplete Verifiers", ICLR 2021.
https://arxiv.org/abs/2011.13824

The lower line α·y of an unstable ReLU is valid for every α in [0, 1], so CROWN's bound is a
function g(α) of all those slopes, and every value of it is sound. Starting from CROWN's slopes:

    α ← clip(α + step size · sign(∂g/∂α), 0, 1)

The intermediate bounds are computed again in each step, so the gradient passes through them too.
Each bound, whether on a margin or on a hidden neuron, has slopes of its own, as in auto_LiRPA.

Departures from the paper:

- The steps follow the gradient's sign and shrink quickly, where the authors' code uses Adam. Only
  about ten steps are taken, so each must be able to move a slope across much of its range.
- The objective is the sum of the margin bounds that have not yet reached the threshold, and the
  search stops when all have or when progress is too slow. Only the verdict is needed.
- Intermediate bounds are optimised only in as many layers as fit in memory, the last ones first.
- The slope of a tanh's relaxation is optimised too; the paper covers ReLUs.
- The paper's branch and bound is not here, but in `branching/`.
"""

import copy
import math
import time
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from harness.verification.bounds.coefficients import Coefficients
from harness.verification.bounds.crown import Crown, substitute_relaxation
from harness.verification.bounds.relaxations import Activation
from harness.verification.bounds.sdp_crown import FIRST_LOG_TAU, Ball, substitute_in_ball
from harness.verification.graph.layers import Interval, Layer

_FIRST_STEP_SIZE = 0.5
"""The first step can take a slope from 0 or 1 to the middle of its range. This is our choice."""
_STEP_SIZE_DECAY = 0.7
"""The factor by which each step is shorter than the last. This is our choice."""
_MAX_ALPHAS = 2**23
"""Our memory bound on bounds × neurons. The gradient needs all their slopes at once."""
_PATIENCE = 4
"""The multiple of the last change in the bound that is assumed to be still achievable.

This is our choice. A larger value spends more steps on images that stay unknown.
"""


def optimise_margin_bounds(
    crown: Crown,
    label: int,
    other_classes: Tensor,
    bounds: Tensor,
    threshold: float,
    steps: int,
    balls: Mapping[Layer, Ball] | None = None,
) -> Tensor:
    """Return lower bounds on the margins that are at least as tight as `bounds`.

    Args:
        crown: The bounds of the network. Its intermediate bounds are tightened in place.
        label: The image's class.
        other_classes: The classes against which the margins are taken.
        bounds: CROWN's lower bound on each of those margins.
        threshold: A margin whose bound is above this value is verified, and needs no more work.
        steps: The most steps of gradient ascent.
        balls: The layers that get the upper lines of `sdp_crown.py`, each with its ball.
    """
    best = bounds.clone()
    unknown = (~(bounds > threshold)).nonzero()[:, 0]  # A bound that is NaN counts as unknown.
    neurons = sum(layer.shape.numel() for layer in crown.network.activations)
    max_rows = _MAX_ALPHAS // max(1, neurons)
    if not (steps and neurons and 0 < len(unknown) <= max_rows) or crown.timed_out:
        return best
    C = crown.margin_coefficients(label, other_classes[unknown])
    alpha_crown = _AlphaCrown(crown, max_rows - len(unknown), balls or {})
    previous = -math.inf
    for step in range(steps + 1):
        with torch.enable_grad():
            current = alpha_crown.lower_bound(C)
            best[unknown] = best[unknown].fmax(current.detach())
            reached = float(best.min())
            latest = float(current.detach().min())
            may_reach = reached + _PATIENCE * abs(latest - previous) > threshold
            if (
                reached > threshold
                or not may_reach
                or step == steps
                or time.time() > crown.deadline
            ):
                break
            objective = current[best[unknown] <= threshold].sum()
            alpha_crown.ascend(objective, _FIRST_STEP_SIZE * _STEP_SIZE_DECAY**step)
            previous = latest
    return best


class _AlphaCrown:
    """CROWN's bound as a differentiable function of the slopes α.

    Args:
        crown: The bounds to start from.
        max_rows: The most intermediate bounds that may be optimised.
        balls: As for `optimise_margin_bounds`.
    """

    def __init__(self, crown: Crown, max_rows: int, balls: Mapping[Layer, Ball]) -> None:
        self.crown, self.balls = crown, balls
        self.alphas: dict[tuple[Layer, Activation], Tensor] = {}
        """The slopes, by the layer that is being bounded and the activation that they relax."""
        self.log_taus: dict[tuple[Layer, Activation], Tensor] = {}
        """SDP-CROWN's log τ, rescaled to [0, 1], with the keys of `alphas`."""
        self.bound_indices: dict[Activation, Tensor] = {}
        """The optimised entries of each layer's vector (l, −u), from the last layer backwards."""
        # The last layers gain most. The first activation has no relaxation before it to optimise.
        for layer in reversed(crown.network.activations[1:]):
            neurons = crown.unstable_neurons(layer)
            if 0 < 2 * len(neurons) <= max_rows:
                self.bound_indices[layer] = torch.cat([neurons, neurons + layer.shape.numel()])
                max_rows -= 2 * len(neurons)

    def lower_bound(self, C: Coefficients) -> Tensor:
        """Return the lower bounds on C·f(x) at the current slopes, with their gradient graph."""
        # The copy holds this step's graph. The original keeps the tightest bounds of all steps.
        crown = copy.copy(self.crown)
        crown.intermediate_bounds = dict(crown.intermediate_bounds)
        for layer, indices in reversed(self.bound_indices.items()):
            rows = crown.neuron_coefficients(layer, indices)
            bounds = crown.lower_bound(
                layer.sources[0], rows, partial(self._substitute, crown, layer)
            )
            crown.tighten(layer, indices, bounds)
            lower, upper = crown.intermediate_bounds[layer]
            self.crown.intermediate_bounds[layer] = Interval(lower.detach(), upper.detach())
        output = crown.network.output
        return crown.lower_bound(output, C, partial(self._substitute, crown, output))

    def ascend(self, objective: Tensor, step_size: float) -> None:
        """Take one projected step along the sign of the objective's gradient."""
        alphas = [*self.alphas.values(), *self.log_taus.values()]
        gradients = torch.autograd.grad(objective, alphas, materialize_grads=True)
        with torch.no_grad():
            for alpha, gradient in zip(alphas, gradients, strict=True):
                alpha.add_(gradient.sign(), alpha=step_size).clamp_(0, 1)

    def _substitute(
        self, crown: Crown, bounded: Layer, layer: Activation, A: Coefficients
    ) -> tuple[Coefficients, Tensor]:
        """Substitute a relaxation of `layer` with slopes of its own for each row of A."""
        lower, upper = map(A.crop, crown.intermediate_bounds[layer])
        if (bounded, layer) not in self.alphas:
            initial = layer.default_alpha(lower, upper).detach().expand_as(A.values)
            self.alphas[bounded, layer] = initial.clone().requires_grad_()
        lines = layer.relax(lower, upper, self.alphas[bounded, layer])
        if layer not in self.balls:
            return substitute_relaxation(A, lines)
        first_log_taus = A.values.new_full([len(A.values)], FIRST_LOG_TAU).requires_grad_()
        log_taus = self.log_taus.setdefault((bounded, layer), first_log_taus)
        bounds = crown.intermediate_bounds[layer]
        return substitute_in_ball(A, bounds, self.balls[layer], lines.lower_slope, log_taus)
