"""The losses of attacks on an object detector, which need only its boxes and their scores."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.core.task import UNSCORED
from harness.tasks.detection.matching import BOX, CLASS, CROWD, LEAST_IOU, SCORE


@dataclass(frozen=True)
class DetectionLoss:
    threshold: float
    floor: float = -6
    false_weight: float = 0.3
    iou_width: float = 0.1
    false_count: int = 20

    @classmethod
    def variants(cls, threshold: float) -> list["DetectionLoss"]:
        return [cls(threshold), cls(threshold, floor=0, false_weight=0)]

    def __call__(self, outputs: Tensor, truth: Tensor, clean: Tensor, progress: float) -> Tensor:
        is_object = (truth[..., CLASS] != UNSCORED) & (truth[..., CROWD] == 0)
        exists = outputs[..., CLASS] != UNSCORED
        logits = outputs[..., SCORE].clamp(1e-30, 1 - 1e-7).logit()
        same_class = outputs[:, :, None, CLASS] == truth[:, None, :, CLASS]
        pairs = same_class & exists[:, :, None] & is_object[:, None]
        ious = _ious(outputs[..., BOX], truth[..., BOX])
        overlaps = nn.functional.logsigmoid((ious - LEAST_IOU) / self.iou_width)
        evidence = (
            (logits[..., None] + overlaps).masked_fill(~(pairs & (ious > 0.1)), -1e4).logsumexp(1)
        )
        level = torch.tensor(self.threshold).clamp(1e-3, 1 - 1e-3).logit().item() + self.floor
        hiding = -nn.functional.softplus(evidence - level).sum(1)
        is_false = exists & ~(pairs & (ious > 0.4)).any(2)
        top = logits.masked_fill(~is_false, -1e4).topk(self.false_count).values
        inventing = nn.functional.logsigmoid(top - 3).where(top > -1e4, 0).mean(1)
        return hiding + self.false_weight * is_object.sum(1).clamp_min(1) * inventing


def _ious(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the N × boxes × others overlaps. torchvision's is NaN for two empty boxes."""
    one, other = boxes[:, :, None], others[:, None]
    sides = one[..., 2:].minimum(other[..., 2:]) - one[..., :2].maximum(other[..., :2])
    shared = _area(sides)
    areas = _area(one[..., 2:] - one[..., :2]) + _area(other[..., 2:] - other[..., :2])
    return shared / (areas - shared).clamp_min(1e-6)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0].clamp_min(0) * sides[..., 1].clamp_min(0)
