"""CROWN (Zhang et al., 2018): lines under and over each activation, carried back to the image."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from harness.bounds.activations import Activation
from harness.bounds.network import Network
from harness.bounds.regions import Box
from harness.bounds.rows import Rows
from harness.bounds.steps import Interval, Linear, Step

Choose = Callable[[Activation, Rows, Interval], Tensor]
"""The choice of lines for these rows at an activation, whose input they see in this interval."""


class Bounds:
    """What holds of one network throughout one region.

    Intervals are carried forwards first. A unit then gets a backward pass only if its activation
    bends on that interval. Work that would not end by the time `until` is left out, so the bounds
    are looser and no less true.
    """

    def __init__(self, network: Network, region: Box, until: float) -> None:
        self.network, self.region, self.until = network, region, until
        self.inputs: dict[Activation, Interval] = {}
        """The interval of each activation's input."""
        self.is_cut_short = False
        intervals = {network.steps[0]: Interval(region.low[None], region.high[None])}
        mixings = 0
        for step in network.steps[1:]:
            if isinstance(step, Activation):
                (source,) = step.sources
                self.inputs[step] = Interval(*(end[0] for end in intervals[source]))
                is_exact = mixings <= 1 and len(self.inputs) == 1 and type(region) is Box
                if not (is_exact or self.is_cut_short):
                    self.inputs[step] = self._refined(step)
                intervals[source] = Interval(*(end[None] for end in self.inputs[step]))
            mixings += isinstance(step, Linear) and step.mixes
            intervals[step] = step.interval(*(intervals[source] for source in step.sources))
        self._scores = Interval(*(end.flatten() for end in intervals[network.steps[-1]]))

    def bending(self, step: Activation) -> Tensor:
        """The places of the units at which this activation is no straight line."""
        return step.bends(*self.inputs[step]).flatten().nonzero()[:, 0]

    def leads(self, label: int, rivals: Tensor) -> Tensor:
        """For each rival class, a lower bound on the label's lead over it."""
        last = self.network.steps[-1]
        least = self._in_parts(rivals, lambda part: self.least(last, self.lead_rows(label, part)))
        return least.maximum(self._scores.low[label] - self._scores.high[rivals])

    def lead_rows(self, label: int, rivals: Tensor) -> Rows:
        shape = self.network.steps[-1].shape
        rows = Rows.of_units(shape, rivals, -self.region.image.new_ones(len(rivals)))
        rows.values[:, 0, label] = 1
        return rows

    def end_rows(self, step: Activation, ends: Tensor) -> Rows:
        """`ends` are places of its input's units, or for their negatives those plus its size."""
        size = step.shape.numel()
        return Rows.of_units(step.shape, ends % size, (1 - 2 * (ends // size)).double())

    def narrowed(self, step: Activation, ends: Tensor, least: Tensor) -> Interval:
        """Its input's interval, given lower bounds on those `end_rows`."""
        low, high = self.inputs[step]
        known = torch.cat([low.flatten(), -high.flatten()])
        low, negated = known.index_put((ends,), least.maximum(known[ends])).view(2, *step.shape)
        return Interval(low, -negated)

    def least(self, start: Step, rows: Rows, choose: Choose | None = None) -> Tensor:
        """A lower bound on each of these functions of the step `start`."""

        def cross(step: Activation, rows: Rows) -> tuple[Rows, Tensor]:
            seen = Interval(*map(rows.see, self.inputs[step]))
            choice = choose(step, rows, seen) if choose else step.usual_choice(*seen)
            slope, offset = step.line(*seen, choice, rows.values >= 0)
            return rows.holding(rows.values * slope), (rows.values * offset).flatten(1).sum(1)

        rows, constant = self.network.carry_back(start, rows, cross)
        return self.region.least(rows) + constant

    def ends_of(self, step: Activation) -> Tensor:
        units = self.bending(step)
        return torch.cat([units, units + step.shape.numel()])

    def _refined(self, step: Activation) -> Interval:
        ends, source = self.ends_of(step), step.sources[0]
        least = self._in_parts(ends, lambda part: self.least(source, self.end_rows(step, part)))
        return self.narrowed(step, ends, least)

    def _in_parts(self, wanted: Tensor, bound: Callable[[Tensor], Tensor]) -> Tensor:
        least, size = (
            self.region.image.new_full(wanted.shape, -torch.inf),
            self.network.rows_in_a_pass,
        )
        started = time.time()
        for start in range(0, len(wanted), size):
            if start and started + (time.time() - started) * len(wanted) / start > self.until:
                self.is_cut_short = True
                break
            least[start : start + size] = bound(wanted[start : start + size])
        return least
