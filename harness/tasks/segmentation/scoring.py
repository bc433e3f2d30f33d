"""The figures of a segmenter, from each image's counts of pixels by class."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from harness.core.scoring import Scoring, Verdicts

_NEAR_CHANCE = 0.1
"""A mean recall counts as guessing if it covers less than this share of the way from chance to 1.
It is our choice."""


class SegmentationScoring(Scoring):
    columns = ("true_pixels", "predicted_pixels", "right_pixels")

    unit = "pixel"
    measure = "pixel accuracy"
    goal = "give as many pixels as possible a wrong class"
    drawing_key = "Each class has a colour. Classes are named by area, from the largest."
    rule = "Each image is scored on the one perturbation that leaves the fewest pixels right."
    method = (
        "A class's IoU is pooled over the images, without the ignored pixels. mIoU is the mean "
        "over the data's classes that occur in the truth or in the predictions."
    )
    metric_names: ClassVar = {"miou": "mIoU"}
    class_metric_names: ClassVar = {"iou": "IoU"}

    def metrics(self, verdicts: Verdicts, classes: Sequence[int]) -> dict[str, float]:
        true, predicted, right = (totals[list(classes)] for totals in self._totals(verdicts))
        union = true + predicted - right
        return {
            "miou": float((right[union > 0] / union[union > 0]).mean()) if union.any() else np.nan
        }

    def by_class(self, verdicts: Verdicts) -> Iterator[dict[str, Any]]:
        for label, (true, predicted, right) in enumerate(zip(*self._totals(verdicts), strict=True)):
            if true:
                iou = right / (true + predicted - right)
                yield {"label": label, "n": int(true), "accuracy": right / true, "iou": iou}

    def why_degenerate(self, clean: Verdicts) -> str:
        recalls = [row["accuracy"] for row in self.by_class(clean)]
        chance = 1 / len(clean["true_pixels"][0])
        is_constant = np.count_nonzero(self._totals(clean)[1]) == 1
        if len(recalls) > 1 and is_constant:
            return "it gives every pixel the same class"
        if not recalls or np.mean(recalls) >= chance + _NEAR_CHANCE * (1 - chance):
            return ""
        return (
            f"its clean accuracy of {np.mean(recalls):.1%}, as a mean over the classes, is near "
            f"the {chance:.1%} of guessing"
        )

    def _totals(self, verdicts: Verdicts) -> list[NDArray[Any]]:
        return [np.stack([*verdicts[name]]).sum(0, np.int64) for name in self.columns]


SCORING = SegmentationScoring()
