"""Ending a run once its own progress shows that the boundary is out of reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from harness.toolkit import Walk

FEWEST_STEPS = 20
"""A shorter run shows too little of its trend to be judged by it."""


class Allowance(NamedTuple):
    """How much further a run is thought to be able to get."""

    slack: float
    """A share of the clean image's gap."""
    promise: float = 0
    """And this many times its latest gain."""

    def reaches(self, score: Tensor, gap: Tensor, gain: Tensor) -> Tensor:
        return ~(score + self.slack * gap + self.promise * gain < 0)


Outlook = Mapping[int, Allowance | None]
"""By the step of each check. None only notes the score, from which the next gain is measured."""


@dataclass
class Checked(Walk[float]):
    """A walk that runs to its end, unless `check_by` gives it an outlook."""

    outlook: Outlook = field(default_factory=dict, init=False)
    gap: Tensor = field(init=False)
    noted: Tensor = field(init=False)

    def check_by(self, outlook: Outlook, clean_score: Tensor) -> None:
        self.outlook, self.gap, self.noted = outlook, -clean_score, clean_score

    def hopeless(self, step: int, score: Tensor) -> Tensor | None:
        if step not in self.outlook:
            return None
        gain, self.noted = score - self.noted, score
        allowance = self.outlook[step]
        return allowance and ~allowance.reaches(score, self.gap, gain)
