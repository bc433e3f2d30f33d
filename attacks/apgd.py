"""Auto-PGD (Croce and Hein, 2020, algorithm 1): cross-entropy, then targeted DLR."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from harness import AttackTask, Ball, Traits
from harness.attacks.apgd_l1 import L1Runs
from harness.attacks.outlook import FEWEST_STEPS, Allowance, Checked, Outlook
from harness.attacks.race import NEAREST, run_heats
from harness.attacks.ranking import places_of
from harness.threats.l1 import L1
from harness.toolkit import (
    Best,
    SearchAttack,
    aimed_lead,
    aimed_odds,
    came_near,
    per_image,
    pick,
    require_counts,
    side_by_side,
)

_MOMENTUM = 0.25
_RISING_SHARE = 0.75
_PROBE_STEPS = 10
_FIRST_PROBE_STREAM = 1_000_000  # past the random streams of the full runs
_CLOSED_FOR_FULL_RUN = 0.5
_CLOSED_FOR_TARGETED_RUNS = 0.75
_FULL_TARGETED_RUNS = 3
_L1_RESTARTS = 3
_PROBE_OUTLOOK = {1: None, 3: Allowance(0.6, 3), 6: Allowance(0.4, 3)}
_FULL_OUTLOOK = {
    0.1: None,
    0.25: Allowance(0.2, 4),
    0.45: Allowance(0.08, 3),
    0.7: Allowance(0.03, 2),
}
"""By the share of the run's steps."""

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes logits, labels and target classes."""


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """(z_t − z_y) / (z₁ − (z₃ + z₄) / 2), z sorted. With under 4 classes, the numerator alone."""
    lead = aimed_lead(logits, labels, targets)
    if logits.shape[1] < 4:
        return lead
    top = logits.topk(4).values
    return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


@cache
def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the steps since the last review."""
    reviews, last, percent, gap = {}, 0, 22, 22
    while percent < 100:
        step = math.ceil(percent * steps / 100)
        if step > last:
            reviews[step], last = step - last, step
        gap = max(gap - 3, 6)
        percent += gap
    return reviews


@dataclass
class _Ascent(Checked):
    loss: Loss
    targets: Tensor
    previous: Tensor = field(init=False)
    size: Tensor = field(init=False)
    last_loss: Tensor = field(init=False)
    rises: Tensor = field(init=False)
    peak: Tensor = field(init=False)
    peak_loss: Tensor = field(init=False)
    peak_gradient: Tensor = field(init=False)
    reviewed_loss: Tensor = field(init=False)
    just_halved: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images = self.current
        logits, loss, gradient = self.task.model.differentiate(
            images, self.loss, self.goal.labels, self.targets
        )
        if step == 0:
            self._begin(loss, gradient)
        self.rises += loss > self.last_loss
        self.last_loss = loss
        higher = loss > self.peak_loss
        self.peak = pick(higher, images, self.peak)
        self.peak_gradient = pick(higher, gradient, self.peak_gradient)
        self.peak_loss = torch.where(higher, loss, self.peak_loss)

        origin = images
        if span := checkpoints(self.steps).get(step):
            halve = self._review(span)
            origin, gradient = (
                pick(halve, self.peak, images),
                pick(halve, self.peak_gradient, gradient),
            )
        direction = self.task.threat.steepest(gradient, origin)
        moved = self.project(origin + per_image(self.size) * direction)
        if step:
            moved = self.project(moved.lerp(2 * origin - self.previous, _MOMENTUM))
        self.previous, self.current = origin, moved
        return images, self.goal.margin(logits)

    def _begin(self, loss: Tensor, gradient: Tensor) -> None:
        self.peak, self.peak_gradient = self.current, gradient
        self.last_loss = self.peak_loss = self.reviewed_loss = loss
        self.size = torch.full_like(loss, 2 * self.eps, dtype=gradient.dtype)
        self.rises = torch.zeros_like(loss)
        self.just_halved = torch.ones_like(loss, dtype=torch.bool)

    def _review(self, span: int) -> Tensor:
        """Halve the step of images whose loss oscillates or has stalled, and say which."""
        stalled = ~self.just_halved & (self.peak_loss <= self.reviewed_loss)
        halve = (self.rises <= _RISING_SHARE * span) | stalled
        self.size = torch.where(halve, self.size / 2, self.size)
        self.just_halved, self.reviewed_loss = halve, self.peak_loss
        self.rises = torch.zeros_like(self.rises)
        return halve


@dataclass
class _Search:
    """The runs at one budget."""

    task: AttackTask
    eps: float
    best: Best
    steps: int
    outlook: Outlook
    """Empty if no run is given up."""

    def run(self, rows: Tensor, loss: Loss, targets: Tensor, start: Tensor) -> Tensor:
        task = self.task
        clean, goal = task.images[rows], task.goal[rows]
        walk = _Ascent(task, self.eps, self.steps, clean, goal, start, loss, targets)
        walk.check_by(self.outlook, self.best.clean_score[rows])
        return self.best.pursue(walk, rows, stop_early=not task.past_boundary).score

    def probe(self, rows: Tensor, loss: Loss, targets: Tensor) -> Tensor:
        """A short run for each of the `targets`, which are targets × rows."""
        outlook, late = self.outlook and _PROBE_OUTLOOK, self.best.late.clone()
        short = replace(self, steps=min(_PROBE_STEPS, self.steps), outlook=outlook)
        starts = torch.cat([self._probe_start(rows, place) for place in range(len(targets))])
        reached = short.run(rows.repeat(len(targets)), loss, targets.flatten(), starts)
        self.best.late = late  # the end of a short run says nothing about convergence
        return reached.view_as(targets)

    def _probe_start(self, rows: Tensor, place: int) -> Tensor:
        if self.task.threat.norm == "linf":
            return self.task.images[rows]
        # An ℓ2 step follows the few largest slopes, so runs from one start all stay near it.
        return self.task.random_start(self.eps, _FIRST_PROBE_STREAM + place, rows)


class APGD(SearchAttack):
    """Cross-entropy, then each of the `targets` likeliest rival classes.

    Every loss gets a short run on every standing image. The full `steps` go to those that came
    near the boundary, and to the few targets that brought them nearest. Under ℓ∞ the runs are
    those of `race`, and under ℓ1 those of `apgd_l1`.
    """

    traits = Traits({"gradients"}, (Ball,), iterative=True, may_stop_early=True)
    passes = 250
    _is_by_image = True

    def __init__(self, steps: int = 100, targets: int = 9, exhaustive: bool = False) -> None:
        super().__init__(exhaustive)
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets = steps, targets

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        if isinstance(task.threat, L1):
            runs = L1Runs(task, eps, best, self.steps, self.gives_up(task))
            runs.search(self.targets, _L1_RESTARTS)
            return
        checks = self.gives_up(task) and not task.past_boundary and self.steps >= FEWEST_STEPS
        outlook = {round(share * self.steps): each for share, each in _FULL_OUTLOOK.items()}
        search = _Search(task, eps, best, self.steps, outlook if checks else {})
        if task.threat.norm == "linf" and self.gives_up(task):
            self._race(search)
            return
        if task.past_boundary:
            rows = best.every_row()
        else:
            rows = best.standing()
            (reached,) = search.probe(rows, aimed_odds, task.goal.aim[rows][None])
            rows = rows[self._promising(search, rows, reached)]
        search.run(rows, aimed_odds, task.goal.aim[rows], task.random_start(eps, 0, rows))

        ranked = task.goal.aims(task.model.logits(task.images), self.targets)
        for rows in side_by_side(task, best.standing(), len(ranked)):
            self._aim(search, rows, ranked[:, rows[0]])

    def _race(self, search: _Search) -> None:
        task, eps, best = search.task, search.eps, search.best
        if task.past_boundary:
            rows = best.every_row()
            search.run(rows, aimed_odds, task.goal.aim, task.random_start(eps, 0, rows))
        race = run_heats(task, eps, best, self.steps, self.targets)
        race.shake(self.steps)
        chosen = race.entering(NEAREST)
        rows, aims = race.rows[chosen], race.aims[chosen]
        lead = partial(aimed_lead, must_win=task.goal.targets is not None)
        search.run(rows, lead, aims, task.random_start(eps, 1, rows))

    def _aim(self, search: _Search, rows: Tensor, targets: Tensor) -> None:
        """Targeted runs. `rows` and `targets` are both targets × images."""
        task, best = search.task, search.best
        must_win = task.goal.targets is not None
        lead = partial(aimed_lead, must_win=must_win)
        # The plain lead is linear in the logits, so the short runs are exact on a linear model.
        reached = search.probe(rows[0], lead, targets)
        chosen = self._promising(search, rows, reached)
        if self.gives_up(task):
            places = places_of(reached)
            chosen &= places < _FULL_TARGETED_RUNS
            chosen &= came_near(_CLOSED_FOR_TARGETED_RUNS, best.score, best.clean_score)[rows]
        starts = [
            task.random_start(search.eps, stream, rows[0, wanted])
            for stream, wanted in enumerate(chosen, start=1)
        ]
        search.run(
            rows[chosen], lead if must_win else targeted_dlr, targets[chosen], torch.cat(starts)
        )

    def _promising(self, search: _Search, rows: Tensor, reached: Tensor) -> Tensor:
        needed, best = self.needed(search.task, _CLOSED_FOR_FULL_RUN), search.best
        return (best.score[rows] <= 0) & came_near(needed, reached, best.clean_score[rows])
