"""A classifier as a list of steps, and the way back through them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

import torch
from torch import Tensor

from harness.bounds.activations import Activation
from harness.bounds.rows import Rows
from harness.bounds.steps import Linear, Step

Crossing = Callable[[Activation, Rows], tuple[Rows, Tensor | float]]
"""Takes rows of an activation's output. Returns rows of its input, and what they add."""
_VALUES_IN_A_PASS = 2**21


@dataclass
class Network:
    steps: list[Step]
    """Each comes after its sources. The first is the image, and the last is 1 × classes."""

    @classmethod
    def ending_in(cls, last: Step) -> "Network":
        sources: dict[Step, tuple[Step, ...]] = {}
        waiting = [last]
        while waiting:
            if (step := waiting.pop()) not in sources:
                sources[step] = step.sources
                waiting += step.sources
        return cls([*TopologicalSorter(sources).static_order()])

    @cached_property
    def activations(self) -> list[Activation]:
        return [step for step in self.steps if isinstance(step, Activation)]

    @cached_property
    def rows_in_a_pass(self) -> int:
        """This keeps the memory of a pass the same for any network."""
        return max(1, _VALUES_IN_A_PASS // max(step.shape.numel() for step in self.steps))

    def move_to(self, device: torch.device) -> None:
        def moved(value: object) -> object:
            if isinstance(value, tuple) and not isinstance(value, torch.Size):
                return tuple(map(moved, value))
            return value.to(device) if isinstance(value, Tensor) else value

        for step in self.steps:
            vars(step).update({name: moved(value) for name, value in vars(step).items()})

    def scores(self, images: Tensor) -> Tensor:
        return torch.cat([*map(self._scores, images.double().split(self.rows_in_a_pass // 16 + 1))])

    def _scores(self, images: Tensor) -> Tensor:
        values = {self.steps[0]: images[:, None]}
        for step in self.steps[1:]:
            values[step] = step.forward(*(values[source] for source in step.sources))
        return values[self.steps[-1]][:, 0]

    def carry_back(self, start: Step, rows: Rows, cross: Crossing) -> tuple[Rows, Tensor]:
        """From rows of the step `start` to rows of the image, and the constant beside each."""
        waiting, constant = {start: rows}, rows.values.new_zeros(len(rows.values))
        for step in reversed(self.steps[1:]):
            if step not in waiting:
                continue
            rows = waiting.pop(step)
            if isinstance(step, Activation):
                rows, added = cross(step, rows)
                parts = [rows]
            else:
                assert isinstance(step, Linear)
                parts, added = step.transposed(rows), step.offset(rows)
            constant = constant + added
            for source, part in zip(step.sources, parts, strict=False):
                waiting[source] = waiting[source] + part if source in waiting else part
        return waiting[self.steps[0]], constant
