"""The records of a model that has several units in an image, such as pixels or objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from harness.core.scoring import CORRECT, MARGIN, UNITS, Verdicts
from harness.records.model_records import ModelRecords
from harness.records.schema import CLEAN, WORST_CASE, Array

ATTACK, BUDGET = "attack", "eps"
"""These columns of `Verdicts` say where each version of an image came from."""


@dataclass
class UnitRecords(ModelRecords):
    """Where a classifier's arrays say whether an image is correct, these count its right units."""

    _worst: dict[tuple[str, ...], list[Verdicts]] = field(default_factory=dict, repr=False)
    _own: dict[str, list[Verdicts]] = field(default_factory=dict, repr=False)

    @cached_property
    def unit_counts(self) -> Array:
        return self.clean[UNITS].to_numpy()

    @cached_property
    def clean_correct(self) -> Array:
        return self.clean[CORRECT].to_numpy()

    @cached_property
    def clean_verdicts(self) -> Verdicts:
        columns = {name: self.clean[name].to_numpy() for name in self._columns}
        return columns | self._origin(CLEAN, 0)

    @property
    def data_classes(self) -> list[int]:
        """The model's numbers for the classes that the data has."""
        return [output for output in self.entry.class_outputs if output >= 0]

    def verdicts(self, attack: str) -> list[Verdicts]:
        """Return, for each budget, the versions of the images that the attack's row counts."""
        if attack == WORST_CASE:
            assert self.has_worst_case, "a worst case with missing attacks would be too optimistic"
            return self.worst_verdicts(self.attacks)
        if (earlier := self.earlier_attacks(attack)) is not None:
            return self.worst_verdicts([*earlier, attack])
        return self._own_verdicts(attack)

    def worst_verdicts(self, attacks: Sequence[str]) -> list[Verdicts]:
        """Return, for each budget, the most harmful version that these attacks have made."""
        if (key := tuple(attacks)) not in self._worst:
            worst: list[Verdicts] = []
            for budget in range(len(self.budgets)):
                versions = [self.clean_verdicts] if self.counts_clean or not attacks else []
                versions += worst[-1:] if self.threat.nested else []
                versions += (self._own_verdicts(attack)[budget] for attack in attacks)
                worst.append(reduce(self.scoring.worst, versions))
            self._worst[key] = worst
        return self._worst[key]

    def left_by(self, attacks: list[str]) -> Array:
        return _correct(self.worst_verdicts(attacks))

    def under_all(self, threats: Sequence[ModelRecords], *, targeted: bool) -> Array:
        return self.union_verdicts(threats)[CORRECT]

    def union_verdicts(self, threats: Sequence[ModelRecords]) -> Verdicts:
        """Return the most harmful versions under any of these threats, at its largest budget."""
        members = [records for records in threats if isinstance(records, UnitRecords)]
        return reduce(self.scoring.worst, (m.verdicts(WORST_CASE)[-1] for m in members))

    def _table_row(self, attack: str, *, targeted: bool) -> Array:
        return _correct(self.verdicts(attack))

    def _survivors(self, attacks: list[str], *, targeted: bool) -> Array:
        return self.left_by(attacks) > 0

    def _unbroken_by(self, attack: str, *, targeted: bool) -> Array:
        return np.asarray((_correct(self._own_verdicts(attack)) > 0) | ~self.attacked(attack))

    def _own_verdicts(self, attack: str) -> list[Verdicts]:
        """An image that an audited attack did not see reads as its clean version."""
        if attack not in self._own:
            grids = {name: self.records(attack)[name] for name in self._columns}
            self._own[attack] = [
                {name: grid[budget] for name, grid in grids.items()} | self._origin(attack, eps)
                for budget, eps in enumerate(self.budgets)
            ]
        return self._own[attack]

    @property
    def _columns(self) -> tuple[str, ...]:
        return UNITS, CORRECT, MARGIN, *self.scoring.columns

    def _origin(self, attack: str, eps: float) -> dict[str, Array]:
        count = len(self.clean)
        return {ATTACK: np.full(count, attack, object), BUDGET: np.full(count, eps, float)}


def _correct(by_budget: Sequence[Verdicts]) -> Array:
    return np.array([verdicts[CORRECT] for verdicts in by_budget])
