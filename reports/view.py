"""The results on one data set under one threat, which is what most tables and figures show."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from harness.analysis.results import Results, select
from harness.analysis.units import Units
from harness.core.traits import Kind
from harness.records.manifest import DatasetEntry
from harness.records.model_records import ModelRecords, by_model
from harness.reports.document import slug
from harness.reports.plotting import colours_of


@dataclass
class View:
    results: Results
    dataset: DatasetEntry
    is_whole: bool = False
    """It is of the data set under all threats. `dataset` is then the entry of any one."""

    @property
    def name(self) -> str:
        """The data set's, with the threat's where the run has several."""
        return self.dataset.name + f" ({self.units.label})" * self._names_its_threat

    @property
    def scope(self) -> str | None:
        """The choice in the page's picker under which its blocks show. None stands for any."""
        return None if self.is_whole else self.name

    @cached_property
    def models(self) -> list[ModelRecords]:
        return [model for model in self.results.model_records if model.dataset == self.dataset]

    @cached_property
    def under_each_threat(self) -> list[list[ModelRecords]]:
        """For each model, its records under all threats."""
        records = self.results.model_records
        return by_model(model for model in records if model.dataset.name == self.dataset.name)

    @property
    def is_targeted(self) -> bool:
        return self.results.manifest.target is not None

    @cached_property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(attack for model in self.models for attack in model.attacks))

    @cached_property
    def units(self) -> Units:
        return Units.of(self.results.manifest, self.dataset)

    @property
    def eps(self) -> float:
        """The headline budget."""
        return self.results.headline_budgets[self.dataset.name, self.dataset.threat]

    @property
    def budgets(self) -> list[float]:
        return [eps for eps in self.dataset.budgets if eps] or [0.0]

    @property
    def colours(self) -> dict[str, str]:
        return colours_of(self.results.manifest.models)

    @property
    def cumulative_note(self) -> str:
        """A sentence to end a caption with, if any row is cumulative."""
        return any(model.is_cumulative(name) for model in self.models for name in model.attacks) * (
            " A cumulative attack saw only the images that the attacks before it left standing, so "
            "its figure counts theirs too."
        )

    def file(self, stem: str) -> str:
        threat = f"-{slug(self.dataset.threat)}" * self._names_its_threat
        return f"{stem}-{slug(self.dataset.name)}{threat}"

    def rows(self, table: str, **values: object) -> pd.DataFrame:
        rows = select(self.results.tables()[table], dataset=self.dataset.name, **values)
        if self.is_whole or "threat" not in rows:
            return rows
        return rows[rows["threat"].isna() | (rows["threat"] == self.dataset.threat)]

    def row(self, table: str, **values: object) -> dict[str, float]:
        """The one matching row; empty if there is none."""
        return {
            str(k): v
            for row in self.rows(table, **values).to_dict("records")
            for k, v in row.items()
        }

    @property
    def _names_its_threat(self) -> bool:
        return self.results.manifest.norm is None and not self.is_whole


def most_telling(model: ModelRecords) -> list[str]:
    """The attacks that saw all images."""
    return [name for kind in Kind for name in model.of_kind(kind) if not model.is_cumulative(name)]


def detection_pair(model: ModelRecords) -> tuple[str | None, str | None]:
    """The attack that stands for white-box in detection figures, and the one for black-box."""
    fair = [name for name in most_telling(model) if model.entry.attacks[name].feeds_auc]
    transfer = [name for name in fair if model.kind(name) is Kind.TRANSFER]
    direct = [name for name in fair if name not in model.of_kind(Kind.TRANSFER, Kind.NOISE)]
    return next(iter(direct), None), next(iter(transfer), None)


def shown_signals(model: ModelRecords) -> list[str]:
    """Its own signals, or the first baseline for a model that has none."""
    return list(model.entry.signals) or model.detectors.names[:1]
