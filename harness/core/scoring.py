"""The contract by which a task's records become figures and words. It needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Verdicts = Mapping[str, NDArray[Any]]
"""The columns of the records, for one version of each image."""
UNITS = "units"
"""This column holds the number of an image's units that are scored."""
CORRECT = "correct"
"""This column holds the number of an image's units that are right."""
MARGIN = "margin"
"""This column is positive once the attacker's goal is met. For a classifier it is in logits."""


class Scoring:
    has_one_class: ClassVar[bool] = False
    """Whether an image's only unit is its class.

    Targets, detection signals, certificates, training and black boxes all rest on that.
    """
    ranks_scores: ClassVar[bool] = False
    """Whether a metric falls further after a unit is wrong, so that attacks must not stop there."""
    extra: ClassVar[tuple[str, str] | None] = None
    """The module that the metrics need, and our extra that installs it."""
    columns: ClassVar[tuple[str, ...]] = ()
    """The task's own columns of the records."""

    unit: ClassVar[str]
    measure: ClassVar[str]
    """The field's name for the share of the units that are right."""
    goal: ClassVar[str]
    """The attacker's goal, in words that follow "to make the model"."""
    rule: ClassVar[str]
    """A sentence that says what the worst case counts."""
    method: ClassVar[str] = ""
    """A sentence for the methods paragraph that defines the metrics."""
    metric_names: ClassVar[Mapping[str, str]] = {}
    """The title of each column that `metrics` returns, with the main one first."""
    change_names: ClassVar[Mapping[str, str]] = {}
    """The title of each column that `changes` returns."""
    change_note: ClassVar[str] = ""
    """A sentence that defines those columns."""
    change_sentence: ClassVar[str] = ""
    """A sentence for the verdict, in which each of those columns stands in braces."""
    drawing_key: ClassVar[str] = ""
    """A sentence that explains the colours of the task's drawings."""
    class_metric_names: ClassVar[Mapping[str, str]] = {}
    """The title of each further share that `by_class` returns."""

    def worst(self, one: Verdicts, other: Verdicts) -> Verdicts:
        """Return the more harmful of two versions of each image. A tie goes to `one`."""
        is_tie = other[CORRECT] == one[CORRECT]
        is_worse = np.where(is_tie, other[MARGIN] > one[MARGIN], other[CORRECT] < one[CORRECT])
        return {name: np.where(is_worse, other[name], values) for name, values in one.items()}

    def errors(self, verdicts: Verdicts) -> NDArray[Any]:
        """Count each image's errors, by which the input trial tells a better preprocessing."""
        return np.asarray(verdicts[UNITS] - verdicts[CORRECT])

    def metrics(self, verdicts: Verdicts, classes: Sequence[int]) -> dict[str, float]:
        """Return the task's usual metrics, as shares. `classes` are those that the data has."""
        return {}

    def changes(self, clean: Verdicts, verdicts: Verdicts) -> dict[str, int]:
        """Count the ways in which the answers differ from those on the clean images."""
        return {}

    def by_class(self, verdicts: Verdicts) -> Iterator[dict[str, Any]]:
        """Yield the `label`, `n`, `accuracy` and further metrics of each class that occurs."""
        raise NotImplementedError

    def why_degenerate(self, clean: Verdicts) -> str:
        """Return a clause that says why the clean answers are no better than a guess, or ""."""
        return ""


def rows_of_arrays(rows: Sequence[NDArray[Any]] | NDArray[Any]) -> NDArray[Any]:
    """Return a column whose cells are flat arrays, as Parquet stores a list for each row."""
    column = np.empty(len(rows), object)
    for position, row in enumerate(rows):
        column[position] = row.ravel()
    return column
