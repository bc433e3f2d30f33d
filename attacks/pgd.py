"""Projected gradient descent (Madry et al., 2018), keeping the best iterate."""

from dataclasses import dataclass

from torch import Tensor

from harness.core.attack import AttackTask
from harness.core.losses import margin
from harness.core.search import Best, SearchAttack, Walk, every_row, require_counts

_PROBE_STEPS = 4
_CLOSED_FOR_FULL_RUN = 0.6
_CLOSED_FOR_RESTART = 0.9


@dataclass
class _Descent(Walk):
    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, model = self.current, self.task.model
        if step == self.steps:
            return images, margin(model.logits(images), self.labels)
        logits, _, gradient = model.differentiate(images, None, self.labels)
        # Long steps first to cross the ball, short ones last to settle.
        size = self.eps * (1 - step / self.steps) ** 2
        self.current = self.project(images + size * self.task.threat.steepest(gradient, images))
        return images, margin(logits, self.labels)


class PGD(SearchAttack):
    """A run from the best image so far, then runs from random starts: `restarts` in all."""

    family = "iterative"
    passes = 80

    def __init__(self, steps: int = 40, restarts: int = 2, exhaustive: bool = False) -> None:
        super().__init__(exhaustive)
        require_counts(steps=steps, restarts=restarts)
        self.steps, self.restarts = steps, restarts

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        def run(rows: Tensor, steps: int, start: Tensor) -> None:
            walk = _Descent(task, eps, steps, task.images[rows], task.labels[rows], start)
            best.pursue(walk, rows, stop_early=not task.thorough)

        if task.thorough:
            rows = every_row(task)
        else:
            rows = best.standing()
            run(rows, min(_PROBE_STEPS, self.steps), best.images[rows])
            best.late.zero_()
            rows = best.standing(self.needed(task, _CLOSED_FOR_FULL_RUN))
        run(rows, self.steps, best.images[rows])
        for restart in range(1, self.restarts):
            rows = best.standing(self.needed(task, _CLOSED_FOR_RESTART))
            run(rows, self.steps, task.random_start(eps, restart, rows))
