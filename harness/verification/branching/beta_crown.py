"""β-CROWN: a lower bound on an objective over a subdomain, in which some ReLUs are split.

Wang, Zhang, Xu, Lin, Jana, Hsieh and Kolter, "Beta-CROWN: Efficient Bound Propagation with
Per-neuron Split Constraints for Neural Network Robustness Verification", NeurIPS 2021.
https://arxiv.org/abs/2103.06624

A split S is 1 for a ReLU that is taken as active, −1 for an inactive one, and 0 for a free one. The
subdomain has S·y ≥ 0, so subtracting β·S·y with β ≥ 0 can only lower the objective there. The rest
is the backward pass of `bounds/crown.py`. With A the coefficient on a ReLU's output z,

    the coefficient on its input y is    λ = A·(α if A ≥ 0, else the upper line's slope) − β·S.

The bound is sound for all α in [0, 1], β ≥ 0 and σ in [−1, 1]. So `optimise` chooses those in
float32, and only `sound_bounds`, in float64, may close a subdomain.

Departures from the paper:

- The upper lines are those of `cuts.py`, which adds the parameters σ.
- The gradient is written out. A forward pass through the lines, from the x that minimises the
  bound, gives each y. Then ∂/∂α = A·y and ∂/∂β = −S·y. That x is σ, which moves towards the
  minimising corner by proximal steps, and stays inside where the cuts cancel a pixel's coefficient.
- A step follows the running mean of y over that of |y|, in place of Adam. Those of β are in
  proportion to the coefficients A, so that no step depends on the scale of the logits.
- The intermediate bounds are optimised once for the whole region, and not for each subdomain.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.branching.cuts import Cuts, UpperLines
from harness.verification.branching.reduced import Objectives, ReducedNetwork

# We chose these values on training images. They affect how tight a bound is, but not its soundness.
_COLD_ALPHA_STEP, _WARM_ALPHA_STEP = 0.5, 0.15
_BETA_STEP = 0.04
_STEP_DECAY = 0.9
_MEAN_RATE, _SIZE_RATE = 0.5, 0.2
"""The weights of the latest y in the running means of y and of |y|."""
_FIRST_SIZE = 0.02
"""This is added to the first |y|, so that a neuron whose y is near 0 takes small steps."""
_SIGMA_DAMPING = 0.3
"""σ crosses half its range in one step if a pixel's coefficient is this share of the mean one."""


class Subdomains(NamedTuple):
    """A batch of subdomains, each with the parameters of its bound."""

    splits: Tensor
    alpha: Tensor
    beta: Tensor
    sigma: Tensor

    @classmethod
    def whole_region(cls, network: ReducedNetwork, count: int) -> "Subdomains":
        """Return copies of the region with no splits, with the parameters of plain CROWN."""
        alpha = (network.upper > -network.lower).float().repeat(1, count)
        zeros = torch.zeros_like(alpha)
        return cls(zeros, alpha, zeros, zeros.new_zeros(network.pixels, count))

    def select(self, indices: Tensor) -> "Subdomains":
        return Subdomains._make(part.index_select(1, indices) for part in self)


class Estimate(NamedTuple):
    """The result of `optimise`. Its bounds are in float32, and prove nothing."""

    subdomains: Subdomains
    bounds: Tensor
    slack: Tensor
    """How much each free ReLU's upper line lowers the bound at the minimising point."""
    most_slack: Tensor
    """The same for the chord where it is loosest, at y = 0."""


class _BackwardPass(NamedTuple):
    on_pixels: Tensor
    on_outputs: Tensor  # A
    on_inputs: Tensor  # λ
    takes_upper: Tensor
    """1 where A < 0, and otherwise 0."""
    slopes: Tensor
    """The slope of the line that was taken."""
    upper_lines: UpperLines
    cut_sizes: Tensor
    """For each pixel, the factor of σ in its coefficient."""


class BetaCrown:
    """The bounds of one objective for each subdomain. `splits` sets the precision."""

    def __init__(self, network: ReducedNetwork, objectives: Objectives, splits: Tensor) -> None:
        self.network, self.objectives, self.splits = network, objectives, splits
        self.cuts = Cuts(network, splits)
        self.bias = network.bias.to(splits)
        # The lower line of a ReLU that is split is the ReLU itself.
        self.alpha_range = splits.relu(), 1 + splits.clamp(max=0)

    def optimise(self, start: Subdomains, steps: int, *, is_warm: bool) -> Estimate:
        """Raise the bounds by projected gradient ascent. A warm start takes smaller steps in α."""
        alpha, beta, sigma = start.alpha.clamp(*self.alpha_range), start.beta.clone(), start.sigma
        backward = self.backward(alpha, beta, sigma)
        sizes = backward.on_outputs.abs()
        beta_step = (sizes + sizes.square().sum(0).sqrt()).mul_(self.splits).mul_(-_BETA_STEP)
        alpha_step = _WARM_ALPHA_STEP if is_warm else _COLD_ALPHA_STEP
        mean_y = mean_z = mean_size = torch.zeros_like(alpha)
        for step in range(steps):
            sigma = self._next_sigma(sigma, backward)
            y, z = self._forward(sigma, backward)
            if step:
                mean_y.lerp_(y, _MEAN_RATE)
                mean_z.lerp_(z, _MEAN_RATE)
                mean_size.lerp_(y.abs_(), _SIZE_RATE)
            else:
                mean_y, mean_z, mean_size = y, z, y.abs() + _FIRST_SIZE
            direction, decay = mean_y / mean_size, _STEP_DECAY**step
            alpha.add_(direction, alpha=alpha_step * decay).clamp_(*self.alpha_range)
            beta.addcmul_(direction, beta_step, value=decay).clamp_(min=0)
            backward = self.backward(alpha, beta, sigma)
        weights = backward.on_outputs.clamp(max=0).neg_()
        return Estimate(
            Subdomains(self.splits, alpha, beta, sigma),
            self.bounds(backward),
            slack=weights * (mean_z - mean_y.relu()).relu_(),
            most_slack=weights * self.cuts.chord_slope * -self.cuts.lower,
        )

    def backward(self, alpha: Tensor, beta: Tensor, sigma: Tensor) -> _BackwardPass:
        """Replace each ReLU by one of its lines, from the last layer to the first."""
        network, lines = self.network, self.cuts.upper_lines(sigma)
        A = self.objectives.weights.clone()
        on_inputs = (beta * self.splits).neg_()
        takes_upper, slopes = torch.empty_like(alpha), torch.empty_like(alpha)
        cut_sizes = torch.zeros_like(sigma)
        for layer in reversed(network.layers):
            rows, on_outputs = layer.neurons, A[layer.outputs]
            # On a CPU, arithmetic with 0 and 1 is many times faster than `where`.
            torch.lt(on_outputs, 0, out=takes_upper[rows])
            torch.lerp(alpha[rows], lines.slope[rows], takes_upper[rows], out=slopes[rows])
            on_inputs[rows].addcmul_(slopes[rows], on_outputs)
            A[: layer.outputs.start].add_(layer.weights.transposed_times(on_inputs[rows]))
            on_cuts = on_outputs.clamp(max=0).mul_(lines.cut[rows])
            cut_sizes -= layer.abs_cut_weights.transposed_times(on_cuts)
        on_pixels, on_outputs = A[: network.pixels].addcmul_(sigma, cut_sizes), A[network.pixels :]
        return _BackwardPass(
            on_pixels, on_outputs, on_inputs, takes_upper, slopes, lines, cut_sizes
        )

    def bounds(self, backward: _BackwardPass) -> Tensor:
        """Return the minimum of each linear bound over the pixels, less the rounding errors."""
        intercepts = backward.on_outputs.clamp(max=0).mul_(backward.upper_lines.intercept).sum(0)
        biases = self.bias[:, 0] @ backward.on_inputs
        errors = self.network.error[:, 0].to(biases) @ backward.on_inputs.abs()
        on_pixels = backward.on_pixels.abs().sum(0)
        return self.objectives.constants + intercepts + biases - errors - on_pixels

    def _next_sigma(self, sigma: Tensor, backward: _BackwardPass) -> Tensor:
        """Move σ against each pixel's coefficient, about as far as would make that vanish."""
        damping = _SIGMA_DAMPING * backward.on_pixels.abs().mean(0) + torch.finfo(sigma.dtype).tiny
        return sigma.addcdiv(backward.on_pixels, backward.cut_sizes + damping, value=-1).clamp_(
            -1, 1
        )

    def _forward(self, x: Tensor, backward: _BackwardPass) -> tuple[Tensor, Tensor]:
        """Return y and z at x = σ, with each ReLU replaced by the line that `backward` took."""
        # The cut's term Σ|Mⱼ|·σⱼ·xⱼ has the square of x here, since x is σ.
        lines, x_squared = backward.upper_lines, x * x
        y = torch.empty_like(backward.slopes)
        variables = x.new_empty(len(x) + len(y), x.shape[1])
        variables[: len(x)] = x
        for layer in self.network.layers:
            rows, earlier = layer.neurons, variables[: layer.outputs.start]
            torch.add(layer.weights.times(earlier), self.bias[rows], out=y[rows])
            cut = layer.abs_cut_weights.times(x_squared).mul_(lines.cut[rows])
            offsets = (lines.intercept[rows] - cut).mul_(backward.takes_upper[rows])
            torch.addcmul(offsets, backward.slopes[rows], y[rows], out=variables[layer.outputs])
        return y, variables[len(x) :]


def sound_bounds(
    network: ReducedNetwork, objectives: Objectives, subdomains: Subdomains
) -> tuple[Tensor, Tensor]:
    """Return lower bounds that hold, and the coefficients on the pixels of their linear forms.

    The objectives must be in float64. The parameters may be any, since they are clamped here.
    """
    splits, alpha, beta, sigma = (part.double() for part in subdomains)
    beta_crown = BetaCrown(network, objectives, splits)
    alpha = alpha.clamp(*beta_crown.alpha_range)
    backward = beta_crown.backward(alpha, beta.relu(), sigma.clamp(-1, 1))
    return beta_crown.bounds(backward), backward.on_pixels
