"""A work item as it travels to a worker, and its result as it comes back."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from harness.core.attack import Attack
from harness.core.goal import Goal
from harness.core.inference.frozen_model import FrozenModel
from harness.core.info import DatasetInfo
from harness.core.threat import Threat
from harness.data.splits import Indices
from harness.engine.fast_copy.copies import FastCopies
from harness.engine.fast_copy.search import OnBfloat16Copy, OnFloat32Copy
from harness.records.replay import ReplayData
from harness.records.schema import Array
from harness.verification.contract import Certifier, VerificationResult
from harness.verification.graph.checked import CheckedNetwork

Columns = dict[str, Any]
"""Some rows of the records, by column."""


@dataclass(frozen=True)
class SharedObjects:
    """The objects that all work items use, which are sent to each worker once."""

    models: Mapping[tuple[str, str], FrozenModel]
    """The models, by the names of the data set and the model."""
    attacks: Mapping[str, Attack]
    threats: Mapping[tuple[str, str], Threat]
    """The threat models, by the names of the data set and the threat model."""
    networks: Mapping[tuple[str, str], CheckedNetwork] = field(default_factory=dict)
    """The exported graphs of the models that are to be verified, keyed like `models`."""
    copies: Mapping[tuple[str, str], FastCopies] = field(default_factory=dict)
    """The fast copies of the models that may have them, keyed like `models`."""

    def attack_for(self, work: "Work") -> Attack | None:
        """Return the item's attack as it is run, which may be on a fast copy of the model."""
        attack = work.unshared_attack or self.attacks.get(work.attack)
        if attack is None or work.copy_dtype is None:
            return attack
        on_copy = OnBfloat16Copy if work.copy_dtype == torch.bfloat16 else OnFloat32Copy
        return on_copy(attack, self.copies[work.dataset.name, work.model])

    @contextmanager
    def until(self, deadline: float | None) -> Iterator[None]:
        """Within this context, make any pass after the deadline raise `OutOfTime`."""
        for model in self.models.values():
            model._deadline = deadline
        try:
            yield
        finally:
            for model in self.models.values():
                model._deadline = None


@dataclass(frozen=True)
class CertificationTask:
    """What a certifier is asked about one slice. Arrays have the shape budgets × images."""

    certifier: Certifier
    unknown: Array
    """The images that are neither broken nor verified so far."""
    broken: Array
    """A few broken images, which a sound certifier must fail to verify."""
    shortfalls: Array
    """The amounts by which the previous method's bounds fell short of verifying each image."""
    seconds: float = math.inf
    earlier: VerificationResult | None = None
    """What a solver has found in its earlier turns."""


@dataclass(frozen=True)
class Work:
    """A work item with its images loaded. It refers to the `SharedObjects` by name."""

    dataset: DatasetInfo
    model: str
    threat: str
    attack: str
    split: str
    budgets: tuple[float, ...]
    units: str
    seed: int
    indices: Indices
    images: Tensor
    goal: Goal
    with_signals: bool
    with_baselines: bool
    past_boundary: bool
    never_give_up: bool
    limits: Mapping[str, float]
    most_queries: int | None
    after_gradients: bool
    surrogate: tuple[str, Goal] | None
    gallery_budgets: tuple[float, ...]
    save_images: bool
    draws: int
    minimises: bool
    is_replay: bool
    """True if the item produces replay data instead of records."""
    is_first_slice: bool
    query_log: str
    """The name of the log of a service's answers, or an empty string if none is kept."""
    unshared_attack: Attack | None
    """An attack that holds its proposals for this slice, and so is not among the shared ones."""
    drawn: Indices
    """The images of the run whose answers the task draws for the report."""
    copy_dtype: torch.dtype | None = None
    """The precision of the fast copy on which the attack searches, or None for the model itself."""
    deadline: float | None = None
    broken_records: pd.DataFrame | None = None
    """For a cumulative attack, the earlier records in which one of these images is broken."""
    unbroken_when_clean: Array | None = None
    """A flag for each image, which is given only if the first broken ones are kept as examples."""
    certification: CertificationTask | None = None
    """The task of a certifier's item, which runs in place of an attack."""

    def name_columns(self, threat: str, rows: int) -> Columns:
        """Return the columns that have one value in all rows of this item's records."""
        names = {"dataset": self.dataset.name, "split": self.split, "model": self.model}
        names |= {"attack": self.attack, "threat": threat, "eps_units": self.units}
        return {name: pa.repeat(value, rows) for name, value in names.items()}


@dataclass(frozen=True)
class WorkResult:
    """The contents of a work item's files."""

    records: bytes
    examples: bytes | None = None
    images: IO[bytes] | None = None
    replay_data: ReplayData = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the content of the images' file, since an open file cannot leave a worker."""
        images = self.images and io.BytesIO(self.images.read())
        return WorkResult, (self.records, self.examples, images, self.replay_data)
