"""Two kinds of gradient run in the ℓ∞ ball: one that gives up early, and one that is shaken."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.attacks.host_arrays import on_device_of
from harness.toolkit import Walk, aimed_lead, aimed_odds

_HOPE_BY_STEP = {0: 0.1, 1: 0.25, 2: 0.35, 3: 0.42, 5: 0.5}
"""The share of its gap that a run must have closed, or have within one more step."""
_SHAKEN_SHARE = 0.12
_BLOCKS_ALONG_A_SIDE = 9
_MOMENTUM = 0.5


def _loss(logits: Tensor, labels: Tensor, aims: Tensor, by_odds: Tensor, must_win: bool) -> Tensor:
    lead = aimed_lead(logits, labels, aims, must_win)
    return torch.where(by_odds, aimed_odds(logits, labels, aims), lead)


@dataclass
class Climb(Walk[float]):
    """Steps that shrink as PGD's do. A run that has no hit scores by the lead of its own aim."""

    aims: Tensor
    by_odds: Tensor
    """These runs raise the log-odds of their aim, and the others its lead."""
    low: Tensor = field(init=False)
    high: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.low, self.high = self.project(self.clean - 1), self.project(self.clean + 1)

    def look(self, images: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The scores, and the gradients. After the last step none are needed, so they are zero."""
        model, labels, must_win = self.task.model, self.goal.labels, self.goal.targets is not None
        if step == self.steps:
            logits, gradient = model.logits(images), torch.zeros_like(images)
        else:
            loss = partial(_loss, must_win=must_win)
            logits, _, gradient = model.differentiate(images, loss, labels, self.aims, self.by_odds)
        margin, lead = self.goal.margin(logits), aimed_lead(logits, labels, self.aims, must_win)
        return torch.where(margin > 0, margin, margin.minimum(lead.float())), gradient

    def move(self, direction: Tensor, step: int) -> None:
        size = self.eps * (1 - step / self.steps) ** 2
        moved = self.current.add(self.task.threat.steepest(direction), alpha=size)
        self.current = moved.clamp_(self.low, self.high)


@dataclass
class Heat(Climb):
    """A short run from the clean image, which ends as soon as the boundary looks out of reach."""

    first: Tensor = field(init=False)
    hope: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images = self.current
        score, gradient = self.look(images, step)
        if step == 0:
            self.first = self.hope = score
        if step <= max(_HOPE_BY_STEP):
            corner = torch.where(gradient > 0, self.high, self.low)
            if_linear = score + (gradient * (corner - images)).sum((1, 2, 3))
            self.hope = self.hope.maximum(if_linear)
        self.move(gradient, step)
        return images, score

    def hopeless(self, step: int, score: Tensor) -> Tensor | None:
        share = _HOPE_BY_STEP.get(step)
        return None if share is None else self.hope < (1 - share) * self.first


@dataclass
class Shaken(Climb):
    """Each gradient is taken with some blocks of pixels at the other end of their range.

    A network that was trained against ℓ∞ has units that stay off until several neighbouring pixels
    have moved all the way, and no gradient points there. Shaking finds them as Square does, and the
    gradient then tells at once which of the moved pixels help.
    """

    random: np.random.Generator
    """One stream for all images, so that a result does not depend on its batch."""
    velocity: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        share = _SHAKEN_SHARE * (1 - step / self.steps) ** 1.5
        images = torch.where(self._blocks(share), self.low + self.high - self.current, self.current)
        score, gradient = self.look(images, step)
        gradient = gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
        self.velocity = gradient.add_(self.velocity, alpha=_MOMENTUM) if step else gradient
        self.move(self.velocity, step)
        return images, score

    def _blocks(self, share: float) -> Tensor:
        height, width = self.clean.shape[2:]
        side = max(1, min(height, width) // _BLOCKS_ALONG_A_SIDE)
        down, across = (
            (np.arange(n) + self.random.integers(side)) // side for n in (height, width)
        )
        chosen = self.random.random((height // side + 2, width // side + 2)) < share
        return on_device_of(self.clean, chosen[down[:, None], across])
