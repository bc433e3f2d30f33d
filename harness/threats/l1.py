"""The ℓ1 ball: the changes of all of an image's values may add up to ε."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness import Ball, DatasetInfo, InputError
from harness.threats.image_sizes import is_small
from harness.toolkit import movable, per_image

_BISECTION_STEPS = 20
"""The steps of the search for λ. This is our choice: more give a nearer point, and take longer."""
_MAX_CHANGE = 1e30
"""A larger change is clamped to this value, so that an infinite one can be projected too."""


class L1(Ball):
    name = "l1"
    label = "ℓ1"
    description = "change an image's values by amounts that add up to at most ε"
    depends_on_size = True
    # The preset `paper` needs these attacks, because its FGSM does not fit ℓ1.
    attacks = ("apgd", "shrinking-pgd")

    def size(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        """Return a step along the √d largest of the gradient's d entries.

        The very steepest step would move one value alone, and [0, 1] would cut most of it off.
        """
        flat = (gradient if at is None else movable(gradient, at)).flatten(1)
        indices = flat.abs().topk(math.isqrt(flat.shape[1]), sorted=False).indices
        kept = flat.gather(1, indices)
        kept = kept / kept.abs().sum(1, keepdim=True).clamp_min(1e-37)
        return torch.zeros_like(flat).scatter_(1, indices, kept).view_as(gradient)

    def project(self, images: Tensor, clean: Tensor, eps: Tensor | float) -> Tensor:
        """Project onto the intersection of the ball with [0, 1], approximately, by bisection.

        Clipping after a projection onto the whole ball would leave some of the budget unspent
        (Croce and Hein, 2021, https://arxiv.org/abs/2103.01208).
        """
        delta = images - clean
        sign = delta.sign()
        room = ((sign + 1) / 2 - clean).abs_()
        moves = _soft_threshold(delta.abs_().clamp_max_(_MAX_CHANGE), room, per_image(eps))
        projected = clean.addcmul(sign, moves).clamp_(0, 1)
        # Many values that are all rounded outwards would add up to a visible excess.
        rounded_out = (projected - clean).abs_() > moves
        return torch.where(rounded_out, projected.nextafter(clean), projected)

    def default_budgets(self, data: DatasetInfo) -> Sequence[float]:
        """Return the literature's usual budget for MNIST, CIFAR-10 or ImageNet, by image size."""
        usual = (10.0 if data.shape[0] == 1 else 12.0) if is_small(data) else 60.0
        return (min(usual, math.prod(data.shape)),)

    def check_budget(self, eps: float, data: DatasetInfo) -> None:
        if eps > (values := math.prod(data.shape)):
            raise InputError(
                f"The ℓ1 budget {eps:g} is more than the distance from a black image to a white "
                f"one, which is {values:,} for {data.name}. A value runs from 0 to 1, so for "
                f"{eps:g} grey levels write --threats {self.name}:{eps:g}/255."
            )


def _soft_threshold(wanted: Tensor, room: Tensor, eps: Tensor | float) -> Tensor:
    """Return clip(wanted − λ, 0, room), for each image's least λ ≥ 0 that keeps the sum to `eps`.

    The sum is piecewise linear in λ. Bisection brackets λ faster than the sort of Croce and Hein,
    and interpolation within the bracket spends the rest of the budget. The result is exact only if
    the bracket lies within one piece.
    """

    def moves(level: Tensor, out: Tensor | None = None) -> Tensor:
        shrunk = torch.sub(wanted, level.expm1(), out=out).clamp_min_(0)
        return torch.minimum(shrunk, room, out=shrunk)

    def total(values: Tensor) -> Tensor:
        return values.sum((1, 2, 3), keepdim=True)

    # The level is log(1 + λ), so that one huge value does not blur all the others.
    high = (1.001 * wanted.amax((1, 2, 3), keepdim=True)).log1p()
    low, scratch = torch.zeros_like(high), torch.empty_like(wanted)
    for _ in range(_BISECTION_STEPS):
        middle = low.lerp(high, 0.5)
        over = total(moves(middle, scratch)) > eps
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    within, beyond = moves(high), moves(low, scratch)
    spent = total(within)
    share = (eps - spent) / (total(beyond) - spent).clamp_min(1e-30)
    return within.lerp_(beyond, share.clamp_(0, 1))
