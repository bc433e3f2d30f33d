"""What hardening gained and cost: the two models compared on the same test images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.statistics import PairedDifference, paired
from harness.analysis.tables.across_threats import union_correct, union_members
from harness.records.certificates import Certificates
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import WORST_CASE, Array


@dataclass(frozen=True)
class Change:
    """Whether each image counts as correct, for the original model and for the hardened one."""

    before: Array
    after: Array

    @property
    def difference(self) -> PairedDifference:
        return paired(self.after, self.before)

    def among(self, images: Array) -> "Change":
        return Change(self.before[images], self.after[images])


@dataclass(frozen=True)
class BeforeAndAfter:
    """The records of both models on one data set, each under all threats of the run."""

    original: Sequence[ModelRecords]
    hardened: Sequence[ModelRecords]

    @property
    def is_complete(self) -> bool:
        """Whether both models have an untargeted worst case under the same threats."""
        models = [*self.original, *self.hardened]
        is_paired = 0 < len(self.original) == len(self.hardened)
        return is_paired and all(model.has_worst_case and not model.is_targeted for model in models)

    @property
    def clean(self) -> Change:
        return Change(is_correct(self.original[0].clean), is_correct(self.hardened[0].clean))

    @property
    def classes(self) -> list[tuple[str, Array]]:
        """The name of each class, with a mask of its images."""
        labels, names = (
            self.original[0].clean["label"].to_numpy(),
            self.original[0].entry.class_names,
        )
        return [(names[label], labels == label) for label in np.unique(labels).tolist()]

    def robust(self, threat: str, eps: float) -> Change:
        pair = self._under(threat)
        return Change(*(model.correct(WORST_CASE)[model.budgets.index(eps)] for model in pair))

    def certified(self, threat: str, eps: float) -> Change | None:
        pair = self._under(threat)
        if not all(model.entry.certificates for model in pair):
            return None
        return Change(*(Certificates(model).verified()[model.budgets.index(eps)] for model in pair))

    @property
    def union(self) -> Change | None:
        """The images that are robust to all adversarial threats, if the run has several."""
        if not union_members(self.original):
            return None
        return Change(union_correct(self.original), union_correct(self.hardened))

    def _under(self, threat: str) -> list[ModelRecords]:
        return [model for model in (*self.original, *self.hardened) if model.entry.threat == threat]
