"""Projected gradient descent (Madry et al., 2018), keeping the best iterate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness import AttackTask, Ball, Proposal, Traits
from harness.attacks.loss_choice import Loss, logits_and_gradient
from harness.attacks.outlook import Allowance
from harness.toolkit import (
    Best,
    Frontier,
    SearchAttack,
    Walk,
    per_image,
    require_counts,
    unit_length,
)

_CLIMB_STEPS = 2
_PROBE_STEPS = 8
_CLOSED_FOR_FULL_RUN = 0.85
_AFTER_PROBE = Allowance(0.01, 1)
_CLOSED_FOR_RESTART = 0.98
_CLOSED_FOR_RESTART_PAST_BOUNDARY = 0.9
_BUDGETS_IN_A_CURVE = 4
_WARM_RUN = 0.3
"""The steps of a run that starts from the last budget's images, as a share of a full one's."""
_WARM_MOMENTUM = 0.6


@dataclass
class _Descent(Walk[Tensor]):
    loss: Loss
    momentum: float = 0
    velocity: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, model, goal = self.current, self.task.model, self.goal
        if step == self.steps:
            return images, self.goal.margin(model.logits(images))
        logits, gradient = logits_and_gradient(
            self.task, images, goal.labels, goal.targets, self.loss
        )
        if self.momentum:
            gradient = unit_length(gradient) + (self.momentum * self.velocity if step else 0)
            self.velocity = gradient
        # Long steps first to cross the ball, short ones last to settle.
        size = per_image(self.eps * (1 - step / self.steps) ** 2)
        self.current = self.project(images + size * self.task.threat.steepest(gradient, images))
        return images, self.goal.margin(logits)


class PGD(SearchAttack):
    """A run from the best image so far, then runs from random starts: `restarts` in all."""

    traits = Traits({"gradients"}, (Ball,), iterative=True, may_stop_early=True)
    passes = 100
    _is_by_image = True

    def __init__(
        self,
        steps: int = 40,
        restarts: int = 2,
        exhaustive: bool = False,
        loss: Loss = "cross-entropy",
    ) -> None:
        super().__init__(exhaustive)
        require_counts(steps=steps, restarts=restarts)
        self.steps, self.restarts, self.loss = steps, restarts, loss

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        if self.gives_up(task) and not task.past_boundary:
            return self._frontier(task, budgets).proposals()
        is_curve = len(budgets) >= _BUDGETS_IN_A_CURVE and self.loss == "cross-entropy"
        if self.gives_up(task) and is_curve and task.model.signals and task.model.draws == 1:
            return self._warm_curve(task, budgets)
        return super().sweep(task, budgets)

    def passes_for(self, budgets: int, past_boundary: bool) -> float:
        return self.passes * (budgets if past_boundary or self.exhaustive else 1)

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        """Full runs at this one budget."""

        def run(rows: Tensor, start: Tensor) -> None:
            walk = self._walk(task, eps, self.steps, rows, start)
            best.pursue(walk, rows, stop_early=not task.past_boundary)

        rows = best.every_row() if task.past_boundary else best.standing()
        run(rows, best.images[rows])
        for restart in range(1, self.restarts):
            rows = best.standing(self.needed(task, _CLOSED_FOR_RESTART_PAST_BOUNDARY))
            run(rows, task.random_start(eps, restart, rows))

    def _warm_curve(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        """Past the boundary at every budget, each time from the last perturbations, scaled up."""
        clean, steps = task.images, max(1, round(_WARM_RUN * self.steps))
        clean_score = task.goal.margin(task.model.logits(clean))
        per_budget = torch.zeros_like(clean)
        for eps in budgets:
            best = Best(task, clean_score)
            rows = best.every_row()
            start = task.threat.project(clean + eps * per_budget, clean, eps)
            walk = self._walk(task, eps, steps, rows, start)
            walk.momentum = _WARM_MOMENTUM
            best.pursue(walk, rows, stop_early=False)
            best.late.zero_()  # the end of a short run says nothing about convergence
            rows = best.standing(_CLOSED_FOR_RESTART_PAST_BOUNDARY)
            walk = self._walk(task, eps, self.steps, rows, best.images[rows])
            best.pursue(walk, rows, stop_early=False)
            per_budget = (best.images - clean) / (eps or 1)
            yield Proposal(best.images, best.late)

    def _walk(
        self, task: AttackTask, eps: Tensor | float, steps: int, rows: Tensor, start: Tensor
    ) -> _Descent:
        each = eps if isinstance(eps, Tensor) else start.new_full((len(rows),), eps)
        return _Descent(task, each, steps, task.images[rows], task.goal[rows], start, self.loss)

    def _frontier(self, task: AttackTask, budgets: Sequence[float]) -> Frontier:
        """A few steps at every budget, then longer runs at one budget for each image."""
        clean_score = task.goal.margin(task.model.logits(task.images))
        best, frontier = Best(task, clean_score), Frontier(task, budgets, clean_score)
        # Starting at the top would be cheaper, but long first steps get lost on a rugged model.
        for budget in budgets:
            rows = best.standing()
            walk = self._walk(task, budget, min(_CLIMB_STEPS, self.steps), rows, best.images[rows])
            best.pursue(walk, rows, stop_early=True)
            frontier.climb(best)

        def probe(rows: Tensor, eps: Tensor, start: Tensor) -> None:
            walk = self._walk(task, eps, min(_PROBE_STEPS, self.steps), rows, start)
            frontier.descend(walk, rows, notes_late=False)

        climbed = frontier.score
        probe(*frontier.standing(0))
        if task.threat.norm != "linf" and self.restarts > 1:
            # In other balls a run can stall far from a boundary that another start reaches.
            rows, eps, _ = frontier.standing(0)
            probe(rows, eps, task.random_start(eps, 0, rows))
        for run in range(self.restarts):
            rows, eps, start = frontier.standing(
                _CLOSED_FOR_RESTART if run else _CLOSED_FOR_FULL_RUN
            )
            # Where the probe gained little, the loss is smooth and a longer run gains less.
            score = frontier.score[rows]
            hope = _AFTER_PROBE.reaches(score, -clean_score[rows], (score - climbed[rows]).abs())
            rows, eps, start = rows[hope], eps[hope], start[hope]
            if run:
                start = task.random_start(eps, run, rows)
            frontier.descend(self._walk(task, eps, self.steps, rows, start), rows, notes_late=True)
        return frontier
