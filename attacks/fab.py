"""The Fast Adaptive Boundary attack (Croce and Hein, 2020, algorithm 1).

It steps onto the boundary of the linearised model, however far away, and then works back towards
the clean image. So it crosses flat regions that hold an attack inside the ball. Its long steps
never settle on a rugged boundary, so each run is followed by a search in a shrinking ball, which
starts from the run's smallest hit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness import Attack, AttackTask, Ball, Proposal, Traits
from harness.attacks.ranking import places_of
from harness.attacks.shrinking import NearestHit, ShrinkingBall, clean_hits
from harness.toolkit import Best, per_image, pick, require_counts, side_by_side

_MOST_BIAS = 0.1  # the paper's α_max
_OVERSHOOT = 1.05  # its η
_KEPT_IN_FULL_RUN = 0.9  # its β
_KEPT_IN_SHORT_RUN = 0.7
_SHORT_RUN = 0.15
"""The steps of a short run, as a share of a full one's."""
_SHRINKING_RUN = 0.3
"""The steps of the search that follows each run, likewise."""
_FIRST_SHRINK = 0.3
_SOUNDING_STEPS = (2, 1)
_SETTLED = 1.1
"""Two soundings whose hits differ by less than this factor show that the walk has settled."""
_NEAR_AFTER_A_THIRD = 1.45
_NEAR = 1.25
"""Within how many times a budget a short run must have come: to go on, and to earn a full run."""
_FULL_RUNS = 3
_NEWTON_STEPS = 10


def shortest_step(images: Tensor, gradient: Tensor, rise: Tensor, threat: Ball) -> Tensor:
    """The smallest δ with gradient·δ = rise that stays in [0, 1], or the nearest to it.

    Each pixel moves by min(λ·rate, its room). The rise is concave in λ, so Newton's method climbs
    to it from below, without the paper's sort.
    """
    slope = gradient * per_image(rise.sign())
    room = torch.where(slope > 0, 1 - images, images).flatten(1)
    direction = threat.steepest(slope)
    rate, slope = direction.abs().flatten(1), slope.abs().flatten(1)
    wanted, gain = rise.abs().unsqueeze(1), slope * rate
    length, moved = torch.zeros_like(wanted), torch.zeros_like(room)
    for _ in range(_NEWTON_STEPS):
        missing = (wanted - (slope * moved).sum(1, keepdim=True)).clamp_min(0)
        free = (gain * (moved < room)).sum(1, keepdim=True)
        length = (length + missing / free.clamp_min(1e-30)).clamp_max(1e30)
        moved = room.minimum(length * rate)
    return direction.sign() * moved.view_as(images)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2, 3))


@dataclass
class BoundaryWalk(NearestHit):
    """The paper's iteration."""

    kept: float
    """The share of the perturbation that a backward step keeps."""

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, clean, threat = self.current, self.clean, self.task.threat
        _, lead, gradient = self.linearise()
        onward = shortest_step(images, gradient, -lead, threat)
        afresh = shortest_step(clean, gradient, -lead - _dot(gradient, clean - images), threat)
        near, far = threat.size(onward), threat.size(afresh)
        bias = (near / (near + far).clamp_min(1e-12)).clamp_max(_MOST_BIAS)
        moved = (images + _OVERSHOOT * onward).lerp(clean + _OVERSHOOT * afresh, per_image(bias))
        size = self.size_of_hit(moved.clamp_(0, 1), self.task.model.logits(moved))
        # The next gradient must be taken after the backward step. That of the hit itself would
        # save a pass, but it is often flat, or belongs to another piece of the boundary.
        self.current = pick(size.isinf(), moved, clean.lerp(moved, self.kept))
        return moved, self.eps - size


@dataclass
class _Shrinking(ShrinkingBall):
    wanted: Tensor
    """The size that each run is of use at."""

    def hopeless(self, step: int, score: Tensor) -> Tensor | None:
        if step != self.steps // 3:
            return None
        return score.isfinite() & (self.eps - score > _NEAR_AFTER_A_THIRD * self.wanted)


@dataclass
class BoundarySearch:
    """Runs that improve `best`. An image leaves them once it has a hit within `eps`."""

    task: AttackTask
    eps: float
    best: Best
    steps: int
    budgets: Sequence[float] | None = None
    """If given, a short run ends when it is too far from all that its image has withstood."""

    def full_run(self, rows: Tensor, targets: Tensor) -> None:
        clean = self.task.images[rows]
        images, score = self._walk(rows, targets, clean, self.steps, _KEPT_IN_FULL_RUN)
        self._shrink(rows, targets, images, torch.full_like(score, torch.inf))

    def short_run(self, rows: Tensor, targets: Tensor) -> Tensor:
        """The size of each run's smallest hit, which is infinite if it had none."""
        clean, steps = self.task.images[rows], math.ceil(_SHORT_RUN * self.steps)
        images, sizes = clean, []
        for part in _SOUNDING_STEPS:
            start = clean.lerp(images, _KEPT_IN_SHORT_RUN)
            images, score = self._walk(rows, targets, start, part, _KEPT_IN_SHORT_RUN)
            sizes.append(self.eps - score)
        size = torch.minimum(*sizes)
        is_settled = size.isfinite() & (torch.maximum(*sizes) < _SETTLED * size)
        left = (~is_settled | (self.budgets is None)) & (self.best.score[rows] <= 0)

        start = clean[left].lerp(images[left], _KEPT_IN_SHORT_RUN)
        steps = max(steps - sum(_SOUNDING_STEPS) - len(_SOUNDING_STEPS), 1)
        images[left], score = self._walk(
            rows[left], targets[left], start, steps, _KEPT_IN_SHORT_RUN
        )
        size[left] = size[left].minimum(self.eps - score)
        # On a flat model a walk settles far from the nearest hit, so every run goes on to this.
        return size.minimum(self.eps - self._shrink(rows, targets, images, self.wanted(rows)))

    def wanted(self, rows: Tensor) -> Tensor:
        """For each row, the largest budget that holds no hit so far."""
        smallest = self.eps - self.best.score[rows]
        if self.budgets is None:
            return torch.full_like(smallest, torch.inf)
        budgets = smallest.new_tensor(self.budgets)
        return (budgets * (budgets < smallest[:, None])).amax(1)

    def _walk(
        self, rows: Tensor, targets: Tensor, start: Tensor, steps: int, kept: float
    ) -> tuple[Tensor, Tensor]:
        clean, goal = self.task.images[rows], self.task.goal[rows]
        walk = BoundaryWalk(self.task, self.eps, steps, clean, goal, start, targets, kept)
        return self.best.pursue(walk, rows, stop_early=True)

    def _shrink(self, rows: Tensor, targets: Tensor, start: Tensor, wanted: Tensor) -> Tensor:
        task, steps = self.task, math.ceil(_SHRINKING_RUN * self.steps)
        clean, goal, left = task.images[rows], task.goal[rows], self.best.score[rows] <= 0
        ball = _Shrinking(task, self.eps, steps, clean, goal, start, targets, _FIRST_SHRINK, wanted)
        ball.keep(left)
        score = torch.full_like(wanted, -torch.inf)
        score[left] = self.best.pursue(ball, rows[left], stop_early=True).score
        return score


class FAB(Attack):
    """Short runs at the nearest class and the likeliest `targets`, then full runs at those that
    came near a budget. They serve all budgets.
    """

    traits = Traits({"gradients"}, iterative=True, stops_at_boundary=True, minimises=True)
    passes = 700
    _is_by_image = True

    def __init__(self, steps: int = 100, targets: int = 9, exhaustive: bool = False) -> None:
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets, self.exhaustive = steps, targets, exhaustive

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        logits = task.model.logits(task.images)
        best = clean_hits(task, logits, budgets[0])
        gives_up = not (self.exhaustive or task.never_give_up)
        search = BoundarySearch(task, budgets[0], best, self.steps, budgets if gives_up else None)

        rows = best.standing()
        search.short_run(rows, task.goal.aim[rows])
        ranked, finalists = task.goal.aims(logits, self.targets), []
        for rows in side_by_side(task, best.standing(), len(ranked)):
            targets = ranked[:, rows[0]]
            reached = search.short_run(rows.flatten(), targets.flatten()).view_as(rows)
            chosen = best.score[rows] <= 0
            if gives_up:
                chosen &= _is_promising(reached, search.wanted(rows[0]))
            finalists.append(torch.stack([rows[chosen], targets[chosen]]))
        _run_in_full(search, *torch.cat(finalists, 1))

        size = task.threat.size(best.images - task.images)
        for eps in budgets:
            yield Proposal(pick(size <= eps, best.images, task.images))


def _is_promising(reached: Tensor, wanted: Tensor) -> Tensor:
    """Of each image's short runs, the few that came nearest to a budget that it has withstood.

    One without any hit says nothing about how far its target is, so it is promising too.
    """
    places = places_of(-reached)
    return reached.isinf() | ((reached <= _NEAR * wanted) & (places < _FULL_RUNS))


def _run_in_full(search: BoundarySearch, rows: Tensor, targets: Tensor) -> None:
    """In groups that fit in memory. An image's runs stay together, as one hit ends them all."""
    runs = max(1, int(rows.bincount().max())) if len(rows) else 1
    for group in side_by_side(search.task, rows.unique(), runs):
        own = torch.isin(rows, group[0])
        search.full_run(rows[own], targets[own])
