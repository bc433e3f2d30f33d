"""Per-image measures of how wrong a prediction is.

The targeted losses, including DLR, are in toolkit/targeted_losses.py.
"""

import torch
from torch import Tensor

_TOLERANCE = 1e-5
"""The share of two logits' size that is taken off a margin.

We chose it so that a success survives the float32 rounding of another batch size.
"""

_SOFT_ERROR_WIDTH = 0.5
"""The width of `soft_errors`, as a share of the median margin. It is our choice."""


def of_class(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each image's logit for its entry in `classes`."""
    return logits.gather(1, classes.unsqueeze(1)).squeeze(1)


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the logits of the other classes, with −∞ in place of each image's label."""
    return logits.scatter(1, labels.unsqueeze(1), -torch.inf)


def likeliest_rivals(logits: Tensor, labels: Tensor, most: int) -> Tensor:
    """Return up to `most` other classes, with the highest logit first, as classes × images."""
    return rivals(logits, labels).topk(min(most, logits.shape[1] - 1)).indices.T


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log((1 − p) / p), where p is the probability of the true class.

    The gradient of cross-entropy is this loss's gradient times (1 − p). The direction is the same,
    but that factor rounds to zero on a confident image, and an attack then leaves the image alone.
    """
    return rivals(logits, labels).logsumexp(1) - of_class(logits, labels)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the highest other logit minus the label's, less a tolerance. Above 0 is misclassified.

    A NaN output is never correct, so it gets the largest margin.
    """
    other, true = rivals(logits, labels).amax(1), of_class(logits, labels)
    difference = other - true - _TOLERANCE * (other.abs() + true.abs())
    return difference.nan_to_num(nan=torch.finfo(torch.float32).max).float()


def target_margin(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the target's logit minus the highest other one, less a tolerance.

    A NaN output reaches no target, so it gets the lowest margin.
    """
    other, target = rivals(logits, targets).amax(1), of_class(logits, targets)
    difference = target - other - _TOLERANCE * (other.abs() + target.abs())
    return difference.nan_to_num(nan=torch.finfo(torch.float32).min).float()


def predicted(logits: Tensor) -> Tensor:
    """Return the class of each image, or −1 where the output is NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def soft_errors(margins: Tensor) -> Tensor:
    """Return a smooth step at each margin's 0, for units that share one perturbation.

    The step's width follows the margins of the batch, so scaling the logits changes nothing.
    """
    width = _SOFT_ERROR_WIDTH * margins.detach().abs().nanmedian().clamp_min(1e-12)
    steps: Tensor = torch.nn.functional.softsign(margins / width)
    return steps
