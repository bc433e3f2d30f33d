"""What the tests of the findings look at."""

from dataclasses import dataclass

import pandas as pd

from harness.analysis.statistics import paired
from harness.analysis.units import Units
from harness.records.model_records import ModelRecords
from harness.records.schema import Array

_GAP = 0.02


@dataclass(frozen=True)
class Case:
    """One model on one data set, under one threat."""

    model: ModelRecords
    units: Units
    detection: pd.DataFrame
    """Its rows of the detection table."""

    def at(self, place: int) -> str:
        """The opening of a sentence about the budget in this place."""
        return f"At ε = {self.units.short(self.model.budgets[place])},"


def clearly_above(first: Array, second: Array) -> bool:
    gap = paired(first, second)
    return gap.difference > _GAP and gap.p < 0.01
