"""A bound on how far float32 arithmetic can take a result from its exact value.

A sum of n products, added in any order, is off by at most γ·Σ|products|, where γ = n·u / (1 − n·u)
and u is the unit roundoff (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).
That assumes plain sums, and not the Winograd or FFT convolutions that a GPU may choose.
"""

import torch
from torch import Tensor

from harness.core.outputs import MAX_LOGIT

_UNIT_ROUNDOFF = 2.0**-24
"""The unit roundoff of IEEE 754 single precision."""
_EXTRA_ROUNDINGS = 16
"""Our allowance for an operator's own constants, such as the square root in a batch norm."""
_UNDERFLOW = torch.finfo(torch.float32).tiny
"""The most that one operation loses if the hardware flushes its result to zero."""


def rounding_error(magnitude: Tensor, terms: Tensor | int) -> Tensor:
    """Bound the error in a sum of `terms` products whose absolute values add up to `magnitude`.

    The bound is infinite above `MAX_LOGIT`, because two larger logits are clamped to a tie.
    """
    n = terms + _EXTRA_ROUNDINGS
    n_times_u = n * _UNIT_ROUNDOFF
    gamma = n_times_u / (magnitude.new_ones(()) - n_times_u).clamp(min=0)
    return (gamma * magnitude + n * _UNDERFLOW).masked_fill(magnitude > MAX_LOGIT, torch.inf)
