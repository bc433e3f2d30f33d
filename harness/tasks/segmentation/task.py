"""The outputs are N × classes × H × W logits, and the truth is N × H × W class numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import ModelError, short_list
from harness.core.inference.frozen_model import FrozenModel
from harness.core.outputs import MAX_LOGIT, OutputKind, output_kind
from harness.core.scoring import CORRECT, MARGIN, UNITS, rows_of_arrays
from harness.core.task import LARGEST_MARGIN, UNSCORED, Drawing, Task, TaskLoss, as_picture
from harness.tasks.colours import class_colours
from harness.tasks.probabilities import is_at_a_limit, logits_before_sigmoid, logits_before_softmax
from harness.tasks.segmentation import losses

_MOST_TARGETS = 9
"""A pixel is pushed towards at most this many other classes, as in AutoAttack."""
_SUMMARY_SIDE = 4


class Segmentation(Task):
    def read(self, output: Any, images: Tensor, model: FrozenModel) -> Tensor:
        if output.shape[0] != len(images) or output.shape[2:] != images.shape[2:]:
            raise ModelError(
                f"it returned the shape {tuple(output.shape)} for images of the shape "
                f"{tuple(images.shape)}. Return N × classes × H × W."
            )
        scores: Tensor = output.to(torch.promote_types(output.dtype, torch.float32))
        if model.output == "probabilities":
            model.tally.note_probabilities(scores)
            if scores.shape[1] > 1:
                return logits_before_softmax(scores)
            scores = logits_before_sigmoid(scores)
        if scores.shape[1] == 1:  # A single channel stands for two classes.
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        return scores.clamp(-MAX_LOGIT, MAX_LOGIT)

    def output_kind(self, outputs: Tensor) -> OutputKind:
        is_single = outputs.shape[1] == 2 and not outputs[:, 0].any()
        by_pixel = outputs[:, int(is_single) :].movedim(1, -1).flatten(0, -2)
        return "probabilities" if output_kind(by_pixel) == "probabilities" else "logits"

    def saturated(self, outputs: Tensor) -> Tensor:
        first, second = outputs.topk(2, 1).values.unbind(1)
        is_saturated = is_at_a_limit(first) | is_at_a_limit(second)
        return (first - second).where(is_saturated, 0).sum((1, 2))

    def margins(self, outputs: Tensor, truth: Tensor) -> Tensor:
        margins = losses.pixel_margins(outputs, truth).float().nan_to_num(LARGEST_MARGIN)
        # Of two classes that tie, the model predicts the first.
        is_wrong = _predicted(outputs) != truth
        margins = margins.where(~is_wrong, margins.clamp_min(torch.finfo(torch.float32).tiny))
        return margins.where(truth != UNSCORED, torch.inf).flatten(1)

    def losses(self) -> Sequence[TaskLoss]:
        ranks = range(min(len(self.class_names) - 1, _MOST_TARGETS))
        targeted = (TaskLoss(partial(losses.targeted, rank=rank), refines=True) for rank in ranks)
        return [TaskLoss(losses.soft_error), TaskLoss(losses.masked_log_odds), *targeted]

    def score(self, outputs: Tensor, truth: Tensor) -> dict[str, Any]:
        classes, is_scored = outputs.shape[1], truth != UNSCORED
        predicted = _predicted(outputs)

        def count_by_class(masks: Tensor, counted: Tensor) -> Any:
            counts = [m[c].bincount(minlength=classes) for m, c in zip(masks, counted, strict=True)]
            return rows_of_arrays(torch.stack(counts).int().cpu().numpy())

        is_right = is_scored & (predicted == truth)
        return {
            UNITS: is_scored.sum((1, 2)),
            CORRECT: is_right.sum((1, 2)),
            MARGIN: self.margin(outputs, truth),
            "true_pixels": count_by_class(truth, is_scored),
            "predicted_pixels": count_by_class(predicted, is_scored & (predicted >= 0)),
            "right_pixels": count_by_class(truth, is_right),
        }

    def summary(self, outputs: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(outputs, _SUMMARY_SIDE).flatten(1)

    def draw(self, image: Tensor, outputs: Tensor, truth: Tensor) -> Drawing:
        mask, is_scored = _predicted(outputs[None])[0], truth != UNSCORED
        share = float((mask == truth)[is_scored].float().mean())
        right = f"{share:.0%} of the pixels are right" if is_scored.any() else "nothing is scored"
        picture, classes = self._draw_mask(image, mask)
        return Drawing(picture, f"{right}; {classes}")

    def draw_truth(self, image: Tensor, truth: Tensor) -> list[Drawing]:
        picture, classes = self._draw_mask(image, truth)
        return [Drawing(as_picture(image), "Image"), Drawing(picture, f"Truth: {classes}")]

    def _draw_mask(self, image: Tensor, mask: Tensor) -> Drawing:
        """Tint the image by class, and name the classes from the largest. Unscored is dark."""
        mask = mask.cpu()
        tints = class_colours(mask).movedim(-1, 0) * (mask != UNSCORED)
        classes, counts = mask[mask != UNSCORED].unique(return_counts=True)
        names = (self.class_names[i] for i in classes[counts.argsort(descending=True)].tolist())
        return Drawing(as_picture(0.3 * image.mean(0).cpu() + 0.7 * tints), short_list(names, 4))


def _predicted(outputs: Tensor) -> Tensor:
    """Return each pixel's class, or −1 where an output is NaN."""
    highest, classes = outputs.max(1)
    return classes.masked_fill(highest.isnan(), -1)


TASK = Segmentation
