"""Further candidates from a torchvision detector, by running its own post-processing twice."""

import copy
from typing import Any

import torch
from torch import Tensor

from harness.tasks.detection.candidates import MAX_ROWS, Detections

_KEYS = ("boxes", "scores", "labels")

_LOWEST_SCORE = 0.01
"""A candidate needs this score. We chose it so that sorting them costs little beside the pass."""


class WithCandidates:
    """This replaces `postprocess_detections`, and adds what that keeps with no suppression.

    torchvision passes on only boxes, scores and labels, so a candidate's label is stored as
    −1 − label until `unpack` restores it.
    """

    def __init__(self, heads: Any) -> None:
        self.strict, self.loose = copy.copy(heads), copy.copy(heads)
        self.loose.nms_thresh, self.loose.detections_per_img = 1.0, MAX_ROWS
        self.loose.score_thresh = min(heads.score_thresh, _LOWEST_SCORE)

    def __call__(self, *arguments: Any) -> Any:
        own = self.strict.postprocess_detections(*arguments)
        if not torch.is_grad_enabled():
            return own
        more = self.loose.postprocess_detections(*arguments)
        if isinstance(own, tuple):  # R-CNNs return a list for each key, and not a dict per image.
            images = map(_joined, zip(*own, strict=True), zip(*more, strict=True))
            return tuple(map(list, zip(*images, strict=True)))
        rows = (
            ([a[k] for k in _KEYS], [b[k] for k in _KEYS]) for a, b in zip(own, more, strict=True)
        )
        return [dict(zip(_KEYS, _joined(*pair), strict=True)) for pair in rows]


def unpack(found: Detections, with_candidates: bool) -> Detections:
    labels = found["labels"]
    found = found | {"labels": labels.where(labels >= 0, -1 - labels), "reported": labels >= 0}
    return found if with_candidates else {key: part[labels >= 0] for key, part in found.items()}


def _joined(own: Any, more: Any) -> list[Tensor]:
    boxes, scores, labels = more
    is_own = (boxes[:, None] == own[0]).all(2) & (labels[:, None] == own[2])
    new = (~is_own.any(1)).nonzero()[: max(0, MAX_ROWS - len(own[0])), 0]
    candidates = boxes[new], scores[new], -1 - labels[new]
    return [torch.cat(parts) for parts in zip(own, candidates, strict=True)]
