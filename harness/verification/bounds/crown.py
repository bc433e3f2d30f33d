"""CROWN: lower bounds on a network's margins, by backward linear bound propagation.

Zhang, Weng, Chen, Hsieh and Daniel, "Efficient Neural Network Robustness Certification with General
Activation Functions", NeurIPS 2018. https://arxiv.org/abs/1811.00866

Here a margin is f_label − f_other, which has the opposite sign to an attack's margin. An image is
verified if the lower bounds on all its margins are above 0.

To bound C·f(x) from below, start at the output with the coefficients A = C and the constant d = 0.
Then replace each layer by its input, from the last to the first, keeping C·f(x) ≥ A·(layer) + d:

    linear layer W·z + b     d ← d + A·b                 A ← A·W
    activation σ(y)          d ← d + A⁺·c_L + A⁻·c_U     A ← A⁺ ⊙ α_L + A⁻ ⊙ α_U
    image x                  the bound is d + min A·x over the input region

A⁺ and A⁻ are the positive and negative parts of A. The lines α_L·y + c_L ≤ σ(y) ≤ α_U·y + c_U are
the activation's relaxation on the intermediate bounds l ≤ y ≤ u. The same procedure gives those
bounds, layer by layer: it starts at y with C = I for l, and with C = −I for −u.

    In the paper                                    In the code
    Definition 3.1: the lines α·(y + β)             `relaxations.py`, with the intercept c = α·β
    Theorem 3.2: the recursion for Ω                `Crown.backward`; Ω is A once an activation
                                                    has been replaced by its lines
    Theorem 3.2: the sum of Ω·(b + Θ)               `d` in `Crown.backward`
    Theorem 3.2: the choice of ω and Θ by sign      `substitute_relaxation`
    Corollary 3.3: the closed-form bound γ^L        `concretise` in `regions.py`
    The pre-activation bounds l and u               `Crown.intermediate_bounds`

Departures from the paper:

- Only lower bounds are computed. An upper bound on y is minus the lower bound on −y, so the paper's
  Λ, λ and Δ need no code of their own.
- C holds the margins f_label − f_other, and not single logits. Bounding a difference at once is
  tighter than subtracting two bounds.
- The budget is given, so there is no binary search for the largest certified radius. The region's
  radius is ε plus the judge's tolerance, so that it holds every image that the judge accepts.
- Only ℓ∞ and ℓ2 regions are implemented, where the paper covers every ℓp ball. Each norm needs
  its own minimum over the part of its ball that lies within [0, 1].
- The network may be any acyclic graph, such as a ResNet. Where a layer feeds several others, their
  coefficients are added, as in auto_LiRPA (Xu et al., 2020, https://arxiv.org/abs/2002.12920).
- Each layer is first bounded by interval bound propagation (IBP), from the final bounds of the
  layers before it. A neuron that is then stable gets no backward pass, which saves time. Where
  both methods give a bound, the tighter one is kept.
- The input region is the ball's part within [0, 1], since no image lies outside it.
- The bounds hold for the model as it runs in float32, and not only in exact arithmetic. A layer's
  output may be off by its rounding error e, so |A|·e is subtracted for each layer. `rounding.py`
  says what e assumes.
- A deadline limits the backward passes. Once the pace in a layer would miss the deadline, that
  layer's remaining neurons and all later hidden layers keep their looser IBP bounds. The margins
  still get backward passes, as far as the same rule allows. The first batch of each pass always
  runs, because it measures the pace.
- ReLU breaks one tie differently, and tanh has parallel lines: see `relaxations.py`. The paper's
  relaxation of arctan and its quadratic bounds are not implemented.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from harness.verification.bounds.coefficients import Coefficients, row_dot
from harness.verification.bounds.regions import L2Region, Region
from harness.verification.bounds.relaxations import Activation, Relaxation
from harness.verification.graph.layers import Interval, Layer, LinearLayer
from harness.verification.graph.network import Network

Substitute = Callable[[Activation, Coefficients], tuple[Coefficients, Tensor | float]]
"""A function from coefficients on an activation's output to those on its input, and a constant."""


class Crown:
    """The bounds of one network on one input region.

    The constructor computes the intermediate bounds, from the first activation to the last.
    `margin_bounds` then bounds the output.

    Args:
        network: The layers of the model.
        region: The images over which the bounds hold.
        deadline: The `time.time()` by which the backward passes should end.
    """

    def __init__(self, network: Network, region: Region, deadline: float) -> None:
        self.network, self.region, self.deadline = network, region, deadline
        self.intermediate_bounds: dict[Activation, Interval] = {}
        """The bounds l and u on the input of each activation."""
        self.rounding_errors: dict[Layer, Tensor] = {}
        """The most that float32 rounding can move each neuron of each layer."""
        self.timed_out = False
        """Whether a backward pass was skipped to meet the deadline."""
        clean_values = network.values(region.image)
        intervals = {network.input: Interval(region.lower[None], region.upper[None])}
        mixing_layers = 0
        for layer in network.layers[1:]:
            if isinstance(layer, Activation):
                (source,) = layer.sources
                lower, upper = intervals[source]
                self.intermediate_bounds[layer] = Interval(lower[0], upper[0])
                # IBP is exact for a single affine map of a box, so CROWN would add nothing there.
                is_first_affine_map = len(self.intermediate_bounds) == 1 and mixing_layers <= 1
                ibp_is_exact = is_first_affine_map and not isinstance(region, L2Region)
                if not (ibp_is_exact or self.timed_out):
                    self._refine_intermediate_bounds(layer, clean_values[source].abs().max())
                lower, upper = self.intermediate_bounds[layer]
                intervals[source] = Interval(lower[None], upper[None])
            elif isinstance(layer, LinearLayer) and layer.mixes_neurons:
                mixing_layers += 1
            intervals[layer], error = layer.float32_interval(*(intervals[s] for s in layer.sources))
            if error is not None:
                self.rounding_errors[layer] = error[0]
        lower, upper = intervals[network.output]
        self._ibp_logits = Interval(lower.flatten(), upper.flatten())

    def margin_bounds(self, label: int, other_classes: Tensor) -> Tensor:
        """Return a lower bound on f_label − f_other for each of the other classes."""

        def bound(classes: Tensor) -> Tensor:
            return self.lower_bound(self.network.output, self.margin_coefficients(label, classes))

        by_ibp = self._ibp_logits.lower[label] - self._ibp_logits.upper[other_classes]
        return self._in_batches(bound, other_classes).maximum(by_ibp)

    def lower_bound(
        self, start: Layer, C: Coefficients, substitute: Substitute | None = None
    ) -> Tensor:
        """Return a lower bound over the region on each row of C·(the output of `start`).

        α-CROWN passes a `substitute` of its own, in place of CROWN's fixed relaxations.
        """
        A, d, rounding_error = self.backward(start, C, substitute or self._substitute)
        return self.region.concretise(A) + d - rounding_error

    def backward(
        self, start: Layer, C: Coefficients, substitute: Substitute
    ) -> tuple[Coefficients, Tensor, Tensor]:
        """Propagate the coefficients C from the output of `start` to the image (Theorem 3.2).

        `substitute` takes them through each activation. The results are the coefficients A on the
        image, the constant d, and the most that float32 rounding can move each row.
        """
        pending = {start: C}
        d = rounding_error = C.values.new_zeros(len(C.values))
        for layer in reversed(self.network.layers[1:]):
            if layer not in pending:
                continue
            A = pending.pop(layer)
            if layer in self.rounding_errors:
                rounding_error = rounding_error + A.abs().dot(self.rounding_errors[layer])  # |A|·e
            if isinstance(layer, Activation):
                A, constant = substitute(layer, A)
                on_sources = [A]
            else:
                assert isinstance(layer, LinearLayer)
                on_sources = layer.backward(A)  # A·W
                constant = layer.bias_term(A)  # A·b
            d = d + constant
            # A `Maximum` has a last source that only IBP reads, and that gets no coefficients.
            for source, part in zip(layer.sources, on_sources, strict=False):
                pending[source] = pending[source] + part if source in pending else part
        return pending[self.network.input], d, rounding_error

    def unstable_neurons(self, layer: Activation) -> Tensor:
        """Return the flat indices of the neurons on whose bounds the activation is not linear."""
        return layer.is_unstable(*self.intermediate_bounds[layer]).flatten().nonzero()[:, 0]

    def margin_coefficients(self, label: int, other_classes: Tensor) -> Coefficients:
        """Return the matrix C with the row e_label − e_other for each of the other classes."""
        minus_ones = -self.region.image.new_ones(len(other_classes))
        C = Coefficients.one_hot(self.network.output.shape, other_classes, minus_ones)
        C.values[:, 0, label] = 1
        return C

    def neuron_coefficients(self, layer: Activation, bound_indices: Tensor) -> Coefficients:
        """Return the matrix C whose lower bounds are these intermediate bounds of an activation.

        The indices point into the vector (l, −u) of a layer of n neurons. The index i stands for
        l_i and gets the row e_i. The index n + i stands for −u_i and gets the row −e_i.
        """
        n = layer.shape.numel()
        signs = torch.where(bound_indices < n, 1, -1).double()
        return Coefficients.one_hot(layer.shape, bound_indices % n, signs)

    def tighten(self, layer: Activation, bound_indices: Tensor, new_bounds: Tensor) -> None:
        """Raise these entries of the layer's vector (l, −u) to `new_bounds`, where that is more."""
        lower, upper = self.intermediate_bounds[layer]
        bounds = torch.cat([lower.flatten(), -upper.flatten()])
        bounds = bounds.index_put((bound_indices,), new_bounds.maximum(bounds[bound_indices]))
        lower, minus_upper = bounds.view(2, *layer.shape)
        self.intermediate_bounds[layer] = Interval(lower, -minus_upper)

    def _substitute(self, layer: Activation, A: Coefficients) -> tuple[Coefficients, Tensor]:
        """Substitute CROWN's relaxation, which is the same for every row of A."""
        lower, upper = self.intermediate_bounds[layer]
        relaxation = layer.relax(lower, upper, layer.default_alpha(lower, upper))
        cropped = (None if part is None else A.crop(part) for part in relaxation)
        return substitute_relaxation(A, Relaxation._make(cropped))

    def _refine_intermediate_bounds(self, layer: Activation, largest_clean_value: Tensor) -> None:
        """Tighten the IBP bounds of the unstable neurons, with a backward pass for each bound.

        Each neuron's bound that is nearer to 0 goes first, and often shows that the neuron is
        stable. A stable neuron's relaxation does not depend on the farther bound, but the rounding
        errors of later layers do, and IBP alone would let those errors grow with each layer. So a
        neuron that its first bound has just shown to be stable gets the second one too, if its
        magnitude exceeds `largest_clean_value`, the largest in the layer at the clean image.
        """

        def bound(indices: Tensor) -> Tensor:
            return self.lower_bound(layer.sources[0], self.neuron_coefficients(layer, indices))

        lower, upper = self.intermediate_bounds[layer]
        upper_is_nearer = (upper < -lower).flatten()
        unstable_by_ibp = self.unstable_neurons(layer)
        for takes_upper in (upper_is_nearer, ~upper_is_nearer):
            bounds = self.intermediate_bounds[layer]
            is_needed = layer.is_unstable(*bounds) | (bounds.magnitude > largest_clean_value)
            neurons = unstable_by_ibp[is_needed.flatten()[unstable_by_ibp]]
            bound_indices = neurons + layer.shape.numel() * takes_upper[neurons]
            self.tighten(layer, bound_indices, self._in_batches(bound, bound_indices))
            if self.timed_out:
                return

    def _in_batches(self, bound: Callable[[Tensor], Tensor], indices: Tensor) -> Tensor:
        """Apply `bound` to batches of the indices that fit in memory.

        If the pace so far would miss the deadline, the remaining indices get the bound −∞.
        """
        bounds = self.region.image.new_full(indices.shape, -torch.inf)
        size = self.network.rows_per_pass
        started = time.time()
        for done in range(0, len(indices), size):
            if done and started + (time.time() - started) * len(indices) / done > self.deadline:
                self.timed_out = True
                break
            bounds[done : done + size] = bound(indices[done : done + size])
        return bounds


def substitute_relaxation(A: Coefficients, lines: Relaxation) -> tuple[Coefficients, Tensor]:
    """Replace σ(y) by its lower line where A ≥ 0, and by its upper line where A < 0.

    Since A = A⁺ + A⁻, the positive part need not be computed:

        coefficients on y    A⁺ ⊙ α_L + A⁻ ⊙ α_U  =  A ⊙ α_L + A⁻ ⊙ (α_U − α_L)
        constant             A⁺·c_L + A⁻·c_U      =  A·c_L + A⁻·(c_U − c_L)
    """
    values = A.values * lines.lower_slope
    negative_part = A.values.clamp(max=0)
    constant = row_dot(negative_part, lines.intercept_difference)
    if lines.slope_difference is not None:
        values = values.addcmul(negative_part, lines.slope_difference)
    if lines.lower_intercept is not None:
        constant = constant + row_dot(A.values, lines.lower_intercept)
    return replace(A, values=values), constant
