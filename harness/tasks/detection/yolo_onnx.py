"""The ONNX export of a YOLO detector, with the letterbox and the suppression of its deployment."""

import re
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.tasks.detection.candidates import MAX_ROWS, Detections, corners, wants_candidates
from harness.tasks.hub_models import wrong_task
from harness.tasks.preprocessing import Steps
from harness.tasks.resizing import Letterbox, Size
from harness.tasks.whole_images import LoadedNetwork

if TYPE_CHECKING:
    from harness.tasks.onnx_network import OnnxNetwork

# These are Ultralytics' documented defaults, and the lowest score is that of its validation.
_USUAL_SIZE = (640, 640)
_GREY = 114 / 255
_LOWEST_SCORE = 0.001
_NMS_IOU = 0.7
_MAX_DETECTIONS = 300

_SCORE_FLOOR = 0.01
"""The check of a conversion adds this to all scores, as those of noise are small enough that
ONNX Runtime's approximate sigmoid would count as a difference."""

Head = Literal["YOLOv5", "YOLOv8", "end-to-end YOLO"]
"""The outputs are N × anchors × (5 + classes), N × (4 + classes) × anchors and N × 300 × 6."""


class YoloFile(LoadedNetwork):
    """It takes letterboxed images, and returns detections in their pixels."""

    score_threshold = 0.25
    clips_boxes = True
    head: Head

    def forward(self, images: Tensor, **others: Tensor) -> Any:
        output, extra = self.network(images), wants_candidates(images)
        if self.head == "end-to-end YOLO":
            return [_above_threshold(rows, extra) for rows in output]
        boxes, scores = _boxes_and_scores(output, self.head)
        if self.head == "YOLOv5":
            scores = scores[..., :1] * scores[..., 1:]  # The first column is the objectness.
        return [_suppressed(b, s, extra) for b, s in zip(corners(boxes), scores, strict=True)]


def read(dataset: DatasetInfo, network: "OnnxNetwork") -> YoloFile:
    if "NonMaxSuppression" in network.operators:
        raise InputError(
            "it suppresses boxes inside, which hides them from attacks. Export a YOLO with "
            "nms=False, or give another detector as its torch original."
        )
    layout = network.runtime.layout
    declared = [int(side) for side in re.findall(r"\d+", network.metadata.get("imgsz", ""))]
    is_usable = len(declared) in (1, 2) and all(0 < side <= 2048 for side in declared)
    outputs = network.try_out((declared[0], declared[-1]) if is_usable else _USUAL_SIZE)
    name, output = next(iter(outputs.items()))
    head = _recognise_head(outputs, network, dataset)

    def parts(flat: Tensor) -> list[Tensor]:
        boxes, scores = _boxes_and_scores(flat.view(-1, *output.shape[1:]), head)
        # Rounding may swap two rows of a sorted list, which changes its boxes and not its scores.
        compared = [scores + _SCORE_FLOOR, *([] if head == "end-to-end YOLO" else [boxes])]
        return [part.flatten(1) for part in compared]

    network.convert(name, parts)
    steps = Steps(
        Letterbox(network.trial_size),
        antialias=False,
        channels=layout.channels or 3,
        fill=_GREY,
        is_size_fixed=any(layout.size),
    )
    adapter = YoloFile(dataset, network, steps.attributed_to("as YOLO is deployed"), None)
    adapter.head = head
    suppression = "" if head == "end-to-end YOLO" else f", with NMS at an IoU of {_NMS_IOU}"
    network.declare_to(adapter, (f"is read as an export of {head}{suppression}.",))
    return adapter


def _recognise_head(outputs: dict[str, Any], network: "OnnxNetwork", dataset: DatasetInfo) -> Head:
    """Tell the head by the first output's shape, and confirm it by the range of its values."""
    shapes = [np.shape(value) for value in outputs.values()]
    if all(len(shape) == 2 for shape in shapes):
        raise wrong_task("it", None, dataset)
    output = next(iter(outputs.values()))
    # An export for instance segmentation has its masks' prototypes in an output of four axes.
    if len(shapes[0]) == 3 and all(len(shape) != 4 for shape in shapes):
        _, rows, columns = shapes[0]
        head: Head = "YOLOv8" if rows < columns else "YOLOv5"
        classes = rows - 4 if head == "YOLOv8" else columns - 5
        names = network.declared.class_names
        if columns == 6 and "TopK" in network.operators:
            head, classes = "end-to-end YOLO", len(names or "?")
        fits_names = classes > 0 and (not names or len(names) == classes)
        if fits_names and _is_in_range(output, head, network.trial_size):
            return head
    found = ", ".join("×".join(map(str, shape)) for shape in shapes[:4])
    raise InputError(
        f"its outputs ({found}) are not a YOLO detector's boxes in pixels and class probabilities. "
        "Give another detector as its torch original, or as a harness.ModelAdapter with --plugin."
    )


def _is_in_range(output: Any, head: Head, size: Size) -> bool:
    """Return whether the scores are probabilities, and the boxes are decoded to pixels."""
    values = torch.from_numpy(np.asarray(output, np.float32))
    boxes, scores = _boxes_and_scores(values, head)
    # ONNX Runtime's sigmoid may leave [0, 1] by a rounding error.
    are_scores = bool(((scores - 0.5).abs() < 0.5001).all())
    if head == "end-to-end YOLO":
        return are_scores and bool((values[..., 5] % 1 == 0).all() and boxes.max() > 2)
    return are_scores and bool(boxes[..., 0].max() > size[1] / 2)  # Anchors cover the whole image.


def _boxes_and_scores(output: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    rows = output.transpose(1, 2) if head == "YOLOv8" else output
    return rows[..., :4], rows[..., 4:5] if head == "end-to-end YOLO" else rows[..., 4:]


def _above_threshold(rows: Tensor, with_candidates: bool) -> Detections:
    rows = rows[rows[:, 4].argsort(descending=True, stable=True)][:MAX_ROWS]
    reported = rows[:, 4] > _LOWEST_SCORE
    reported[_MAX_DETECTIONS:] = False
    if not with_candidates:
        rows, reported = rows[reported], reported[reported]
    scores, labels = rows[:, 4].clamp(0, 1), rows[:, 5].long()
    return {"boxes": rows[:, :4], "scores": scores, "labels": labels, "reported": reported}


def _suppressed(boxes: Tensor, scores: Tensor, with_candidates: bool) -> Detections:
    """Report each anchor's best class, unless a better box of that class overlaps it."""
    from torchvision.ops import batched_nms

    classes = scores.shape[1]
    best, labels = scores.detach().max(1)
    anchors = (best > _LOWEST_SCORE).nonzero()[:, 0]
    kept = batched_nms(boxes.detach()[anchors], best[anchors], labels[anchors], _NMS_IOU)
    anchors = anchors[kept[:_MAX_DETECTIONS]]
    pairs = anchors * classes + labels[anchors]
    if with_candidates:
        others = scores.detach().flatten().index_fill(0, pairs, -1)
        pairs = torch.cat([pairs, others.topk(min(MAX_ROWS, len(others)) - len(pairs)).indices])
    return {
        "boxes": boxes[pairs // classes],
        "scores": scores.flatten()[pairs].clamp(0, 1),
        "labels": pairs % classes,
        "reported": torch.arange(len(pairs), device=pairs.device) < len(anchors),
    }
