"""Per-image measures of how wrong a prediction is."""

import torch
from torch import Tensor


def of_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes.unsqueeze(1)).squeeze(1)


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with the true class's removed."""
    return logits.scatter(1, labels.unsqueeze(1), -torch.inf)


def likeliest_rivals(logits: Tensor, labels: Tensor, most: int) -> Tensor:
    """The wrong classes with the highest logits, best first: classes × images."""
    return rivals(logits, labels).topk(min(most, logits.shape[1] - 1)).indices.T


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 − p) / p) for the true class's probability p.

    Cross-entropy's gradient is this one's times (1 − p). The direction is the same, but that
    factor rounds to zero on a confident image, and an attack then leaves the image alone.
    """
    return rivals(logits, labels).logsumexp(1) - of_class(logits, labels)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best rival's lead over the true class: positive when the prediction is safely wrong.

    A sliver is held back, so that a hit survives the rounding of another batch size.
    A NaN output is never correct, so it counts as the largest lead.
    """
    rival, true = rivals(logits, labels).amax(1), of_class(logits, labels)
    lead = rival - true - 1e-5 * (rival.abs() + true.abs())
    return lead.nan_to_num(nan=torch.finfo(torch.float32).max).float()


def target_margin(logits: Tensor, targets: Tensor) -> Tensor:
    """The target's lead over every other class, less the same sliver. NaN reaches no target."""
    other, target = rivals(logits, targets).amax(1), of_class(logits, targets)
    lead = target - other - 1e-5 * (other.abs() + target.abs())
    return lead.nan_to_num(nan=torch.finfo(torch.float32).min).float()


def predicted(logits: Tensor) -> Tensor:
    """The class of each image, or −1 where the output is NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)
