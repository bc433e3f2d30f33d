"""A model's detectors, each with one threshold that is set on clean calibration images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pandas as pd

from harness.records.columns import Columns, Records
from harness.records.schema import BASELINES, COMBINED, Array, signal_column

FALSE_ALARM_RATE = 0.05


@dataclass
class Detectors:
    own: Sequence[str]
    thresholds: dict[str, float] = field(default_factory=dict)
    medians: dict[str, float] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        combined = [COMBINED] if len(self.own) > 1 and self.medians else []
        return [*self.own, *combined, *BASELINES]

    def scores(self, records: Records, name: str) -> Array:
        """A NaN signal counts as the most suspicious value.

        `combined` is the largest own signal, each scaled so that its clean median is 0 and its
        threshold 1.
        """
        if name != COMBINED:
            values = np.array(records[signal_column(name)], np.float64)
            return np.nan_to_num(values, copy=False, nan=np.inf, posinf=np.inf, neginf=-np.inf)
        return reduce(np.maximum, (self._scaled(records, own) for own in self.own))

    def scores_by_budget(self, records: Columns, name: str) -> Iterator[Array]:
        """The rows of `scores`, without ever holding all of them in double precision."""
        columns = [*map(signal_column, self.own if name == COMBINED else [name])]
        for rows in zip(*(records[column] for column in columns), strict=True):
            yield self.scores(dict(zip(columns, rows, strict=True)), name)

    def flags(self, records: Records, name: str) -> Array:
        return self.flags_of(self.scores(records, name), name)

    def flags_of(self, scores: Array, name: str) -> Array:
        return np.asarray((scores > self.thresholds[name]) | (scores == np.inf))

    def _scaled(self, records: Records, own: str) -> Array:
        scores = self.scores(records, own)
        with np.errstate(invalid="ignore"):
            scores -= self.medians[own]
            scores /= max(self.thresholds[own] - self.medians[own], 1e-12)
        return np.nan_to_num(scores, copy=False, nan=np.inf, posinf=np.inf)


def calibrate(records: pd.DataFrame, own: Sequence[str]) -> Detectors:
    """Each threshold is the ⌈0.95 (n + 1)⌉-th smallest of n clean scores, or else the largest."""
    detectors = Detectors(own)
    detectors.medians = {name: float(np.median(detectors.scores(records, name))) for name in own}
    rank = min(math.ceil(round((1 - FALSE_ALARM_RATE) * (len(records) + 1), 9)), len(records))
    for name in detectors.names:
        detectors.thresholds[name] = float(np.sort(detectors.scores(records, name))[rank - 1])
    return detectors
