"""The Fast Adaptive Boundary attack (Croce and Hein, 2020).

It steps onto the boundary of the linearised model, however far away, and then works back towards
the clean image. So it crosses flat regions that hold an attack inside the ball. Unlike the paper,
a step takes one pass: the value after a backward step is read from the same linearisation. And the
backward step shortens during a run, to cover ground first and to settle last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.losses import likeliest_rivals, margin, of_class, rivals
from harness.core.search import Best, Walk, require_counts, rows_where, side_by_side
from harness.core.threat import Threat, per_image, pick

_MOST_BIAS = 0.1
_OVERSHOOT = 1.05
_BACKWARD = (0.7, 0.98)
"""The share of the perturbation that a backward step keeps, at the start and the end of a run."""
_NEWTON_STEPS = 10
_NEAR = 1.5
"""Images whose smallest hit is within this many times a budget get the targeted runs."""


def shortest_step(images: Tensor, gradient: Tensor, rise: Tensor, threat: Threat) -> Tensor:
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


def _lead(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    best_rival = rivals(logits, labels).amax(1)
    aim = torch.where(targets == labels, best_rival, of_class(logits, targets))
    return aim - of_class(logits, labels)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2, 3))


@dataclass
class _Approach(Walk[float]):
    """A misclassified image scores by how far inside `eps` it lies."""

    targets: Tensor
    """The class to aim at; an image's own label stands for any other class."""

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, clean, threat = self.current, self.clean, self.task.threat
        logits, lead, gradient = self.task.model.differentiate(
            images, _lead, self.labels, self.targets
        )
        lead, wrong = lead.float().nan_to_num(0, 0, 0), margin(logits, self.labels) > 0
        kept = float(np.interp(step, (0, self.steps), _BACKWARD))
        origin = pick(wrong, clean.lerp(images, kept), images)
        onward, afresh = (
            shortest_step(start, gradient, -lead - _dot(gradient, start - images), threat)
            for start in (origin, clean)
        )
        near, far = threat.size(onward), threat.size(afresh)
        bias = (near / (near + far).clamp_min(1e-12)).clamp_max(_MOST_BIAS)
        moved = (origin + _OVERSHOOT * onward).lerp(clean + _OVERSHOOT * afresh, per_image(bias))
        self.current = moved.clamp_(0, 1)
        return images, torch.where(wrong, self.eps - threat.size(images - clean), -torch.inf)


class FAB(Attack):
    """A run at the nearest class, then runs at the likeliest `targets`. They serve all budgets."""

    family = "iterative"
    passes = 1500

    def __init__(self, steps: int = 100, targets: int = 9, exhaustive: bool = False) -> None:
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets, self.exhaustive = steps, targets, exhaustive

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        logits = task.model.logits(task.images)
        best = Best(task, torch.where(margin(logits, task.labels) > 0, budgets[0], -torch.inf))

        def run(rows: Tensor, targets: Tensor) -> None:
            clean, labels = task.images[rows], task.labels[rows]
            walk = _Approach(task, budgets[0], self.steps, clean, labels, clean, targets)
            best.pursue(walk, rows, stop_early=True)

        rows = best.standing()
        run(rows, task.labels[rows])
        ranked = likeliest_rivals(logits, task.labels, self.targets)
        for rows in side_by_side(task, self._worth_more(task, budgets, best), len(ranked)):
            run(rows.flatten(), ranked[:, rows[0]].flatten())
        size = task.threat.size(best.images - task.images)
        for eps in budgets:
            yield Proposal(pick(size <= eps, best.images, task.images))

    def passes_for(self, budgets: int, thorough: bool) -> float:
        return self.passes

    def full_effort(self, thorough: bool) -> bool:
        return False

    def _worth_more(self, task: AttackTask, budgets: Sequence[float], best: Best) -> Tensor:
        if self.exhaustive or task.exhaustive:
            return best.standing()
        size = budgets[0] - best.score
        wanted = size.isinf()
        for eps in budgets:
            wanted |= (size > eps) & (size <= _NEAR * eps)
        return rows_where(wanted)
