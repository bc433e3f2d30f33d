"""The losses of attacks on an object detector, which need only its boxes and their scores.

A training loss would differ for each architecture, and grows most on objects that are lost already.
These losses push down every candidate that could find an object, as in Xie et al. (2017),
"Adversarial examples for semantic segmentation and object detection":
https://arxiv.org/abs/1703.08603. They also move those boxes off the object.
"""

import math

from torch import Tensor, nn

from harness.core.task import UNSCORED
from harness.tasks.detection.matching import BOX, CLASS, CROWD, LEAST_IOU, SCORE
from harness.tasks.probabilities import HIGHEST_PROBABILITY

# These values are our choices, made on images that no published figure uses.
_IOU_WIDTH = 0.1
"""A box counts fully once its IoU is about this far above the least that finds an object."""
_NEARBY_IOU = 0.1
"""A box with less overlap than this has nothing to do with an object."""
_DEPTH = 6
"""Average precision still counts a box with a low score, so `hide` pushes an object's boxes this
many logits below the threshold."""
_INVENTED_BOXES = 20
_ABSENT = -1e4
"""This logit stands for a box that does not count. An infinite one would make gradients NaN."""


def hide(outputs: Tensor, truth: Tensor, _: Tensor, __: float, threshold: float) -> Tensor:
    """Push every object far below the threshold. An image with no objects gets false boxes."""
    is_empty = ~_is_object(truth).any(1)
    return _hiding(outputs, truth, threshold, _DEPTH) + is_empty * _inventing(outputs, truth)


def just_hide(outputs: Tensor, truth: Tensor, _: Tensor, __: float, threshold: float) -> Tensor:
    """Spend nothing on objects that are below the threshold, which leaves more for the others."""
    return _hiding(outputs, truth, threshold, 0)


def invent(outputs: Tensor, truth: Tensor, _: Tensor, __: float, threshold: float) -> Tensor:
    """Raise the scores of false boxes, while the objects stay hidden."""
    return _hiding(outputs, truth, threshold, _DEPTH) + _inventing(outputs, truth)


def _hiding(outputs: Tensor, truth: Tensor, threshold: float, depth: float) -> Tensor:
    """Return minus the summed excess of each object's evidence over a level, in logits."""
    ious, is_nearby = _overlaps(outputs, truth)
    fits = nn.functional.logsigmoid((ious - LEAST_IOU) / _IOU_WIDTH)
    by_box = (_logits(outputs)[..., None] + fits).where(is_nearby, _ABSENT)
    threshold = max(threshold, 1e-3)
    excess = by_box.logsumexp(1) - math.log(threshold / (1 - threshold)) + depth
    return -nn.functional.softplus(excess).where(_is_object(truth), 0).sum(1)


def _inventing(outputs: Tensor, truth: Tensor) -> Tensor:
    """Return the mean log-score of the best boxes that are near no object of their class."""
    is_false = (outputs[..., CLASS] != UNSCORED) & ~_overlaps(outputs, truth)[1].any(2)
    best = _logits(outputs).where(is_false, _ABSENT).topk(_INVENTED_BOXES).values
    return nn.functional.logsigmoid(best).where(best > _ABSENT, 0).mean(1)


def _is_object(truth: Tensor) -> Tensor:
    return (truth[..., CLASS] != UNSCORED) & (truth[..., CROWD] == 0)


def _logits(outputs: Tensor) -> Tensor:
    """A softmax that rounds to 1 still has a gradient, which a plain `clamp` would drop."""
    scores = outputs[..., SCORE]
    return (scores.detach().clamp(1e-30, HIGHEST_PROBABILITY) + (scores - scores.detach())).logit()


def _overlaps(outputs: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the N × candidates × objects IoUs, and which pairs are near and of one class.

    torchvision's `box_iou` is NaN for two empty boxes, such as those that fill these tensors.
    """
    one, other = outputs[:, :, None, BOX], truth[:, None, :, BOX]
    shared = _area(one[..., 2:].minimum(other[..., 2:]) - one[..., :2].maximum(other[..., :2]))
    areas = _area(one[..., 2:] - one[..., :2]) + _area(other[..., 2:] - other[..., :2])
    ious = shared / (areas - shared).clamp_min(1e-6)
    return ious, (ious > _NEARBY_IOU) & (outputs[:, :, None, CLASS] == truth[:, None, :, CLASS])


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0].clamp_min(0) * sides[..., 1].clamp_min(0)
