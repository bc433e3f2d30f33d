"""Losses for attacks that give each image a target class.

The argument `aims` holds the targets. An image whose target is its own label is attacked without a
target, so that targeted and untargeted runs can share a batch.
"""

from functools import partial

import torch
from torch import Tensor

from harness.core.attack import AttackTask
from harness.core.goal import Goal
from harness.core.losses import log_odds, of_class, rivals
from harness.core.threat import Threat


def aimed_odds(logits: Tensor, labels: Tensor, aims: Tensor) -> Tensor:
    """Return the log-odds of each target, or for an untargeted image those against its label.

    The gradient has the direction of cross-entropy's, but does not vanish on a confident image.
    """
    return torch.where(aims == labels, 1, -1) * log_odds(logits, aims)


def aimed_lead(logits: Tensor, labels: Tensor, aims: Tensor, must_win: bool = False) -> Tensor:
    """Return the margin z_t − z_y of each target t over the label y.

    An untargeted image gets max_{i≠y} z_i − z_y. With `must_win`, every image gets the margin of
    its target over all other classes, z_t − max_{i≠t} z_i.
    """
    over_all_others = of_class(logits, aims) - rivals(logits, aims).amax(1)
    if must_win:
        return over_all_others
    over_label = of_class(logits, aims) - of_class(logits, labels)
    return torch.where(aims == labels, -over_all_others, over_label)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted DLR loss, from section 4 of Croce and Hein (2020).

    The loss is −(z_y − z_t) / (z_π1 − (z_π3 + z_π4) / 2), where π sorts the logits z downwards.
    The authors' code adds the same 1e-12. Fewer than four classes leave only the numerator.
    """
    numerator = aimed_lead(logits, labels, targets)  # This is z_t − z_y.
    if logits.shape[1] < 4:
        return numerator
    top = logits.topk(4).values
    return numerator / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def lead_gradient(
    task: AttackTask[Threat], images: Tensor, goal: Goal, aims: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, `aimed_lead` and its gradient. A targeted goal sets `must_win`."""
    margin = partial(aimed_lead, must_win=goal.targets is not None)
    return task.model.differentiate(images, margin, goal.labels, aims)
