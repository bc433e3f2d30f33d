"""The columns of a record, and the names that have a fixed meaning in them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.scoring import CORRECT
from harness.core.scoring import MARGIN as MARGIN

Array = NDArray[Any]

CLEAN = "clean"
CALIBRATION = "calibration"
OOD = "ood"
WORST_CASE = "worst-case"
RESERVED_ATTACKS = (CLEAN, CALIBRATION, OOD, WORST_CASE)

NO_THREAT = ""
"""The value in the `threat` column for images that are not attacked."""
UNION = "union"
"""The name for the worst case over all adversarial threat models."""

MAX_SOFTMAX = "max-softmax"
INPUT_ENERGY = "input-energy"
COMBINED = "combined"
BASELINES = (MAX_SOFTMAX, INPUT_ENERGY)
RESERVED_SIGNALS = (*BASELINES, COMBINED)

CARRIED = "carried"
"""This column is true where a cumulative attack skipped the image, and the row is a copy."""

CERTIFY = "certify:"
"""This prefix and a method's name form the `attack` of a certifier's records and failures."""
COUNTEREXAMPLE = "counterexample"
"""This column of a certifier's records holds an adversarial image, as float32 bytes."""

FIRST_BROKEN_PREFIX = "fallen_"
"""In an examples file, the arrays about the first broken images have this prefix."""

TARGET = "target"
"""Under `--target`, this column holds the index of the target among the model's outputs."""
OBSERVED = b"observed"
"""A record file's metadata holds the work item's `Observed` under this key."""


def is_broken(records: Any) -> Array:
    """Return whether each row's prediction is its target or, with no target, nothing is right."""
    if CORRECT in records:
        return np.asarray(records[CORRECT] == 0)
    if TARGET in records:
        return np.asarray(records["prediction"] == records[TARGET])
    return np.asarray(records["prediction"] != records["label"])


def signal_column(signal: str) -> str:
    return f"signal_{signal}"
