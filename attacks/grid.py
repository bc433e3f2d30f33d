"""Trying every proposal. On rotations this beats gradients (Engstrom et al., 2019)."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from harness import Attack, AttackTask, Proposal, Traits
from harness.toolkit import Enumerable

Score = Callable[[Tensor, Tensor], Tensor]
"""Takes images, and the row of the task that each stands for. Above 0 is a success."""


class Grid(Attack):
    """The mildest proposal that succeeds, or past the boundary the worst one."""

    traits = Traits({"labels"}, (Enumerable,), may_stop_early=True, tries_all=True)

    def sweep(self, task: AttackTask[Enumerable], budgets: Sequence[float]) -> Iterator[Proposal]:
        def margin(images: Tensor, rows: Tensor) -> Tensor:
            return task.goal[rows].margin(task.model.logits(images))

        return try_all(task, budgets, margin, stop_early=not task.past_boundary)


def try_all(
    task: AttackTask[Enumerable], budgets: Sequence[float], score: Score, *, stop_early: bool
) -> Iterator[Proposal]:
    search = None
    for eps in budgets:
        candidates = task.threat.candidates(eps).to(task.images.device)
        if search is None or not task.threat.nested:
            search = _Search(task, score, candidates[0], stop_early)
        search.extend(candidates, eps)
        yield Proposal(search.best.clone())


class _Search:
    """The best proposal so far for each image. No candidate is tried twice."""

    def __init__(
        self, task: AttackTask[Enumerable], score: Score, first: Tensor, stop_early: bool
    ) -> None:
        self.task, self.score, self.stop_early = task, score, stop_early
        self.best = first.expand(len(task.images), *first.shape).clone()
        self._highest = task.images.new_full((len(task.images),), -torch.inf)
        self._tried: set[str] = set()

    def extend(self, candidates: Tensor, eps: float) -> None:
        marks = [*map(str, candidates.tolist())]
        waiting = candidates[[mark not in self._tried for mark in marks]]
        self._tried.update(marks)
        while len(waiting) and len(rows := self._open_rows()):
            count = max(1, self.task.model.batch_size // len(rows))
            self._try(waiting[:count], rows, eps)
            waiting = waiting[count:]

    def _open_rows(self) -> Tensor:
        return ((self._highest <= 0) | (not self.stop_early)).nonzero().squeeze(1)

    def _try(self, candidates: Tensor, rows: Tensor, eps: float) -> None:
        repeated, proposals = (
            rows.repeat(len(candidates)),
            candidates.repeat_interleave(len(rows), 0),
        )
        images = self.task.threat.realize(self.task.images[repeated], proposals, eps).images
        scores = self.score(images, repeated).view(len(candidates), len(rows))
        # The first hit wins, and not the best, so that the number tried at once does not show.
        chosen = (scores.masked_fill(scores > 0, torch.inf) if self.stop_early else scores).argmax(
            0
        )
        reached = scores.gather(0, chosen[None])[0]
        better = reached > self._highest[rows]
        self.best[rows[better]] = candidates[chosen[better]]
        self._highest[rows[better]] = reached[better]
