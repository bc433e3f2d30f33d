"""The records of one model on one data set, lined up image by image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from harness.records.columns import Columns
from harness.records.completeness import Gap, gaps_in_worst_case
from harness.records.folder import RunFolder
from harness.records.manifest import DatasetEntry, ModelEntry
from harness.records.schema import CALIBRATION, CLEAN, RESERVED_ATTACKS, WORST_CASE, Array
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
    gaps: Sequence[Gap] = ()
    units: str | None = None
    _records: dict[str, Columns] = field(default_factory=dict, repr=False)
    _correct: dict[str, Array] = field(default_factory=dict, repr=False)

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

    def of_family(self, *families: str) -> list[str]:
        return [name for name in self.attacks if self.entry.attacks[name].family in families]

    def named(self, *kinds: str) -> list[str]:
        """The attacks of these names, whatever their options."""
        return [name for name in self.attacks if name.partition(":")[0] in kinds]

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
        if attack not in self._correct:
            if attack == WORST_CASE:
                assert self.has_worst_case, "a worst case over missing attacks would flatter"
                self._correct[attack] = self.survivors(self.attacks)
            else:
                answers = self.records(attack)["prediction"]
                self._correct[attack] = answers == self.clean["label"].to_numpy()
        return self._correct[attack]

    def survivors(self, attacks: list[str]) -> Array:
        """Correct unattacked, and under each of these attacks at this budget and all smaller."""
        alive = np.tile(is_correct(self.clean), (len(self.budgets), 1))
        for attack in attacks:
            alive &= self.correct(attack)
        return np.asarray(np.logical_and.accumulate(alive))

    def broken_only_by(self, attacks: list[str]) -> Array:
        left = self.survivors([name for name in self.attacks if name not in attacks])
        return left & ~self.survivors(attacks)

    def _names(self, attack: str) -> dict[str, str]:
        return self.names | {"attack": attack} | ({"eps_units": self.units} if self.units else {})


def each_model(folder: RunFolder) -> Iterator[ModelRecords]:
    manifest = folder.finished_manifest()
    for entry in manifest.entries:
        missing = gaps_in_worst_case(manifest, entry)
        yield ModelRecords(
            folder, entry, manifest.dataset(entry.dataset), missing, manifest.eps_units
        )
