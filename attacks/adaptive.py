"""Orthogonal and selective PGD (Bryniarski et al., 2021): fool classifier and detector together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness import Attack, AttackTask, Ball, Prediction, Proposal, Traits
from harness.attacks.grid import try_all
from harness.toolkit import (
    Best,
    Enumerable,
    PixelSet,
    Walk,
    aimed_odds,
    pick,
    require_counts,
    unit_length,
)

_MOMENTUM = 0.5


def _excess(signals: Mapping[str, Tensor], limits: Mapping[str, float]) -> Tensor:
    """How far the worst signal is over its limit, relative to that limit; below 0 passes."""
    over = [(signals[name] - limit) / (abs(limit) + 1e-6) for name, limit in limits.items()]
    return torch.stack(over).amax(0) + 1e-4  # the sliver survives another batch size's rounding


def _score(lead: Tensor, excess: Tensor) -> Tensor:
    """Above 0 when wrong and unflagged. Below that, any wrong image beats any correct one."""
    unflagged = (-excess.float()).nan_to_num(-1e6).atan()
    return torch.where(lead > 0, unflagged, lead.atan() - 2)


@dataclass
class _Evasion(Walk[float]):
    targets: Tensor
    """The class to aim at; an image's own label stands for any other class."""
    orthogonal: bool
    velocity: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, labels = self.current, self.goal.labels
        logits, ((_, fool), (hidden, hide)) = self.task.model.differentiate_with_signals(
            images, self._losses, labels, self.targets
        )
        lead = self.goal.margin(logits)
        arrived = (lead > 0) & ((self.targets == labels) | (logits.argmax(1) == self.targets))
        wanted, other = pick(arrived, hide, fool), unit_length(pick(arrived, fool, hide))
        if self.orthogonal:  # leave out the part of the step that would undo the other goal
            wanted = wanted - other * (wanted * other).sum((1, 2, 3), keepdim=True).clamp_max(0)
        wanted = unit_length(wanted)
        self.velocity = wanted.lerp(self.velocity, _MOMENTUM) if step else wanted
        self.current = self.moved(step, 0.01 + 0.3 * (1 - step / self.steps) ** 2)
        return images, _score(lead, -hidden)

    def moved(self, step: int, share: float) -> Tensor:
        """The next images, about this share of the way across what the threat allows."""
        direction = self.task.threat.steepest(self.velocity, self.current)
        return self.project(self.current + share * self.eps * direction)

    def _losses(self, prediction: Prediction, labels: Tensor, targets: Tensor) -> list[Tensor]:
        fool = aimed_odds(prediction.logits, labels, targets)
        return [fool, -_excess(prediction.signals, self.task.limits)]


@dataclass
class _PixelEvasion(_Evasion):
    """Every pixel keeps a colour of its own, and those whose colours have helped most are shown."""

    colours: Tensor = field(init=False)
    worth: Tensor = field(init=False)

    def moved(self, step: int, share: float) -> Tensor:
        if step == 0:
            self.colours = (self.clean + self.velocity.sign()).clamp(0, 1)
            self.worth = torch.zeros_like(self.clean[:, :1])
        self.colours = (self.colours + share * self.velocity.sign()).clamp(0, 1)
        gain = (self.velocity * (self.colours - self.clean)).sum(1, keepdim=True)
        self.worth = self.worth.lerp(gain, share)
        return torch.where(self.task.threat.choose(self.worth, self.eps), self.colours, self.clean)


class Adaptive(Attack):
    """A selective run, an orthogonal one, then orthogonal runs at the likeliest `targets`.

    Under a threat whose proposals can all be tried, it tries them all.
    """

    traits = Traits({"gradients", "signals"}, (Ball, PixelSet, Enumerable), iterative=True)
    passes = 600

    def __init__(self, steps: int = 60, targets: int = 2, signal: str | None = None) -> None:
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets = steps, targets
        self.signal = signal
        """The one signal to evade; all at once by default. The plan sets the limits from it."""

    def sweep(self, task: AttackTask[Any], budgets: Sequence[float]) -> Iterator[Proposal]:
        def score(images: Tensor, rows: Tensor) -> Tensor:
            prediction = task.model.predict(images)
            lead = task.goal[rows].margin(prediction.logits)
            return _score(lead, _excess(prediction.signals, task.limits))

        if isinstance(task.threat, Enumerable):
            return try_all(task, budgets, score, stop_early=True)
        return self._descend(task, budgets)

    def _descend(self, task: AttackTask[Any], budgets: Sequence[float]) -> Iterator[Proposal]:
        clean, aim = task.model.predict(task.images), task.goal.aim
        clean_score = _score(task.goal.margin(clean.logits), _excess(clean.signals, task.limits))
        ranked = task.goal.aims(clean.logits, self.targets)
        others = [(rival, True) for rival in ranked if task.targets is None]
        runs = [(aim, False), (aim, True), *others]
        evasion = _PixelEvasion if isinstance(task.threat, PixelSet) else _Evasion
        for eps in budgets:
            best = Best(task, clean_score)
            for targets, orthogonal in runs:
                rows = best.standing()
                images, goal = task.images[rows], task.goal[rows]
                walk = evasion(
                    task, eps, self.steps, images, goal, images, targets[rows], orthogonal
                )
                best.pursue(walk, rows, stop_early=True)
            yield Proposal(best.images, best.late)
