"""An accuracy curve for the price of one budget.

An image that withstands a budget withstands the smaller ones, and one that falls at a budget falls
at the larger ones. So long runs are needed at one budget for each image: the largest that it has
withstood so far.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from harness.core.attack import AttackTask, Proposal
from harness.core.tensors import pick
from harness.toolkit.search import Best, Walk, came_near, rows_where, time_to_drop


@dataclass
class _Standing:
    """Where some images stand, a row for each."""

    level: Tensor
    """How many of the budgets it has withstood."""
    broken: Tensor
    """A misclassified version within the next budget, if there is one."""
    late: Tensor
    nearest: Tensor
    """The version that came nearest to falling, within the largest budget withstood."""
    score: Tensor

    def __getitem__(self, rows: Tensor) -> "_Standing":
        return _Standing(*(getattr(self, item.name)[rows] for item in fields(self)))

    def __setitem__(self, rows: Tensor, other: "_Standing") -> None:
        for item in fields(self):
            getattr(self, item.name)[rows] = getattr(other, item.name)


class Frontier:
    """For each image, the budget at which it falls. `climb` estimates it; `descend` lowers it."""

    def __init__(self, task: AttackTask, budgets: Sequence[float], clean_score: Tensor) -> None:
        self.task, self.budgets, self.clean_score = task, budgets, clean_score
        self._eps_at_level = task.images.new_tensor([0, *budgets])
        self._all = _Standing(
            level=torch.zeros_like(task.labels),
            broken=task.images.clone(),
            late=torch.zeros_like(clean_score, dtype=torch.bool),
            nearest=task.images.clone(),
            score=clean_score.clone(),
        )

    @property
    def score(self) -> Tensor:
        """How near each image came to falling at the largest budget that it has withstood."""
        return self._all.score.clone()

    def climb(self, best: Best) -> None:
        """Note what is left after a try at the next larger budget."""
        state, stands = self._all, best.score <= 0
        state.level += stands
        state.nearest = pick(stands, best.images, state.nearest)
        state.score = torch.where(stands, best.score, state.score)
        state.broken = best.images.clone()

    def standing(self, closed: float) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that closed this share of the gap, with their budgets and nearest images."""
        state = self._all
        rows = rows_where((state.level > 0) & came_near(closed, state.score, self.clean_score))
        return rows, self._eps_at_level[state.level[rows]], state.nearest[rows]

    def descend(self, walk: Walk[Tensor], rows: Tensor, *, notes_late: bool) -> None:
        """Run `walk` on these rows. An image that falls goes on at the next smaller budget."""
        state = self._all[rows]
        for step in range(walk.steps + 1):
            if not len(rows):
                break
            candidates, score = walk.advance(step)
            hit, nearer = (score > 0) & (state.level > 0), score > state.score
            state.level = state.level - hit.long()
            state.broken = pick(hit, candidates, state.broken)
            state.late = state.late.masked_fill(hit, notes_late and walk.is_late(step))
            walk.eps = self._eps_at_level[state.level]
            walk.current = walk.project(walk.current)
            state.nearest = pick(hit, walk.current, pick(nearer, candidates, state.nearest))
            state.score = state.score.maximum(score).masked_fill(hit, -torch.inf)
            if time_to_drop(step, state.level == 0):
                self._all[rows] = state
                kept = rows_where(state.level > 0)
                rows, state = rows[kept], state[kept]
                walk.keep(kept)
        self._all[rows] = state

    def proposals(self) -> Iterator[Proposal]:
        state, task = self._all, self.task
        for level, eps in enumerate(self.budgets):
            unbroken = task.threat.project(state.nearest, task.images, eps)
            images = pick(state.level <= level, state.broken, unbroken)
            yield Proposal(images, state.late & (state.level == level))
