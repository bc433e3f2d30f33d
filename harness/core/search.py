"""What iterative attacks share: the best image so far, and spending steps where they count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.losses import margin
from harness.core.threat import pick

_LATE = 0.8
# Dropping rows makes a GPU wait for a count. In between, finished rows are frozen.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 10}


@dataclass
class Walk:
    """One run of an attack. Every tensor field has a row for each image still in the run."""

    task: AttackTask
    eps: float
    steps: int
    clean: Tensor
    labels: Tensor
    current: Tensor

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        """Score some images and move on. Returns them and their scores; above 0 is a success."""
        raise NotImplementedError

    def project(self, images: Tensor) -> Tensor:
        return self.task.threat.project(images, self.clean, self.eps)

    def keep(self, kept: Tensor) -> None:
        for item in fields(self):
            if isinstance(value := getattr(self, item.name, None), Tensor):
                setattr(self, item.name, value[kept])


class Best:
    """For each image of a task, the candidate with the highest score so far."""

    def __init__(self, task: AttackTask, clean_score: Tensor) -> None:
        self.clean_score = clean_score
        self.images = task.images.clone()
        self.score = clean_score.clone()
        self.late = torch.zeros_like(clean_score, dtype=torch.bool)

    def standing(self, closed: float = 0, score: Tensor | None = None) -> Tensor:
        """The unbroken rows whose `score` has closed this share of the clean image's gap."""
        wanted = self.score <= 0
        if closed:
            wanted &= (self.score if score is None else score) >= (1 - closed) * self.clean_score
        return wanted.nonzero().squeeze(1)

    def pursue(self, walk: Walk, rows: Tensor, *, stop_early: bool) -> Tensor:
        """Run `walk` on these rows. Returns this run's best scores; −∞ for other rows."""
        reached = torch.full_like(self.score, -torch.inf)
        images, score, late = walk.current, reached[rows], self.late[rows] & False
        interval = _STEPS_BETWEEN_DROPS.get(rows.device.type, 1)
        for step in range(walk.steps + 1):
            if not len(rows):
                break
            candidates, new = walk.advance(step)
            better = (new > score) & (score <= 0) if stop_early else new > score
            if step > _LATE * walk.steps:
                late = late | ((new > 0) & (score <= 0))
            images, score = pick(better, candidates, images), torch.where(better, new, score)
            last = step == walk.steps
            if last or (stop_early and step % interval == 0 and bool((score > 0).any())):
                done = (score > 0) | last
                reached[rows[done]] = score[done]
                self._offer(rows[done], images[done], score[done], late[done])
                kept = (~done).nonzero().squeeze(1)
                rows, images, score, late = rows[kept], images[kept], score[kept], late[kept]
                walk.keep(kept)
        return reached

    def _offer(self, rows: Tensor, images: Tensor, score: Tensor, late: Tensor) -> None:
        better = score > self.score[rows]
        rows = rows[better]
        self.images[rows], self.score[rows] = images[better], score[better]
        self.late[rows] = late[better]


class SearchAttack(Attack):
    """An attack that improves a `Best`.

    Unless the task is thorough, one `Best` serves all budgets: a broken image is carried upwards
    for free, and the others start from where the smaller budget left them.
    """

    def __init__(self, exhaustive: bool = False) -> None:
        self.exhaustive = exhaustive

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        raise NotImplementedError

    def needed(self, task: AttackTask, closed: float) -> float:
        """The share of its gap that an image must have closed to earn a longer run."""
        return 0 if self.exhaustive or task.exhaustive else closed

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        clean_score = margin(task.model.logits(task.images), task.labels)
        best = Best(task, clean_score)
        for eps in budgets:
            if self.full_effort(task.thorough):
                best = Best(task, clean_score)
            best.late.zero_()
            self.search(task, eps, best)
            yield Proposal(best.images.clone(), best.late.clone())

    def full_effort(self, thorough: bool) -> bool:
        return thorough


def every_row(task: AttackTask) -> Tensor:
    return torch.arange(len(task.images), device=task.images.device)


def require_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number above 0")
