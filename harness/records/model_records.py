"""The records of one model on one data set under one threat model, aligned image by image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from harness.core.scoring import Scoring
from harness.core.task_names import scoring_of
from harness.core.traits import Kind
from harness.records.columns import ColumnReader
from harness.records.completeness import Gap
from harness.records.folder import RunFolder
from harness.records.manifest import DatasetEntry, ModelEntry, ThreatEntry
from harness.records.schema import (
    CALIBRATION,
    CARRIED,
    CLEAN,
    MARGIN,
    RESERVED_ATTACKS,
    TARGET,
    WORST_CASE,
    Array,
)
from harness.records.thresholds import Detectors, calibrate


def is_correct(records: pd.DataFrame) -> Array:
    return np.asarray(records["prediction"].to_numpy() == records["label"].to_numpy())


@dataclass
class ModelRecords:
    """Arrays have the shape budgets × images, with both budgets and indices in rising order.

    An attack is *cumulative* if it saw only the survivors of earlier attacks.
    """

    folder: RunFolder
    entry: ModelEntry
    dataset: DatasetEntry
    threat: ThreatEntry
    gaps: Sequence[Gap] = ()
    units: str | None = None
    scoring: Scoring = field(default_factory=lambda: scoring_of(None))
    _readers: dict[str, ColumnReader] = field(default_factory=dict, repr=False)
    _verdicts: dict[tuple[str, bool], Array] = field(default_factory=dict, repr=False)

    @property
    def names(self) -> dict[str, str]:
        """The columns that identify this model in a table."""
        return {"model": self.entry.model, "dataset": self.entry.dataset}

    @property
    def budgets(self) -> list[float]:
        return self.dataset.budgets

    # The attacks

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.entry.attacks if name not in RESERVED_ATTACKS]

    @property
    def has_worst_case(self) -> bool:
        return bool(self.attacks) and not self.gaps

    @property
    def scored_attacks(self) -> list[str]:
        """The attacks, followed by their worst case if there is one."""
        return [*self.attacks, WORST_CASE] if self.has_worst_case else self.attacks

    @property
    def lacked_gradients(self) -> bool:
        images = self.dataset.evaluated
        return any(entry.observed.lacks_gradients(images) for entry in self.entry.attacks.values())

    @property
    def minimising(self) -> list[str]:
        """The attacks that search for the smallest adversarial perturbation."""
        return [name for name in self.attacks if self.entry.attacks[name].traits.minimises]

    @property
    def tried_all(self) -> bool:
        """Whether one of the attacks was an exhaustive grid search."""
        return any(self.entry.attacks[name].traits.tries_all for name in self.attacks)

    def kind(self, attack: str) -> Kind:
        return self.entry.attacks[attack].traits.kind

    def attacks_of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name in self.attacks if self.kind(name) in kinds]

    def earlier_attacks(self, attack: str) -> list[str] | None:
        """Return the attacks whose survivors `attack` saw, or None if it saw all images."""
        return None if attack == WORST_CASE else self.entry.attacks[attack].after

    def is_cumulative(self, attack: str) -> bool:
        return self.earlier_attacks(attack) is not None

    # The stored columns

    def records(self, attack: str) -> ColumnReader:
        if attack not in self._readers:
            entry = self.entry.attacks[attack]
            self._readers[attack] = ColumnReader(
                self.folder,
                entry.files,
                self._expected_names(attack, threat=self.entry.threat),
                self.budgets,
                self.clean,
                may_leave_out=bool(entry.audit_stage),
            )
        return self._readers[attack]

    def attacked(self, attack: str) -> Array:
        """Return where the attack produced an image. A cumulative attack skips some images."""
        if self.is_cumulative(attack):
            return ~self.records(attack)[CARRIED]
        return np.ones((len(self.budgets), len(self.clean)), bool)

    def margins(self, attack: str) -> Array:
        """Return the margins that the attack reached, with −∞ for the images that it skipped."""
        return np.where(self.attacked(attack), self.records(attack)[MARGIN], -np.inf)

    def at_budget(self, attack: str, eps: float) -> pd.DataFrame:
        """Return all columns of the attack's records at one budget."""
        return self.records(attack).at_budget(eps)

    def unattacked(self, name: str) -> pd.DataFrame:
        """Return the records of the clean, the calibration or the out-of-distribution images."""
        return self.folder.read(self.entry.attacks[name].files, self._expected_names(name))

    @cached_property
    def clean(self) -> pd.DataFrame:
        clean = self.unattacked(CLEAN)
        if len(clean) != self.dataset.evaluated:
            self.folder.refuse_contradictions([f"the records cover {len(clean):,} images"])
        return clean

    def _expected_names(self, attack: str, **others: str) -> dict[str, str]:
        units = {"eps_units": self.units} if self.units else {}
        return self.names | {"attack": attack} | others | units

    # Detection

    @cached_property
    def calibration(self) -> pd.DataFrame | None:
        return self.unattacked(CALIBRATION) if CALIBRATION in self.entry.attacks else None

    @cached_property
    def detectors(self) -> Detectors:
        if self.calibration is None:
            return Detectors(self.entry.signals)
        return calibrate(self.calibration, self.entry.signals)

    @cached_property
    def scored(self) -> Array:
        """The images on which detectors may be scored, because they did not set the thresholds."""
        used = self.calibration
        if used is None:
            return np.ones(len(self.clean), bool)
        return ~np.isin(self.clean["index"], used["index"][used["split"] == "test"])

    # Targets

    @property
    def is_targeted(self) -> bool:
        return self.threat.adversarial and TARGET in self.clean

    @property
    def target_name(self) -> str:
        """The model's name for the target class, if all images have the same target."""
        return self.entry.class_names[int(self.clean[TARGET].iloc[0])].partition(",")[0]

    @cached_property
    def attackable(self) -> Array:
        """The images that can be attacked, which excludes those whose label is their target."""
        if not self.is_targeted:
            return np.ones(len(self.clean), bool)
        return np.asarray(self.clean[TARGET] != self.clean["label"])

    # Verdicts

    @property
    def unit_counts(self) -> Array | None:
        """The number of units in each image, or None if its class is its only unit."""
        return None

    @cached_property
    def clean_correct(self) -> Array:
        return is_correct(self.clean)

    def accuracy(self, correct: Array) -> Array:
        """Return the share of the units that are right. The images are the last axis."""
        units = self.unit_counts
        return np.asarray(correct.sum(-1) / (correct.shape[-1] if units is None else units.sum()))

    @property
    def counts_clean(self) -> bool:
        """Whether an attacker may leave an image as it is.

        A corruption cannot, and nor can a universal perturbation, which goes on every image.
        """
        return self.threat.adversarial and not self.threat.universal

    def correct(self, attack: str) -> Array:
        """Return where the prediction is the label under this attack, or under the worst case.

        For a cumulative attack, an image must also have been correct under the earlier attacks.
        """
        return self._table_row(attack, targeted=False)

    def unbroken(self, attack: str) -> Array:
        """Return where the attacker's goal is not met. Without a target this equals `correct`."""
        return self._table_row(attack, targeted=self.is_targeted)

    def survivors(self, attacks: list[str]) -> Array:
        """Return the images that are unbroken when clean, and under these attacks within a budget.

        A cumulative attack counts here only for the images that it broke itself.
        """
        return self._survivors(attacks, targeted=self.is_targeted)

    def left_by(self, attacks: list[str]) -> Array:
        """Return what is left of each image after these attacks, in the form of `unbroken`."""
        return self.survivors(attacks)

    def under_all(self, threats: Sequence["ModelRecords"], *, targeted: bool) -> Array:
        """Return what is left of each image under all these threats, each at its largest budget."""
        rows = [(m.unbroken if targeted else m.correct)(WORST_CASE)[-1] for m in threats]
        return np.asarray(np.all(rows, 0))

    def meets_goal(self, predictions: Array) -> Array:
        return ~self._is_unbroken(predictions, targeted=self.is_targeted)

    def broken_by(self, attack: str) -> Array:
        """Return where this attack's own image meets the goal, ignoring the smaller budgets."""
        return ~self._unbroken_by(attack, targeted=self.is_targeted)

    def broken_only_by(self, attacks: list[str]) -> Array:
        others = [name for name in self.attacks if name not in attacks]
        return self.survivors(others) & ~self.survivors(attacks)

    def _table_row(self, attack: str, *, targeted: bool) -> Array:
        if attack == WORST_CASE:
            assert self.has_worst_case, "a worst case with missing attacks would be too optimistic"
            if (attack, targeted) not in self._verdicts:
                self._verdicts[attack, targeted] = self._survivors(self.attacks, targeted=targeted)
            return self._verdicts[attack, targeted]
        if (earlier := self.earlier_attacks(attack)) is not None:
            return self._survivors([*earlier, attack], targeted=targeted)
        return self._unbroken_by(attack, targeted=targeted)

    def _survivors(self, attacks: list[str], *, targeted: bool) -> Array:
        clean = self._is_unbroken(self.clean["prediction"].to_numpy(), targeted=targeted)
        verdicts = [self._unbroken_by(attack, targeted=targeted) for attack in attacks]
        if self.entry.is_one_draw:
            return self._survivors_of_one_draw(attacks, verdicts, clean)
        ignores_clean = not self.counts_clean and (bool(attacks) or not self.threat.adversarial)
        unbroken = np.tile(clean | ignores_clean, (len(self.budgets), 1))
        for verdict in verdicts:
            unbroken &= verdict
        return np.logical_and.accumulate(unbroken) if self.threat.nested else unbroken

    def _survivors_of_one_draw(
        self, attacks: list[str], verdicts: list[Array], clean: Array
    ) -> Array:
        """Return a random model's verdict on the version of each image with the highest margin.

        The attacker submits one version, and the model draws once. Counting an image as broken if
        any attack's version was would give the attacker one lucky draw for each attack. If by
        chance a single attack or a smaller budget leaves fewer survivors, that row is taken.
        """
        margins = [self.margins(attack) for attack in attacks]
        if self.counts_clean or not attacks:
            margins.append(np.tile(self.clean[MARGIN].to_numpy(), (len(self.budgets), 1)))
            verdicts = [*verdicts, np.tile(clean, (len(self.budgets), 1))]
        chosen = np.take_along_axis(np.array(verdicts), np.argmax(margins, 0)[None], 0)[0]
        rows: list[Array] = []
        for budget, row in enumerate(chosen):
            single_attacks = [verdict[budget] for verdict in verdicts]
            smaller_budget = rows[-1:] if self.threat.nested else []
            rows.append(min([row, *single_attacks, *smaller_budget], key=np.sum))
        return np.array(rows)

    def _unbroken_by(self, attack: str, *, targeted: bool) -> Array:
        if (attack, targeted) not in self._verdicts:
            unbroken = self._is_unbroken(self.records(attack)["prediction"], targeted=targeted)
            self._verdicts[attack, targeted] = unbroken | ~self.attacked(attack)
        return self._verdicts[attack, targeted]

    def _is_unbroken(self, predictions: Array, *, targeted: bool) -> Array:
        if targeted:
            return np.asarray((predictions != self.clean[TARGET].to_numpy()) | ~self.attackable)
        return np.asarray(predictions == self.clean["label"].to_numpy())


def group_by_model(models: Iterable[ModelRecords]) -> list[list[ModelRecords]]:
    """Group records by model and data set, so that each group spans the threat models."""
    groups: dict[tuple[str, str], list[ModelRecords]] = {}
    for model in models:
        groups.setdefault((model.entry.model, model.entry.dataset), []).append(model)
    return list(groups.values())
