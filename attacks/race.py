"""APGD's shortcut under ℓ∞: the losses race, and each round is for the runs that may still win."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask
from harness.attacks.climbing import Heat, Shaken
from harness.attacks.outlook import Allowance
from harness.attacks.ranking import places_of
from harness.toolkit import Best, aimed_lead, pick, side_by_side

_HEAT_STEPS = 10
_FINALISTS = 3
_FADING = 0.5
"""What is left of an earlier gain after each further run."""


class Entry(NamedTuple):
    """Which runs enter a round."""

    places: int
    """The most for one image."""
    allowance: Allowance


_ROUNDS = (
    (0.12, Entry(3, Allowance(0.45))),
    (0.3, Entry(3, Allowance(0.1, 4))),
    (1, Entry(2, Allowance(0.04, 3))),
)
"""With the length of each, as a share of a full run."""
_RESTART = Entry(1, Allowance(0.01, 3))
_RESTARTS = 2
NEAREST = Entry(1, Allowance(0.05, 1))


@dataclass
class Race:
    """The runs that are left after the heats. Tensors are runs × images."""

    task: AttackTask
    eps: float
    best: Best
    rows: Tensor
    aims: Tensor
    by_odds: Tensor
    """These runs raise the log-odds of their aim, and the others its lead."""
    gap: Tensor
    """How far the aim trails on the clean image."""
    images: Tensor
    score: Tensor
    gain: Tensor
    """Of its last shaken runs. It is large where the loss is rugged, and longer runs pay there."""

    def entering(self, entry: Entry) -> Tensor:
        places = places_of(self.score)
        has_hope = entry.allowance.reaches(self.score, self.gap, self.gain)
        return has_hope & (places < entry.places) & (self.best.score[self.rows] <= 0)

    def shake(self, steps: int) -> None:
        """Ever longer runs from the best images so far, and then some from the clean ones."""
        late = self.best.late
        for stream, (length, entry) in enumerate(_ROUNDS):
            self.best.late = late.clone()  # the end of a short run says nothing about convergence
            self._round(entry, max(1, round(length * steps)), stream, afresh=False)
        for restart in range(_RESTARTS):
            self._round(_RESTART, steps, len(_ROUNDS) + restart, afresh=True)

    def _round(self, entry: Entry, steps: int, stream: int, *, afresh: bool) -> None:
        task, chosen = self.task, self.entering(entry)
        rows, random = self.rows[chosen], np.random.default_rng([task.seed, stream])
        clean, before = task.images[rows], self.images[chosen]
        aims, start = (self.aims[chosen], self.by_odds[chosen]), clean if afresh else before
        walk = Shaken(task, self.eps, steps, clean, task.goal[rows], start, *aims, random)
        reached = self.best.pursue(walk, rows, stop_early=not task.past_boundary)
        gain = (reached.score - self.score[chosen]).clamp_min(0)
        self.images[chosen] = pick(gain > 0, reached.images, before)
        self.score[chosen] += gain
        self.gain[chosen] = gain.maximum(self.gain[chosen] * _FADING)


def run_heats(task: AttackTask, eps: float, best: Best, steps: int, targets: int) -> Race:
    """A short run on each standing image for the log-odds, and one for each target's lead."""
    logits, must_win = task.model.logits(task.images), task.goal.targets is not None
    aims = torch.cat([task.goal.aim[None], task.goal.aims(logits, targets)])
    gaps = -torch.stack([aimed_lead(logits, task.labels, each, must_win) for each in aims]).float()
    by_odds = (torch.arange(len(aims), device=aims.device) == 0)[:, None].expand_as(aims)
    late, finalists = best.late.clone(), []
    for rows in side_by_side(task, best.standing(), len(aims)):
        runs, own = rows.flatten(), [each[:, rows[0]] for each in (aims, by_odds, gaps)]
        clean, losses = task.images[runs], (own[0].flatten(), own[1].flatten())
        walk = Heat(task, eps, min(_HEAT_STEPS, steps), clean, task.goal[runs], clean, *losses)
        reached = best.pursue(walk, runs, stop_early=not task.past_boundary)
        images, score = (each.unflatten(0, rows.shape) for each in reached)
        top = score.argsort(dim=0, descending=True, stable=True)[:_FINALISTS]
        columns = torch.arange(rows.shape[1], device=rows.device)
        finalists.append([each[top, columns] for each in (rows, *own, images, score)])
    best.late = late
    joined = (torch.cat(parts, 1) for parts in zip(*finalists, strict=True))
    rows, aims, by_odds, gaps, images, score = joined
    return Race(task, eps, best, rows, aims, by_odds, gaps, images, score, torch.zeros_like(score))
