"""A model's detectors, each with one threshold that is set on clean calibration images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from harness.analysis.statistics import Array
from harness.records.schema import BASELINES, COMBINED, signal_column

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

    def scores(self, records: pd.DataFrame, name: str) -> Array:
        """A NaN signal counts as the most suspicious value.

        `combined` is the largest own signal, each scaled so that its clean median is 0 and its
        threshold 1.
        """
        if name != COMBINED:
            values = records[signal_column(name)].to_numpy(np.float64)
            return np.where(np.isnan(values), np.inf, values)
        with np.errstate(invalid="ignore"):
            scaled = [
                (self.scores(records, own) - self.medians[own])
                / max(self.thresholds[own] - self.medians[own], 1e-12)
                for own in self.own
            ]
        return np.asarray(np.nan_to_num(scaled, nan=np.inf, posinf=np.inf).max(0))

    def flags(self, records: pd.DataFrame, name: str) -> Array:
        scores = self.scores(records, name)
        return np.asarray((scores > self.thresholds[name]) | (scores == np.inf))


def calibrate(records: pd.DataFrame, own: Sequence[str]) -> Detectors:
    """Each threshold is the ⌈0.95 (n + 1)⌉-th smallest of n clean scores, or else the largest."""
    detectors = Detectors(own)
    detectors.medians = {name: float(np.median(detectors.scores(records, name))) for name in own}
    rank = min(math.ceil(round((1 - FALSE_ALARM_RATE) * (len(records) + 1), 9)), len(records))
    for name in detectors.names:
        detectors.thresholds[name] = float(np.sort(detectors.scores(records, name))[rank - 1])
    return detectors
