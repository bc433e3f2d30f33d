"""The outputs are N × 1,000 × 7 candidates, and the truth is N × objects × 6.

The first six columns are those of `matching.py`, and rows of the class −1 only fill the tensor. A
candidate's last column is 1 if the model's suppression keeps it, whatever its score. A suppressed
candidate is not scored, but an attack must push it down too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import ModelError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.scoring import CORRECT, MARGIN, UNITS, rows_of_arrays
from harness.core.task import UNSCORED, Drawing, Task, TaskLoss
from harness.tasks.detection.drawing import draw_boxes
from harness.tasks.detection.losses import hide, invent, just_hide
from harness.tasks.detection.matching import (
    CLASS,
    CROWD,
    SCORE,
    Array,
    Fate,
    Matching,
    fates,
    is_found,
    match,
)

_MOST_CANDIDATES = 1000
_KEPT = 6
_SUMMARY_SCORES = 10


@dataclass(frozen=True)
class Detection(Task):
    score_threshold: float = 0.5

    def read(self, output: Any, images: Tensor, model: FrozenModel) -> Tensor:
        if len(output) != len(images):
            raise ModelError(
                f"it returned {len(output)} results for {len(images)} images. Return a dict of "
                "boxes, scores and labels for each image."
            )
        return torch.stack([_as_rows(result) for result in output])

    def class_count(self, outputs: Tensor) -> None:
        return None

    def saturated(self, outputs: Tensor) -> Tensor:
        return outputs[..., SCORE].where(outputs[..., SCORE] == 1, 0).sum(1)

    def relabel(self, truth: Tensor, outputs_of_classes: Tensor) -> Tensor:
        relabelled = truth.clone()
        relabelled[..., CLASS] = super().relabel(truth[..., CLASS].long(), outputs_of_classes)
        return relabelled

    def margins(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return the threshold minus the score of the box that found each object."""
        margins = np.full(truth.shape[:2], np.inf, np.float32)
        for row, (_, _, matching) in zip(margins, _matchings(outputs, truth), strict=True):
            is_right = is_found(matching.scores, self.score_threshold)
            gaps = np.abs(self.score_threshold - matching.scores)
            row[: len(gaps)] = np.where(is_right, -gaps, np.maximum(gaps, 1e-30))
        return torch.from_numpy(margins).to(outputs.device)

    def margin(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Count the objects found. Ties go to the version with the lower average precision."""
        values = [self._harm(*parts) for parts in _matchings(outputs, truth)]
        return torch.tensor(values, dtype=torch.float32, device=outputs.device)

    def _harm(self, detections: Array, _: Array, matching: Matching) -> float:
        # Average precision ranks the boxes of all images together, so one image has only a
        # stand-in for it: how high its true boxes score, against how high its false ones do. The
        # root lets a true box with a low score count, since average precision still ranks it. The
        # offsets keep the stand-in within 0 and 1, and let false boxes lower it with no true one.
        found = is_found(matching.scores, self.score_threshold).sum()
        true_weight = (matching.scores**0.25).sum()
        false_weight = detections[matching.is_false, SCORE].sum()
        precision = (true_weight + 0.01) / (true_weight + 1 + false_weight / 10)
        # As in `Task.margin`, the result is within ¼ of 0.5 − found.
        return float(0.75 - found - precision / 2)

    def losses(self) -> Sequence[TaskLoss]:
        return [
            TaskLoss(partial(loss, threshold=self.score_threshold), refines=loss is invent)
            for loss in (hide, just_hide, invent)
        ]

    def score(self, outputs: Tensor, truth: Tensor) -> dict[str, Any]:
        detections, objects, matchings = zip(*_matchings(outputs, truth), strict=True)
        pairs = zip(detections, matchings, strict=True)
        fate, spurious = zip(*(fates(*pair, self.score_threshold) for pair in pairs), strict=True)
        return {
            UNITS: np.array([len(row) for row in fate]),
            CORRECT: np.array([(row == Fate.FOUND).sum() for row in fate]),
            MARGIN: self.margin(outputs, truth),
            "detections": rows_of_arrays([row.astype(np.float32) for row in detections]),
            "objects": rows_of_arrays([row.astype(np.float32) for row in objects]),
            "fates": rows_of_arrays(fate),
            "spurious": np.array(spurious),
        }

    def summary(self, outputs: Tensor) -> Tensor:
        """Return the highest scores. Rounding may reorder the boxes, so those are left out."""
        return (outputs[..., SCORE] * outputs[..., _KEPT]).topk(_SUMMARY_SCORES).values

    def draw(self, image: Tensor, outputs: Tensor, truth: Tensor) -> Drawing:
        ((detections, _, matching),) = _matchings(outputs[None], truth[None])
        is_shown = detections[:, SCORE] >= self.score_threshold
        is_false = matching.is_false[is_shown]
        picture = draw_boxes(image, detections[is_shown], self.class_names, is_false)
        found = is_found(matching.scores, self.score_threshold)
        wrong = f"{is_false.sum()} wrong {'box' if is_false.sum() == 1 else 'boxes'}"
        return Drawing(picture, f"finds {found.sum()} of {len(found)}, with {wrong}")

    def draw_truth(self, image: Tensor, truth: Tensor) -> list[Drawing]:
        objects = truth[(truth[:, CLASS] != UNSCORED) & (truth[:, CROWD] == 0)].cpu().numpy()
        picture = draw_boxes(image, objects, self.class_names, np.zeros(len(objects), bool))
        return [Drawing(picture, "Truth")]


def _as_rows(result: Mapping[str, Tensor]) -> Tensor:
    """Return one image's candidates, with the kept ones first and then by falling score."""
    scores = result["scores"].float()
    reported = result.get("reported", torch.ones_like(scores))
    columns = [result["labels"].to(scores), scores, reported.to(scores)]
    rows = torch.cat([result["boxes"].float().reshape(-1, 4), torch.stack(columns, 1)], 1)
    rows = rows[rows.isfinite().all(1)]
    if ((rows[:, SCORE] < 0) | (rows[:, SCORE] > 1)).any():
        raise ModelError("the scores of its boxes are not within 0 to 1. Return probabilities.")
    rank = rows[:, SCORE].detach().where(rows[:, _KEPT] > 0, rows[:, SCORE].detach() - 2)
    rows = rows[rank.argsort(descending=True, stable=True)[:_MOST_CANDIDATES]]
    filler = rows.new_tensor([0, 0, 0, 0, UNSCORED, 0, 0]).expand(_MOST_CANDIDATES - len(rows), -1)
    return torch.cat([rows, filler])


def _matchings(outputs: Tensor, truth: Tensor) -> Iterator[tuple[Array, Array, Matching]]:
    """Yield each image's kept detections and its true objects, with their matching."""
    arrays = (part.detach().cpu().double().numpy() for part in (outputs, truth))
    for candidates, padded in zip(*arrays, strict=True):
        detections = candidates[candidates[:, _KEPT] > 0, :_KEPT]
        objects = padded[padded[:, CLASS] != UNSCORED]
        yield detections, objects, match(detections, objects)


TASK = Detection
