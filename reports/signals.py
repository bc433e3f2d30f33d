"""Says what each detection signal measures."""

from collections.abc import Iterable

from harness.core.code_hash import BUILT_IN
from harness.records.model_records import ModelRecords
from harness.records.schema import COMBINED, INPUT_ENERGY, MAX_SOFTMAX, RESERVED_SIGNALS
from harness.reports.view import View

_MEANINGS = {
    "l2": ("reconstruction error", "the mean squared error of the image's reconstruction"),
    "entropy": ("entropy, in nats", "the entropy of the predicted class probabilities"),
    "squeezing": (
        "change in the probabilities",
        "how much the class probabilities change when the image is smoothed or quantised",
    ),
    "mahalanobis": (
        "distance to the nearest class",
        "the distance from the image's features to the nearest class mean",
    ),
    COMBINED: (
        "largest scaled signal",
        "the largest of the model's own signals, each scaled to a clean median of 0 and a "
        "threshold of 1",
    ),
    MAX_SOFTMAX: ("1 − top probability", "1 minus the probability of the predicted class"),
    INPUT_ENERGY: ("mean square of the image", "the mean square of the normalised image"),
}
"""For each signal, a title for its axis, and the words that complete "The signal is …"."""


def axis_title(view: View, model: ModelRecords, signal: str) -> str:
    return _MEANINGS[signal][0] if _is_ours(view, model, signal) else signal


def explain(view: View, signals: Iterable[tuple[ModelRecords, str]]) -> str:
    """Return a sentence on each distinct signal, given pairs of a model and a signal."""
    sentences = (
        f"“{signal}” is {_MEANINGS[signal][1]}."
        if _is_ours(view, model, signal)
        else f"“{signal}” is defined by the model's own code."
        for model, signal in signals
    )
    return " ".join(dict.fromkeys(sentences))


def _is_ours(view: View, model: ModelRecords, signal: str) -> bool:
    """A user's model may give one of our names, such as l2, to something else."""
    added = view.results.manifest.settings.get("detectors", ())
    is_built_in = model.entry.code_hash == BUILT_IN or signal in (*RESERVED_SIGNALS, *added)
    return is_built_in and signal in _MEANINGS
