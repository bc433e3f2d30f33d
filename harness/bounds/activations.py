"""The steps that are not linear, and the lines that bound them on an interval."""

import torch
from torch import Tensor

from harness.bounds.steps import Interval, Step

_TINY = 1e-100


class Activation(Step):
    """A rising function of each unit. Every `choice` from 0 to 1 gives lines that are valid."""

    def interval(self, *inputs: Interval) -> Interval:
        return Interval(*map(self.forward, inputs[0]))

    def bends(self, low: Tensor, high: Tensor) -> Tensor:
        """The units on whose interval it is no straight line."""
        raise NotImplementedError

    def usual_choice(self, low: Tensor, high: Tensor) -> Tensor:
        raise NotImplementedError

    def line(
        self, low: Tensor, high: Tensor, choice: Tensor, below: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The slope and offset of a line under the function where `below` holds, else over it."""
        raise NotImplementedError


class Relu(Activation):
    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def bends(self, low: Tensor, high: Tensor) -> Tensor:
        return (low < 0) & (high > 0)

    def usual_choice(self, low: Tensor, high: Tensor) -> Tensor:
        """The slope, 0 or 1, that leaves the smaller area between the lines."""
        return (high > -low).to(low)

    def line(
        self, low: Tensor, high: Tensor, choice: Tensor, below: Tensor
    ) -> tuple[Tensor, Tensor]:
        left, right = low.clamp(max=0), high.clamp(min=0)
        chord = right / (right - left).clamp(min=_TINY)
        under = torch.where(self.bends(low, high), choice, chord)
        return torch.where(below, under, chord), torch.where(below, 0, -chord * left)


class Tanh(Activation):
    """A sigmoid is a scaled one."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].tanh()

    def bends(self, low: Tensor, high: Tensor) -> Tensor:
        return low < high

    def usual_choice(self, low: Tensor, high: Tensor) -> Tensor:
        """The slope of the chord."""
        least, most = _slopes_of_tanh(low, high)
        chord = (high.tanh() - low.tanh()) / (high - low).clamp(min=_TINY)
        return ((chord - least) / (most - least).clamp(min=_TINY)).clamp(0, 1)

    def line(
        self, low: Tensor, high: Tensor, choice: Tensor, below: Tensor
    ) -> tuple[Tensor, Tensor]:
        least, most = _slopes_of_tanh(low, high)
        slope = least + choice * (most - least)
        # tanh(x) − slope·x has its extremes at the ends, or where tanh has that slope.
        turn = (1 - slope.detach()).clamp(0, 1).sqrt().atanh()
        places = [low, high, turn.clamp(low, high), (-turn).clamp(low, high)]
        gaps = torch.stack([place.tanh() - slope * place for place in places])
        return slope, torch.where(below, gaps.amin(0), gaps.amax(0))


def _slopes_of_tanh(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest on the interval."""
    farthest, nearest = high.maximum(-low), low.maximum(-high).clamp(min=0)
    return 1 - farthest.tanh() ** 2, 1 - nearest.tanh() ** 2
