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
_NEAR = 1.4
"""A target gets a full run if its short one came within this many times a budget."""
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
class BoundarySearch:
    """Runs that improve `best`. An image leaves them once it has a hit within `eps`."""

    task: AttackTask
    eps: float
    best: Best
    steps: int

    def full_run(self, rows: Tensor, targets: Tensor) -> Tensor:
        return self._run(rows, targets, self.steps, _KEPT_IN_FULL_RUN)

    def short_run(self, rows: Tensor, targets: Tensor) -> Tensor:
        return self._run(rows, targets, math.ceil(_SHORT_RUN * self.steps), _KEPT_IN_SHORT_RUN)

    def smallest(self, rows: Tensor) -> Tensor:
        """The size of each row's smallest hit so far."""
        return self.eps - self.best.score[rows]

    def _run(self, rows: Tensor, targets: Tensor, steps: int, kept: float) -> Tensor:
        """The size of each run's smallest hit, which is infinite if it had none."""
        task, eps, best = self.task, self.eps, self.best
        clean, goal = task.images[rows], task.goal[rows]
        walk = BoundaryWalk(task, eps, steps, clean, goal, clean, targets, kept)
        start, score = best.pursue(walk, rows, stop_early=True)

        left, steps = best.score[rows] <= 0, math.ceil(_SHRINKING_RUN * self.steps)
        ball = ShrinkingBall(task, eps, steps, clean, goal, start, targets, _FIRST_SHRINK)
        ball.keep(left)
        score[left] = score[left].maximum(best.pursue(ball, rows[left], stop_early=True).score)
        return eps - score


class FAB(Attack):
    """Short runs at the nearest class and the likeliest `targets`, then full runs at those that
    came near a budget. They serve all budgets.
    """

    traits = Traits({"gradients"}, iterative=True, stops_at_boundary=True, minimises=True)
    passes = 1500

    def __init__(self, steps: int = 100, targets: int = 9, exhaustive: bool = False) -> None:
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets, self.exhaustive = steps, targets, exhaustive

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        logits = task.model.logits(task.images)
        best = clean_hits(task, logits, budgets[0])
        search = BoundarySearch(task, budgets[0], best, self.steps)

        rows = best.standing()
        search.short_run(rows, task.goal.aim[rows])
        ranked = task.goal.aims(logits, self.targets)
        for group in side_by_side(task, best.standing(), len(ranked)):
            rows, targets = group.flatten(), ranked[:, group[0]].flatten()
            reached = search.short_run(rows, targets)
            chosen = best.score[rows] <= 0
            if not (self.exhaustive or task.never_give_up):
                chosen &= _is_promising(reached, search.smallest(rows), budgets)
            search.full_run(rows[chosen], targets[chosen])

        size = task.threat.size(best.images - task.images)
        for eps in budgets:
            yield Proposal(pick(size <= eps, best.images, task.images))


def _is_promising(reached: Tensor, smallest: Tensor, budgets: Sequence[float]) -> Tensor:
    """Whether each short run came near a budget that its image has withstood.

    One without any hit says nothing about how far its target is, so it is promising too.
    """
    promising = reached.isinf()
    for eps in budgets:
        promising |= (smallest > eps) & (reached <= _NEAR * eps)
    return promising
