"""The losses of attacks on a segmenter. Each returns one value for each image.

Plain cross-entropy is largest on the pixels that are wrong already, and spends the attack on them.
Croce, Singh and Hein (2024), "Towards reliable evaluation and fast training of robust semantic
segmentation models" (https://arxiv.org/abs/2306.12941), therefore take the worst case over several
losses that leave those pixels out. `masked_log_odds` is a form of their masked cross-entropy, and
the others are ours.
"""

import torch
from torch import Tensor

from harness.core.losses import log_odds, of_class, rivals
from harness.core.task import UNSCORED

_FIRST_WIDTH, _LAST_WIDTH = 0.5, 0.02
"""The width of the smooth step at the start and the end of a run, as shares of the mean clean
margin. We chose them on images that no published figure uses."""
_SHARPER_WHEN_WRONG = 6
"""The step flattens this many times sooner past the boundary, where more effort would be wasted."""


def pixel_margins(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the highest other logit minus the true class's, as N×H×W."""
    classes = truth.clamp_min(0)
    return rivals(logits, classes).amax(1) - of_class(logits, classes)


def soft_error(logits: Tensor, truth: Tensor, clean: Tensor, progress: float) -> Tensor:
    """Count the wrong pixels with a smooth step, which sharpens as the run goes on."""
    return _soft_count(pixel_margins(logits, truth), truth, clean, progress)


def masked_log_odds(logits: Tensor, truth: Tensor, clean: Tensor, progress: float) -> Tensor:
    """Return the log-odds of an error, summed over the pixels that are still right.

    The log-odds stand in for cross-entropy, whose gradient rounds to zero on a confident pixel.
    """
    is_right = logits.argmax(1) == truth
    return log_odds(logits, truth.clamp_min(0)).where(is_right, 0).sum((1, 2))


def targeted(logits: Tensor, truth: Tensor, clean: Tensor, progress: float, rank: int) -> Tensor:
    """Push each pixel that is still right towards one other class, and keep the others wrong.

    The class is the pixel's likeliest other one on the clean image for a `rank` of 0, the next for
    1, and so on. The likeliest class is not always the one that is easiest to reach.
    """
    classes = truth.clamp_min(0)
    targets = rivals(clean, classes).topk(rank + 1, 1).indices[:, rank]
    margins = pixel_margins(logits, truth)
    towards_target = of_class(logits, targets) - of_class(logits, classes)
    return _soft_count(margins.where(margins > 0, towards_target), truth, clean, progress)


def _soft_count(margins: Tensor, truth: Tensor, clean: Tensor, progress: float) -> Tensor:
    """Sum a smooth step over the margins, whose width is a share of the mean clean margin.

    Scaling the logits thus changes nothing. The step is x / (1 + |x|), whose gradient falls slowly
    enough never to vanish on a pixel that is far from the boundary.
    """
    is_scored = truth != UNSCORED
    sizes = pixel_margins(clean, truth).abs().nan_to_num(0).where(is_scored, 0)
    scale = sizes.sum((1, 2), keepdim=True) / is_scored.sum((1, 2), keepdim=True).clamp_min(1)
    width = scale * _FIRST_WIDTH * (_LAST_WIDTH / _FIRST_WIDTH) ** progress
    sharpness = torch.where(margins > 0, _SHARPER_WHEN_WRONG, 1)
    steps = torch.nn.functional.softsign(sharpness * margins / width.clamp_min(1e-12)) / sharpness
    counts: Tensor = steps.where(is_scored, 0).sum((1, 2))
    return counts
