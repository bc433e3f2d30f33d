"""The columns of a record, and the names that have a fixed meaning in them."""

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


def signal_column(signal: str) -> str:
    return f"signal_{signal}"
