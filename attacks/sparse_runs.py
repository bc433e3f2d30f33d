"""Which runs the gradient attacks under ℓ1 and ℓ0 make, and on which images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask
from harness.toolkit import Best, aimed_lead, aimed_odds, came_near, per_image, side_by_side

_FULL_TARGETED_RUNS = 3

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes logits, labels and the classes aimed at."""


@dataclass
class SparseRuns:
    """The runs at one budget. Subclasses say what a short run and a full one are."""

    task: AttackTask[Any]
    eps: float
    best: Best
    steps: int
    gives_up: bool

    def short_run(self, rows: Tensor, loss: Loss, aims: Tensor) -> Tensor:
        """The score of each run. On a linear loss it must find the optimum."""
        raise NotImplementedError

    def full_run(self, rows: Tensor, loss: Loss, aims: Tensor, stream: int) -> None:
        raise NotImplementedError

    def came_near(self, closed: float) -> Tensor:
        """For each image, whether it has earned the effort that this share of its gap earns."""
        return came_near(closed, self.best.score, self.best.clean_score)

    def search(self, targets: int, restarts: int) -> None:
        task, best, aim = self.task, self.best, self.task.goal.aim
        lead = partial(aimed_lead, must_win=task.goal.targets is not None)
        for run in self._probe, partial(self.full_run, stream=0):
            rows = best.every_row() if task.past_boundary else best.standing()
            run(rows, aimed_odds, aim[rows])

        ranked = task.goal.aims(task.model.logits(task.images), targets)
        for rows in side_by_side(task, best.standing(), len(ranked)):
            aims = ranked[:, rows[0]]
            reached = self._probe(rows.flatten(), lead, aims.flatten()).view_as(aims)
            chosen = self._deserving(P["c1"])[rows]
            if self.gives_up:
                places = reached.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
                chosen &= places < _FULL_TARGETED_RUNS
            self.full_run(rows[chosen], lead, aims[chosen], stream=1)

        for stream in range(2, 2 + restarts):
            rows = self._deserving(P["c2"]).nonzero().squeeze(1)
            self.full_run(rows, lead if stream % 2 else aimed_odds, aim[rows], stream)

    def random(self, stream: int) -> np.random.Generator:
        """One for all images, so that no result depends on its batch."""
        return np.random.default_rng([self.task.seed, stream])

    def _probe(self, rows: Tensor, loss: Loss, aims: Tensor) -> Tensor:
        late = self.best.late.clone()
        reached = self.short_run(rows, loss, aims)
        self.best.late = late  # the end of a short run says nothing about convergence
        return reached

    def _deserving(self, closed: float) -> Tensor:
        return (self.best.score <= 0) & self.came_near(closed if self.gives_up else 0)


P = dict(c1=0.5, c2=0.75)


def cooling(step: int, steps: int, last: float) -> float:
    """Half a cosine, from 1 down to `last`."""
    return last + (1 - last) * (1 + math.cos(math.pi * step / steps)) / 2


def peak_scaled(values: Tensor) -> Tensor:
    """Each image divided by its largest absolute value. Zero stays zero."""
    return values / per_image(values.abs().amax((1, 2, 3)).clamp_min(1e-37))


def jitter(random: np.random.Generator, like: Tensor, spread: float) -> Tensor:
    """Log-normal factors for the values of one image, which shuffle a ranking of them."""
    normal = torch.from_numpy(random.standard_normal(like.shape[1:], np.float32))
    # Only CUDA has read a temporary by the time that a non-blocking copy returns.
    return normal.to(like, non_blocking=like.is_cuda).mul_(spread).exp_()
