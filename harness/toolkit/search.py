"""What iterative attacks share: the best image so far, and spending steps where they count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.goal import Goal
from harness.core.tensors import pick

_LATE = 0.8
# Dropping rows makes a GPU wait for a count. In between, finished rows are frozen.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 10}
_STEPS_BETWEEN_PACE_CHECKS = 20

Eps = TypeVar("Eps", float, Tensor)


@dataclass
class Walk(Generic[Eps]):
    """One run of an attack. Every tensor field has a row for each image still in the run."""

    task: AttackTask[Any]
    eps: Eps
    steps: int
    clean: Tensor
    goal: Goal
    current: Tensor

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        """Score some images and move on. Returns them and their scores; above 0 is a success."""
        raise NotImplementedError

    def pace(self, step: int) -> float:
        """The share of its gap that an image must have closed by this step to stay in the run."""
        return 0

    def hopeless(self, step: int, score: Tensor) -> Tensor | None:
        """Which rows should leave the run after this step. `score` is the best of each so far."""
        return None

    def is_late(self, step: int) -> bool:
        return step > _LATE * self.steps

    def project(self, images: Tensor) -> Tensor:
        projected: Tensor = self.task.threat.project(images, self.clean, self.eps)
        return projected

    def keep(self, kept: Tensor) -> None:
        for item in fields(self):
            if isinstance(value := getattr(self, item.name, None), Tensor | Goal):
                setattr(self, item.name, value[kept])


class Reached(NamedTuple):
    """The best candidate of each run."""

    images: Tensor
    score: Tensor


class Best:
    """For each image of a task, the candidate with the highest score so far."""

    def __init__(self, task: AttackTask[Any], clean_score: Tensor) -> None:
        self.clean_score = clean_score
        self.images = task.images.clone()
        self.score = clean_score.clone()
        self.late = torch.zeros_like(clean_score, dtype=torch.bool)

    def standing(self, closed: float = 0) -> Tensor:
        """The unbroken rows that have closed this share of the clean image's gap."""
        return rows_where((self.score <= 0) & came_near(closed, self.score, self.clean_score))

    def every_row(self) -> Tensor:
        return torch.arange(len(self.score), device=self.score.device)

    def consider(self, images: Tensor, score: Tensor) -> None:
        """Take each of these images, one for each row, if it beats the best so far."""
        self.images = pick(score > self.score, images, self.images)
        self.score = self.score.maximum(score)

    def pursue(self, walk: Walk[Eps], rows: Tensor, *, stop_early: bool) -> Reached:
        """Run `walk` on these rows, and return what each run reached.

        A row may be given several times. With `stop_early`, one hit ends all of its runs.
        """
        images, score = walk.current, self.score.new_full((len(rows),), -torch.inf)
        reached = Reached(images.clone(), score.clone())
        runs = torch.arange(len(rows), device=rows.device)
        done = late = torch.zeros_like(score, dtype=torch.bool)
        may_drop = stop_early
        for step in range(walk.steps + 1):
            if not len(rows):
                break
            candidates, new = walk.advance(step)
            better = (new > score) & ~done
            if walk.is_late(step):
                late = late | (better & (new > 0) & (score <= 0))
            images, score = pick(better, candidates, images), torch.where(better, new, score)
            if stop_early:
                done = done | (self._highest(rows, score)[rows] > 0)
            if step % _STEPS_BETWEEN_PACE_CHECKS == 0 and (pace := walk.pace(step)):
                done = done | ~came_near(pace, score, self.clean_score[rows])
            if (hopeless := walk.hopeless(step, score)) is not None:
                done, may_drop = done | hopeless, True
            if step == walk.steps:
                done = torch.ones_like(done)
            elif not (may_drop and time_to_drop(step, done)):
                continue
            ended, kept = rows_where(done), rows_where(~done)
            reached.images[runs[ended]], reached.score[runs[ended]] = images[ended], score[ended]
            self._offer(rows[ended], images[ended], score[ended], late[ended])
            rows, runs, images, score, late, done = (
                values[kept] for values in (rows, runs, images, score, late, done)
            )
            walk.keep(kept)
        return reached

    def _highest(self, rows: Tensor, values: Tensor) -> Tensor:
        """For each image of the task, the highest of the values given for its row."""
        return values.new_zeros(len(self.score)).scatter_reduce_(
            0, rows, values, "amax", include_self=False
        )

    def _offer(self, rows: Tensor, images: Tensor, score: Tensor, late: Tensor) -> None:
        better = (score > self.score[rows]) & (score == self._highest(rows, score)[rows])
        # Of runs that tie, one must win: a GPU would mix their pixels.
        order = torch.arange(1, len(rows) + 1, device=rows.device) * better
        winners = rows_where(better & (order == self._highest(rows, order)[rows]))
        rows = rows[winners]
        self.images[rows], self.score[rows] = images[winners], score[winners]
        self.late[rows] = late[winners]


class SearchAttack(Attack):
    """An attack that improves a `Best`.

    Unless its images feed an AUC, one `Best` serves all budgets: a broken image is carried upwards
    for free, and the others start from where the smaller budget left them.
    """

    def __init__(self, exhaustive: bool = False) -> None:
        self.exhaustive = exhaustive

    def search(self, task: AttackTask[Any], eps: float, best: Best) -> None:
        raise NotImplementedError

    def gives_up(self, task: AttackTask[Any]) -> bool:
        """Whether images that stay far from the boundary get less effort."""
        return not (self.exhaustive or task.never_give_up)

    def needed(self, task: AttackTask[Any], closed: float) -> float:
        """The share of its gap that an image must have closed to earn a longer run."""
        return closed if self.gives_up(task) else 0

    def sweep(self, task: AttackTask[Any], budgets: Sequence[float]) -> Iterator[Proposal]:
        clean_score = task.goal.margin(task.model.logits(task.images))
        best = Best(task, clean_score)
        for eps in budgets:
            if self.traits.feeds_auc(task.past_boundary):
                best = Best(task, clean_score)
            yield self.propose(task, eps, best)

    def propose(self, task: AttackTask[Any], eps: float, best: Best) -> Proposal:
        best.late.zero_()
        self.search(task, eps, best)
        return Proposal(best.images.clone(), best.late.clone())


def came_near(share: float, score: Tensor, clean_score: Tensor) -> Tensor:
    """Whether each score is this share of the way from the clean score to 0. A share of 0 holds."""
    return score >= (1 - share) * clean_score if share else torch.ones_like(score, dtype=torch.bool)


def time_to_drop(step: int, done: Tensor) -> bool:
    """The one place inside a run where the host waits for the device."""
    return step % _STEPS_BETWEEN_DROPS.get(done.device.type, 1) == 0 and bool(done.any())


def rows_where(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def side_by_side(task: AttackTask[Any], rows: Tensor, runs: int) -> Iterator[Tensor]:
    """Groups of these rows, as runs × rows, that take no more memory than the task or a batch."""
    size = max(1, max(len(task.images), task.model.batch_size) // runs)
    for group in rows.split(size):
        yield group.expand(runs, -1)


def allowed_calls(task: AttackTask[Any], wanted: int, budgets: int = 1) -> int:
    """How many of the `wanted` calls of the model for one image fit in `task.most_queries`.

    A call is one query for each draw. A search that serves several `budgets` has the share of each.
    """
    if task.most_queries is None:
        return wanted
    return min(wanted, budgets * task.most_queries // task.model.draws)


def require_counts(**counts: object) -> None:
    """Refuse options that are not whole numbers above 0."""
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number above 0")
