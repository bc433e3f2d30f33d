"""The contract between the engine and a method that verifies the robustness of images."""

import copy
import time
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import OutOfTime
from harness.core.inference.frozen_model import FrozenModel
from harness.core.threat import Ball, Threat
from harness.data.splits import Indices
from harness.records.schema import Array
from harness.verification.graph.checked import CheckedNetwork


@dataclass(frozen=True)
class VerificationQuery:
    """A request to verify that images keep their labels within each of several budgets."""

    model: FrozenModel
    network: CheckedNetwork | None
    """The model's layers, or None for a method that wraps the model."""
    images: Tensor
    labels: list[int]
    indices: Indices
    """The index of each image in the data set, which seeds its random draws."""
    threat: Ball
    budgets: tuple[float, ...]
    """The budgets, in rising order."""
    asked: Array
    """A mask of budgets × images that says which pairs are to be verified."""
    shortfalls: Array
    """The `shortfalls` in the result of the method that this one builds on."""
    seed: int = 0
    seconds: float = np.inf
    """The share of `Certifier.seconds` that these images may still take."""
    earlier: "VerificationResult | None" = None
    """What a method with `Certifier.seconds` has found in its earlier turns."""

    def require_time(self) -> None:
        """Raise `OutOfTime` if the work item's deadline has passed."""
        if self.model._deadline and time.time() > self.model._deadline:
            raise OutOfTime


@dataclass
class VerificationResult:
    """What a method has found. An image that is neither verified nor broken is unknown."""

    verified: Array
    """A mask of budgets × images that says which pairs are verified."""
    shortfalls: Array
    """By how much the margin bound missed verification, for budgets × images, or else NaN."""
    abstained: Array
    """Whether the smoothed classifier abstained, for each image."""
    seconds: Array
    """The time that a search has spent on each pair of a budget and an image."""
    expected_seconds: Array
    """The time that another search of each pair should need. It is 0 before the first, and
    infinite if there is to be none."""
    counterexamples: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    """Adversarial images by (budget index, row). The engine judges them like any proposal."""

    @classmethod
    def all_unknown(cls, query: VerificationQuery) -> "VerificationResult":
        shape = query.asked.shape
        return cls(
            verified=np.zeros(shape, bool),
            shortfalls=np.full(shape, np.nan),
            abstained=np.zeros(shape[1], bool),
            seconds=np.zeros(shape),
            expected_seconds=np.zeros(shape),
        )

    @classmethod
    def continuing(cls, query: VerificationQuery) -> "VerificationResult":
        return copy.deepcopy(query.earlier) or cls.all_unknown(query)

    def is_due(self, asked: Array) -> Array:
        """Return the asked pairs that are still unknown, and that more time might settle."""
        is_due = asked & ~self.verified & np.isfinite(self.expected_seconds)
        for budget_index, row in self.counterexamples:
            is_due[budget_index:, row] = False
        return np.asarray(is_due)


class Certifier:
    """A method of `--certify`. The arguments of `__init__` become `NAME:key=value`."""

    threats: ClassVar[tuple[type[Ball], ...]]
    """The threat models under which the method works."""
    builds_on: ClassVar[str | None] = None
    """The name of a method that must run first."""
    finds_counterexamples: ClassVar[bool] = False
    """Whether the method can break images too, and so appears among the attacks."""
    wraps_model: ClassVar[bool] = False
    """Whether the method certifies a classifier that it derives from the model.

    Such a method defines `wrap`, `wrapped_name` and `check_model`, and is given no network.
    """
    images_per_slice: ClassVar[int] = 100
    """The most images in one work item."""
    broken_images_checked: ClassVar[int] = 5
    """The number of broken images in each slice that test the method, which must verify none."""
    seconds: float | None = None
    """The time for the whole run, if the method could otherwise search for ever.

    Such a method works in turns. The engine stores each result, and hands it back as
    `query.earlier` for as long as time is left and a pair is due.
    """

    def covers(self, threat: Threat) -> bool:
        """Return whether the threat is one of `threats`. A subclass could allow other images."""
        return type(threat) in self.threats

    def check_network(self, network: CheckedNetwork) -> None:
        """Raise `NotCovered` if the method cannot verify this network."""

    def certify(self, query: VerificationQuery) -> VerificationResult:
        """Verify as many of the query's pairs of a budget and an image as possible."""
        raise NotImplementedError

    def wrap(self, model: FrozenModel) -> ModelAdapter:
        """Return the derived classifier, which joins the run as a model of its own."""
        raise NotImplementedError

    def wrapped_name(self, model: str) -> str:
        """Return the name of the classifier that is derived from the model of this name."""
        raise NotImplementedError

    def check_model(self, wrapped: FrozenModel, images: Tensor) -> None:
        """Raise `NotCovered` if the derived classifier cannot be certified near these images."""
