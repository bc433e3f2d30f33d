"""The input of the checks that read a run's records."""

from dataclasses import dataclass

import pandas as pd

from harness.analysis.statistics import paired
from harness.analysis.units import Units
from harness.records.model_records import ModelRecords
from harness.records.schema import Array

# Both limits are our choice. They are strict because a run makes many such comparisons.
_SMALLEST_DIFFERENCE = 0.02
_LARGEST_P = 0.01


@dataclass(frozen=True)
class Case:
    """One model on one data set, under one threat."""

    model: ModelRecords
    units: Units
    detection: pd.DataFrame
    """The model's rows of the detection table."""

    def at_budget(self, position: int) -> str:
        """Return the opening of a sentence about one budget, such as "At ε = 0.1 pixel units,"."""
        return f"At ε = {self.units.short(self.model.budgets[position])},"


def clearly_above(first: Array, second: Array, units: Array | None = None) -> bool:
    """Return whether `first` is true clearly more often than `second`, on the same images."""
    test = paired(first, second, units)
    return test.difference > _SMALLEST_DIFFERENCE and test.p < _LARGEST_P
