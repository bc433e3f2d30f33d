"""The figures of an object detector. Average precision comes from faster-coco-eval."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from harness.core.extras import import_extra
from harness.core.scoring import CORRECT, UNITS, Scoring, Verdicts
from harness.tasks.detection.matching import CLASS, CROWD, Array, Fate

_LOWEST_RECALL = 0.05
"""A detector that finds less than this share of the clean objects counts as not working."""
_FEWEST_OBJECTS = 10
"""With fewer objects, a working detector could miss all by chance. Both limits are our choice."""
_ANY_SIZE = {"any": [0, 1e10]}
"""This range of areas replaces COCO's small, medium and large, which would only cost time."""
_LIBRARY = ("faster_coco_eval", "detection")


class DetectionScoring(Scoring):
    ranks_scores = True
    extra = _LIBRARY
    columns = ("detections", "objects", "fates", "spurious")

    unit = "object"
    measure = "recall"
    goal = "miss objects or give them another class"
    rule = (
        "Recall is the share of the objects that are found, with the right class, an IoU of 0.5 "
        "and a score that the model reports. Each image is scored on the one perturbation that "
        "leaves the fewest objects found."
    )
    method = (
        "mAP (over IoUs from 0.5 to 0.95) and AP50 follow COCO's evaluation, as faster-coco-eval "
        "computes it, on all boxes that the model's own suppression keeps, whatever their score."
    )
    metric_names: ClassVar = {"map": "mAP", "ap50": "AP50"}
    change_names: ClassVar = {
        "vanished": "Vanished",
        "changed_class": "Changed class",
        "appeared": "Appeared",
    }
    change_note = (
        "An object that was found when clean has vanished if no reported box is on it, and has "
        "changed class if only a box of another class is. Boxes on no object have appeared, as far "
        "as an image has more of them than when clean. They are a side effect of hiding objects."
    )
    change_sentence = (
        "Of the objects that it found, it now misses {vanished:,.0f} and gives another class to "
        "{changed_class:,.0f}. The number of false boxes rises by {appeared:,.0f} as a side "
        "effect, and an attack that aimed at those could add more."
    )
    drawing_key = "Green boxes are right, and red ones are wrong."
    class_metric_names: ClassVar = {"ap50": "AP50"}

    def errors(self, verdicts: Verdicts) -> Array:
        """Count false boxes too, or a detector that reports everything would seem the best."""
        return np.asarray(super().errors(verdicts) + verdicts["spurious"])

    def metrics(self, verdicts: Verdicts, classes: Sequence[int]) -> dict[str, float]:
        by_class = [*_average_precisions(verdicts).values()]
        by_iou = np.mean(by_class, 0) if by_class else np.full(1, np.nan)
        return {"map": float(by_iou.mean()), "ap50": float(by_iou[0])}

    def changes(self, clean: Verdicts, verdicts: Verdicts) -> dict[str, int]:
        after = _fates(verdicts)[_fates(clean) == Fate.FOUND]
        return {
            "vanished": int((after == Fate.MISSED).sum()),
            "changed_class": int((after == Fate.OTHER_CLASS).sum()),
            "appeared": int((verdicts["spurious"] - clean["spurious"]).clip(0).sum()),
        }

    def by_class(self, verdicts: Verdicts) -> Iterator[dict[str, Any]]:
        truth = np.concatenate([*verdicts["objects"]]).reshape(-1, 6)
        labels, is_found = truth[truth[:, CROWD] == 0, CLASS], _fates(verdicts) == Fate.FOUND
        for label, by_iou in _average_precisions(verdicts).items():
            found = is_found[labels == label]
            yield {"label": label, "n": len(found), "accuracy": found.mean(), "ap50": by_iou[0]}

    def why_degenerate(self, clean: Verdicts) -> str:
        found, objects = clean[CORRECT].sum(), clean[UNITS].sum()
        misnamed = (_fates(clean) == Fate.OTHER_CLASS).sum()
        if objects >= _FEWEST_OBJECTS and misnamed > 2 * found:
            return (
                f"it gives {misnamed:,} of {objects:,} clean objects another class and "
                f"{found:,} the right one, as if it numbered its classes otherwise than the data "
                "(--classes states its order)"
            )
        if objects >= _FEWEST_OBJECTS and found < _LOWEST_RECALL * objects:
            return f"it finds only {found:,} of {objects:,} clean objects"
        return ""


def _fates(verdicts: Verdicts) -> Array:
    return np.concatenate([*verdicts["fates"]])


def _average_precisions(verdicts: Verdicts) -> dict[int, Array]:
    """Return the AP of each class that has objects, at the ten IoUs from 0.5 to 0.95."""
    library = import_extra(*_LIBRARY)
    objects = [*_annotations(verdicts["objects"], "iscrowd")]
    classes = sorted({entry["category_id"] for entry in objects if not entry["iscrowd"]})
    if not classes:
        return {}

    def as_coco(annotations: list[dict[str, Any]]) -> Any:
        return library.COCO(
            {
                "images": [{"id": image} for image in range(len(verdicts["objects"]))],
                "categories": [{"id": label} for label in classes],
                "annotations": [{**entry, "id": i + 1} for i, entry in enumerate(annotations)],
            }
        )

    detections = as_coco([*_annotations(verdicts["detections"], "score", set(classes))])
    evaluation = library.COCOeval_faster(as_coco(objects), detections, "bbox", ranges=_ANY_SIZE)
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    # The axes are the IoU, the recall, the class, the object's size and the most detections.
    precision = evaluation.eval["precision"][:, :, :, 0, -1].mean(1)
    return dict(zip(classes, precision.T, strict=True))


def _annotations(
    images: Array, last_column: str, classes: set[int] | None = None
) -> Iterator[dict[str, Any]]:
    for image, flat in enumerate(images):
        for x1, y1, x2, y2, label, last in flat.reshape(-1, 6).tolist():
            if classes is None or label in classes:
                yield {
                    "image_id": image,
                    "category_id": int(label),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": max((x2 - x1) * (y2 - y1), 0),
                    last_column: last if last_column == "score" else int(last),
                }


SCORING = DetectionScoring()
