"""The columns of a record, and the names that have a fixed meaning in them."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

CLEAN = "clean"
CALIBRATION = "calibration"
OOD = "ood"
WORST_CASE = "worst-case"
RESERVED_ATTACKS = (CLEAN, CALIBRATION, OOD, WORST_CASE)

MAX_SOFTMAX = "max-softmax"
INPUT_ENERGY = "input-energy"
COMBINED = "combined"
BASELINES = (MAX_SOFTMAX, INPUT_ENERGY)
RESERVED_SIGNALS = (*BASELINES, COMBINED)

CARRIED = "carried"
"""A cumulative attack's column. Where it holds, the image had fallen and the row is a copy."""

OBSERVED = b"observed"
"""The key, in a record file's metadata, of what the model did during that work item."""


def signal_column(signal: str) -> str:
    return f"signal_{signal}"
