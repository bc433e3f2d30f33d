"""A ReLU network on a box, written exactly as a mixed-integer program (Tjeng et al., 2019).

Its variables are the pixels x, and for each unit whose ReLU bends between l and u: the unit's
output y, its input z, and a binary a. All other units are folded into the coefficients.

    z = W·(x, y) + b      y ≥ z      y ≤ z − l·(1 − a)      y ≤ u·a      0 ≤ y
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from harness.bounds.activations import Activation
from harness.bounds.crown import Bounds
from harness.bounds.rows import Rows
from harness.bounds.steps import Step
from harness.records.schema import Array

_INFEASIBLE = 2
_ANY_GAP = 1e9
"""So that the search ends at its first solution."""


class Outcome(NamedTuple):
    is_impossible: bool
    image: Tensor | None
    """If it is possible, and an image was found in time."""


class Program:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.units = {step: bounds.bending(step) for step in bounds.network.activations}
        self.pixels, count = bounds.region.image.numel(), sum(map(len, self.units.values()))
        low, high = (
            _joined([bounds.inputs[step][end].flatten()[at] for step, at in self.units.items()])
            for end in (0, 1)
        )
        zeros, ones, free = np.zeros(count), np.ones(count), np.full(count, np.inf)
        self.ranges = optimize.Bounds(
            np.concatenate([_joined([bounds.region.low]), zeros, low, zeros]),
            np.concatenate([_joined([bounds.region.high]), high, high, ones]),
        )
        self.is_binary = np.arange(self.pixels + 3 * count) >= self.pixels + 2 * count
        self.constraints = []
        if count:
            weights, biases = zip(*self._inputs_of_units(), strict=True)
            same, bias = sparse.identity(count), np.concatenate(biases)
            outputs = sparse.eye(count, self.pixels + count, self.pixels)
            blocks = [
                [-sparse.vstack(weights), same, None],
                [outputs, -same, None],
                [outputs, -same, sparse.diags(-low)],
                [outputs, None, sparse.diags(-high)],
            ]
            least, most = [bias, zeros, -free, -free], [bias, free, -low, zeros]
            limits = map(np.concatenate, (least, most))
            self.constraints.append(optimize.LinearConstraint(sparse.bmat(blocks), *limits))

    def find(self, lead: Rows, at_most: float, seconds: float) -> Outcome:
        """An image in the box at which this one function of the scores is `at_most` or less."""
        weights, (bias,) = self._exactly(self.bounds.network.steps[-1], lead)
        costs = np.pad(weights.toarray()[0], (0, len(self.is_binary) - weights.shape[1]))
        with _without_standard_output():
            result = optimize.milp(
                costs,
                integrality=self.is_binary,
                bounds=self.ranges,
                constraints=[
                    *self.constraints,
                    optimize.LinearConstraint(costs, ub=at_most - bias),
                ],
                options={"time_limit": max(seconds, 0), "mip_rel_gap": _ANY_GAP},
            )
        if result.x is None:
            # SciPy gives a program that HiGHS has refused the same status.
            return Outcome(result.status == _INFEASIBLE and "infeasible" in result.message, None)
        like = self.bounds.region.image
        return Outcome(False, like.new_tensor(result.x[: self.pixels]).view_as(like))

    def _inputs_of_units(self) -> Iterator[tuple[sparse.csr_matrix, Array]]:
        for step, units in self.units.items():
            for part in units.split(self.bounds.network.rows_in_a_pass) if len(units) else ():
                yield self._exactly(step.sources[0], self.bounds.end_rows(step, part))

    def _exactly(self, start: Step, rows: Rows) -> tuple[sparse.csr_matrix, Array]:
        """These functions of a step, as W·(x, y) + b."""
        columns = {
            step: rows.values.new_zeros(len(rows.values), len(units))
            for step, units in self.units.items()
        }

        def cross(step: Activation, rows: Rows) -> tuple[Rows, float]:
            columns[step] = rows.in_full().values.flatten(1)[:, self.units[step]]
            is_always_on = (self.bounds.inputs[step].low >= 0).double()
            return rows.holding(rows.values * rows.see(is_always_on)), 0.0

        of_pixels, biases = self.bounds.network.carry_back(start, rows, cross)
        weights = torch.cat([of_pixels.in_full().values.flatten(1), *columns.values()], 1)
        return sparse.csr_matrix(weights.cpu().numpy()), biases.cpu().numpy()


def _joined(parts: list[Tensor]) -> Array:
    return np.concatenate([np.zeros(0), *(part.flatten().cpu().numpy() for part in parts)])


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """HiGHS sometimes prints there unasked, from C."""
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 1)
        yield
    finally:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)
