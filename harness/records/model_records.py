"""The records of one model on one data set, lined up image by image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from harness.core.traits import Kind
from harness.records.columns import Columns
from harness.records.completeness import Gap, gaps_in_worst_case
from harness.records.folder import RunFolder
from harness.records.manifest import DatasetEntry, Manifest, ModelEntry, ThreatEntry
from harness.records.schema import CALIBRATION, CARRIED, CLEAN, RESERVED_ATTACKS, WORST_CASE, Array
from harness.records.thresholds import Detectors, calibrate

TELLING_SHARE = 0.002
"""AutoAttack calls its result unreliable if queries alone break more than this share."""


def is_correct(records: pd.DataFrame) -> Array:
    return np.asarray(records["prediction"].to_numpy() == records["label"].to_numpy())


@dataclass
class ModelRecords:
    """Arrays are budgets × images, both rising."""

    folder: RunFolder
    entry: ModelEntry
    dataset: DatasetEntry
    threat: ThreatEntry
    gaps: Sequence[Gap] = ()
    units: str | None = None
    _records: dict[str, Columns] = field(default_factory=dict, repr=False)
    _unbroken: dict[str, Array] = field(default_factory=dict, repr=False)

    @property
    def names(self) -> dict[str, str]:
        return {"model": self.entry.model, "dataset": self.entry.dataset}

    @property
    def budgets(self) -> list[float]:
        return self.dataset.budgets

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.entry.attacks if name not in RESERVED_ATTACKS]

    @property
    def has_worst_case(self) -> bool:
        return bool(self.attacks) and not self.gaps

    @property
    def scored_attacks(self) -> list[str]:
        """Its attacks, and their worst case if there is one."""
        return [*self.attacks, WORST_CASE] if self.has_worst_case else self.attacks

    @property
    def lacked_gradients(self) -> bool:
        seen = (attack.observed for attack in self.entry.attacks.values())
        return any(each.lacks_gradients(self.dataset.evaluated) for each in seen)

    @property
    def minimising(self) -> list[str]:
        return [name for name in self.attacks if self.entry.attacks[name].traits.minimises]

    def kind(self, attack: str) -> Kind:
        return self.entry.attacks[attack].traits.kind

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name in self.attacks if self.kind(name) in kinds]

    def after(self, attack: str) -> list[str] | None:
        """The attacks whose survivors it saw, or None if it saw all images."""
        return None if attack == WORST_CASE else self.entry.attacks[attack].after

    def is_cumulative(self, attack: str) -> bool:
        return self.after(attack) is not None

    def records(self, attack: str) -> Columns:
        if attack not in self._records:
            files, images = self.entry.attacks[attack].files, self.clean["index"].to_numpy()
            names = self._names(attack)
            self._records[attack] = Columns(self.folder, files, names, self.budgets, images)
        return self._records[attack]

    def at(self, attack: str, eps: float) -> pd.DataFrame:
        return self.records(attack).at(eps)

    def unattacked(self, name: str) -> pd.DataFrame:
        """The records of the clean, the calibration or the out-of-distribution images."""
        return self.folder.read(self.entry.attacks[name].files, self._names(name))

    @cached_property
    def clean(self) -> pd.DataFrame:
        clean = self.unattacked(CLEAN)
        if len(clean) != self.dataset.evaluated:
            self.folder.refuse_contradictions([f"the records are of {len(clean):,} images"])
        return clean

    @cached_property
    def calibration(self) -> pd.DataFrame | None:
        return self.unattacked(CALIBRATION) if CALIBRATION in self.entry.attacks else None

    @cached_property
    def detectors(self) -> Detectors:
        own = self.entry.signals
        return Detectors(own) if self.calibration is None else calibrate(self.calibration, own)

    @cached_property
    def scored(self) -> Array:
        """Which images may be scored against the thresholds: those that did not set them."""
        used = self.calibration
        if used is None:
            return np.ones(len(self.clean), bool)
        return ~np.isin(self.clean["index"], used["index"][used["split"] == "test"])

    def correct(self, attack: str) -> Array:
        """Its row in the tables. A cumulative attack's counts the attacks before it too."""
        if attack == WORST_CASE:
            assert self.has_worst_case, "a worst case over missing attacks would flatter"
            if attack not in self._unbroken:
                self._unbroken[attack] = self.survivors(self.attacks)
            return self._unbroken[attack]
        if (earlier := self.after(attack)) is not None:
            return self.survivors([*earlier, attack])
        return self._unbroken_by(attack)

    def survivors(self, attacks: list[str]) -> Array:
        """Correct unattacked, and broken by none of these within this budget.

        A cumulative attack counts here only for the images that it broke itself.
        """
        alive = np.tile(is_correct(self.clean), (len(self.budgets), 1))
        for attack in attacks:
            alive &= self._unbroken_by(attack)
        return np.asarray(np.logical_and.accumulate(alive)) if self.threat.nested else alive

    def broken_only_by(self, attacks: list[str]) -> Array:
        left = self.survivors([name for name in self.attacks if name not in attacks])
        return left & ~self.survivors(attacks)

    def _unbroken_by(self, attack: str) -> Array:
        if attack not in self._unbroken:
            records = self.records(attack)
            self._unbroken[attack] = records["prediction"] == self.clean["label"].to_numpy()
            if self.is_cumulative(attack):
                self._unbroken[attack] |= records[CARRIED]
        return self._unbroken[attack]

    def _names(self, attack: str) -> dict[str, str]:
        names = self.names | {"attack": attack, "threat": self.entry.threat}
        return names | ({"eps_units": self.units} if self.units else {})


def records_of(folder: RunFolder, manifest: Manifest, entry: ModelEntry) -> ModelRecords:
    dataset, threat = manifest.dataset(entry.dataset), manifest.threats[entry.threat]
    missing = gaps_in_worst_case(manifest, entry)
    return ModelRecords(folder, entry, dataset, threat, missing, manifest.eps_units)


def each_model(folder: RunFolder) -> Iterator[ModelRecords]:
    manifest = folder.finished_manifest()
    return (records_of(folder, manifest, entry) for entry in manifest.entries)
