"""What cached weights and the checkpoint of an unfinished training have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

History = list[dict[str, float]]
State = Mapping[str, Any]
Readings = dict[str, list[float]]
"""Series of numbers that a rehearsal measured, each under its name."""


class Evidence(TypedDict):
    """How the training that made some weights behaved."""

    platform: str
    """Readings from another platform may differ although the training is the same."""
    opening: Readings
    ending: Readings
    restorable: bool
    """Whether loading the weights gives back the model that was trained."""


@dataclass(frozen=True)
class Stored:
    state: State
    history: History
    evidence: Evidence | None
