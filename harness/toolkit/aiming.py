"""Losses that aim at one class for each image. An image's own label stands for any other class."""

from functools import partial

import torch
from torch import Tensor

from harness.core.attack import AttackTask
from harness.core.goal import Goal
from harness.core.losses import log_odds, of_class, rivals
from harness.core.threat import Threat


def aimed_odds(logits: Tensor, labels: Tensor, aims: Tensor) -> Tensor:
    """The log-odds for the aim: cross-entropy's direction, in a form that never goes flat."""
    return torch.where(aims == labels, 1, -1) * log_odds(logits, aims)


def aimed_lead(logits: Tensor, labels: Tensor, aims: Tensor, must_win: bool = False) -> Tensor:
    """The aim's lead over the true class, or with `must_win` over every other class."""
    ahead = of_class(logits, aims) - rivals(logits, aims).amax(1)
    if must_win:
        return ahead
    return torch.where(aims == labels, -ahead, of_class(logits, aims) - of_class(logits, labels))


def lead_gradient(
    task: AttackTask[Threat], images: Tensor, goal: Goal, aims: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, the lead that the goal needs of each aim, and its gradient."""
    lead = partial(aimed_lead, must_win=goal.targets is not None)
    return task.model.differentiate(images, lead, goal.labels, aims)
