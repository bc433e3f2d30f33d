"""Orthogonal and selective PGD (Bryniarski et al., 2021): fool classifier and detector together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness import Attack, AttackTask, Ball, Prediction, Proposal, Traits
from harness.toolkit import (
    Best,
    Walk,
    likeliest_rivals,
    log_odds,
    of_class,
    pick,
    require_counts,
    rivals,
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
        size = self.eps * (0.01 + 0.3 * (1 - step / self.steps) ** 2)
        self.current = self.project(
            images + size * self.task.threat.steepest(self.velocity, images)
        )
        return images, _score(lead, -hidden)

    def _losses(self, prediction: Prediction, labels: Tensor, targets: Tensor) -> list[Tensor]:
        logits = prediction.logits
        aimed = of_class(logits, targets) - rivals(logits, targets).logsumexp(1)
        fool = torch.where(targets == labels, log_odds(logits, labels), aimed)
        return [fool, -_excess(prediction.signals, self.task.limits)]


class Adaptive(Attack):
    """A selective run, an orthogonal one, then orthogonal runs at the likeliest `targets`."""

    traits = Traits({"gradients", "signals"}, (Ball,), iterative=True)
    passes = 600

    def __init__(self, steps: int = 60, targets: int = 2, signal: str | None = None) -> None:
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets = steps, targets
        self.signal = signal
        """The one signal to evade; all at once by default. The plan sets the limits from it."""

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        clean = task.model.predict(task.images)
        clean_score = _score(task.goal.margin(clean.logits), _excess(clean.signals, task.limits))
        ranked = likeliest_rivals(clean.logits, task.labels, self.targets)
        runs = [(task.labels, False), (task.labels, True), *((aim, True) for aim in ranked)]
        for eps in budgets:
            best = Best(task, clean_score)
            for targets, orthogonal in runs:
                rows = best.standing()
                images, goal = task.images[rows], task.goal[rows]
                walk = _Evasion(
                    task, eps, self.steps, images, goal, images, targets[rows], orthogonal
                )
                best.pursue(walk, rows, stop_early=True)
            yield Proposal(best.images, best.late)
