"""The figures of a multi-label model. Each label has its own worst perturbation."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

from harness.core.scoring import CORRECT, MARGIN, UNITS, Scoring, Verdicts, rows_of_arrays

_NEAR_CHANCE = 0.55
"""A mean balanced accuracy below this counts as guessing, which gives 0.5. It is our choice."""
_FEWEST_IMAGES = 10
"""With fewer images, a working model could look like guessing by chance."""


def verdicts_of(margins: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Return the columns that follow from N × labels margins."""
    correct = (margins <= 0).sum(1)
    return {
        UNITS: np.isfinite(margins).sum(1),
        CORRECT: correct,
        MARGIN: (0.5 - correct).astype(np.float32),
        "margins": rows_of_arrays(margins),
    }


class MultiLabelScoring(Scoring):
    ranks_scores = True
    columns = ("margins", "truth")

    unit = "label"
    measure = "label accuracy"
    goal = "miss a label that is present, or add one that is absent"
    rule = (
        "Each label of an image is attacked alone, and is robust if it is right when clean and "
        "under every attack."
    )
    method = (
        "A label is predicted where its probability is above the score threshold, which is 0.5 "
        "by default. mAP is the mean over the labels "
        "of scikit-learn's average precision, from the most harmful score found for each label."
    )
    metric_names: ClassVar = {"map": "mAP", "all_correct": "All labels right"}
    change_names: ClassVar = {"removed": "Labels removed", "added": "Labels added"}
    change_note = "A label that was right when clean is removed if present, and added if absent."
    change_sentence = "They remove {removed:,.0f} true labels, and add {added:,.0f} false ones."
    class_metric_names: ClassVar = {
        "recall": "Right where present",
        "specificity": "Right where absent",
        "ap": "AP",
    }

    def worst(self, one: Verdicts, other: Verdicts) -> Verdicts:
        margins = np.maximum(_matrix(one, "margins"), _matrix(other, "margins"))
        return {**super().worst(one, other), **verdicts_of(margins)}

    def metrics(self, verdicts: Verdicts, classes: Sequence[int]) -> dict[str, float]:
        precisions = [row["ap"] for row in self.by_class(verdicts) if not np.isnan(row["ap"])]
        return {
            "map": float(np.mean(precisions)) if precisions else np.nan,
            "all_correct": float((verdicts[CORRECT] == verdicts[UNITS]).mean()),
        }

    def changes(self, clean: Verdicts, verdicts: Verdicts) -> dict[str, int]:
        flipped = (_matrix(clean, "margins") <= 0) & (_matrix(verdicts, "margins") > 0)
        is_present = _matrix(clean, "truth") == 1
        return {
            "removed": int((flipped & is_present).sum()),
            "added": int((flipped & ~is_present).sum()),
        }

    def by_class(self, verdicts: Verdicts) -> Iterator[dict[str, Any]]:
        columns = zip(_matrix(verdicts, "margins").T, _matrix(verdicts, "truth").T, strict=True)
        for label, (all_margins, truth) in enumerate(columns):
            margins, is_present = all_margins[truth >= 0].astype(float), truth[truth >= 0] == 1
            if not len(margins):
                continue
            logits, is_right = np.where(is_present, -margins, margins), margins <= 0
            yield {
                "label": label,
                "n": len(margins),
                "accuracy": _share(is_right),
                "recall": _share(is_right[is_present]),
                "specificity": _share(is_right[~is_present]),
                "ap": average_precision_score(is_present, logits) if is_present.any() else np.nan,
            }

    def why_degenerate(self, clean: Verdicts) -> str:
        means = ((row["recall"] + row["specificity"]) / 2 for row in self.by_class(clean))
        balanced = [mean for mean in means if not np.isnan(mean)]
        if len(clean[UNITS]) < _FEWEST_IMAGES or not balanced or np.mean(balanced) >= _NEAR_CHANCE:
            return ""
        return f"its clean balanced accuracy of {np.mean(balanced):.1%} is near the 50% of guessing"


def _matrix(verdicts: Verdicts, column: str) -> NDArray[Any]:
    return np.stack([*verdicts[column]])


def _share(flags: NDArray[Any]) -> float:
    return float(flags.mean()) if len(flags) else np.nan


SCORING = MultiLabelScoring()
