"""Whether two rehearsals differ by more than rounding, or than the model's own randomness."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.training.stored import Readings


class _Tolerance(NamedTuple):
    typical: float
    worst: float
    """Wider, because rounding now and then flips a ReLU, a maximum or a sign in one pass."""


_ROUNDING = {
    "loss": _Tolerance(3e-6, 2e-4),
    "gradient norm": _Tolerance(3e-5, 2e-2),
    "gradient direction": _Tolerance(1e-4, 5e-2),
    "update of a buffer": _Tolerance(2e-4, 2e-4),
    "number of trained tensors": _Tolerance(0, 0),
    "initial state": _Tolerance(1e-5, 1e-5),
}
_NOISE_MARGIN = 4


def first_difference(then: Readings, now: Readings, again: Sequence[Readings] = ()) -> str | None:
    """The name of a series that differs. What `again` differs from `now` by counts as noise."""
    for name, series in now.items():
        gaps = _gaps(then.get(name, []), series)
        noise = np.concatenate([_gaps(rerun[name], series) for rerun in again] or [np.zeros(1)])
        typical = _ROUNDING[name].typical + _NOISE_MARGIN * np.quantile(noise, 0.75)
        worst = _ROUNDING[name].worst + _NOISE_MARGIN * noise.max()
        if np.mean(gaps > typical) > 0.5 or gaps.max() > worst:
            return name
    return None


def _gaps(one: Sequence[float], other: Sequence[float]) -> NDArray[np.float64]:
    """Absolute between small numbers, and relative between large ones."""
    if len(one) != len(other):
        return np.ones(1)
    a, b = np.nan_to_num([one, other], nan=1e300, posinf=1e300, neginf=-1e300)
    gaps: NDArray[np.float64] = abs(a - b) / (1 + np.maximum(abs(a), abs(b)))
    return gaps
