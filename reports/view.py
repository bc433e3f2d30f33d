"""`View`, the part of the results that one table or figure shows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.results import Results, select
from harness.analysis.tables.per_image import FirstBreaks, attacks_on_all_images, first_breaks
from harness.analysis.units import Units
from harness.core.scoring import Scoring
from harness.core.traits import Kind
from harness.records.manifest import DatasetEntry, Manifest
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.schema import WORST_CASE, Array
from harness.reports.document import ALL_THREATS, Scope, slug
from harness.reports.figures.plotting import model_colours
from harness.reports.render.formatting import listing

Row = dict[Any, Any]


@dataclass(eq=False)
class View:
    """The results on one data set, under one threat or under all of them."""

    results: Results
    dataset: DatasetEntry
    is_joint: bool = False
    """True if the view covers all threats. `dataset` is then the entry of the first."""
    _indexes: dict[tuple[str, ...], dict[Any, list[Row]]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The data set's name, followed by the threat's where the run has several."""
        threat = f" ({self.units.label})" if self._names_its_threat else ""
        return self.dataset.name + threat

    @property
    def images(self) -> str:
        """A phrase for captions, such as "1,000 images of mnist"."""
        return f"{self.dataset.evaluated:,} images of {self.name}"

    @property
    def scope(self) -> Scope:
        if self.is_joint:
            return Scope(self.dataset.name, ALL_THREATS)
        return Scope(self.dataset.name, self.dataset.threat, self.eps)

    @property
    def names(self) -> list[str]:
        return [model.entry.model for model in self.models]

    @cached_property
    def models(self) -> list[ModelRecords]:
        return [model for model in self.results.model_records if model.dataset == self.dataset]

    @cached_property
    def under_each_threat(self) -> list[list[ModelRecords]]:
        """For each model, its records under all threats."""
        records = self.results.model_records
        return group_by_model(model for model in records if model.dataset.name == self.dataset.name)

    @cached_property
    def parts(self) -> list["View"]:
        """A view of this data set under each of the run's threats."""
        entries = (d for d in self.results.manifest.datasets if d.name == self.dataset.name)
        return [part for entry in entries if (part := View(self.results, entry)).models]

    @property
    def scoring(self) -> Scoring:
        return self.results.manifest.scoring

    @property
    def measure(self) -> str:
        """The task's word for the share of the units that are right, such as "pixel accuracy"."""
        return self.scoring.measure

    @property
    def robust_measure(self) -> str:
        """The word for that share under attack. One perturbation for all shows no robustness."""
        return f"{'universal-attack' if self.is_universal else 'robust'} {self.measure}"

    @property
    def rule(self) -> str:
        """A sentence that says what the worst case counts."""
        return counting_rule(self.results.manifest)

    @property
    def is_universal(self) -> bool:
        return self.results.manifest.threats[self.dataset.threat].universal

    @property
    def is_targeted(self) -> bool:
        return self.results.manifest.target is not None

    @cached_property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(attack for model in self.models for attack in model.attacks))

    @cached_property
    def units(self) -> Units:
        return Units.from_run(self.results.manifest, self.dataset)

    @property
    def eps(self) -> float:
        """The headline budget."""
        return self.results.headline_budgets[self.dataset.name, self.dataset.threat]

    @property
    def budgets(self) -> list[float]:
        return [eps for eps in self.dataset.budgets if eps] or [0.0]

    @property
    def colours(self) -> dict[str, str]:
        return model_colours(self.results.manifest.models)

    def cumulative_note(self, subject: str = "A cumulative attack") -> str:
        """Return a sentence to end a caption with, or "" if no attack is cumulative."""
        if not any(map(self.cumulative_mark, self.attacks)):
            return ""
        return (
            f" {subject} ran only on the survivors of earlier attacks, and includes their result."
        )

    def cumulative_mark(self, attack: str) -> str:
        marked = [model.is_cumulative(attack) for model in self.models if attack in model.attacks]
        if not any(marked):
            return ""
        return " (cumulative)" if all(marked) else " (cumulative for some)"

    @cached_property
    def worst_case_label(self) -> str:
        attacks = self.strongest_attacks(self.eps)
        return f"worst case, mostly {listing(attacks, 3)}" if attacks else "worst case"

    def strongest_attacks(self, eps: float) -> list[str]:
        cells = (self.worst_case(name, eps).get("strongest") for name in self.names)
        attacks = (name for cell in cells if isinstance(cell, str) for name in cell.split(" + "))
        return list(dict.fromkeys(attacks))

    @cached_property
    def first_breaks(self) -> dict[str, FirstBreaks]:
        return {model.entry.model: first_breaks(model) for model in self.models}

    @cached_property
    def radii(self) -> dict[str, Array]:
        """The sorted sizes of the smallest perturbations, for each model that has them."""
        radii = {}
        for model in self.models:
            attacks = self.rows("radii", model=model.entry.model)["attack"]
            if found := [model.records(a)["radius"][-1] for a in attacks if a in model.attacks]:
                radii[model.entry.model] = np.sort(np.fmin.reduce(found)[model.attackable])
        return radii

    def seed_count(self, model: str) -> int:
        manifest = self.results.manifest
        entries = (
            entry for entry in manifest.distinct_models if entry.dataset == self.dataset.name
        )
        return sum(manifest.without_seed(entry.model) == model for entry in entries)

    def file(self, stem: str) -> str:
        threat = f"-{slug(self.dataset.threat)}" if self._names_its_threat else ""
        return f"{stem}-{slug(self.dataset.name)}{threat}"

    def rows(self, table: str, **values: object) -> pd.DataFrame:
        """Return this view's rows of a table that have these values. None matches an empty cell."""
        rows = select(self.results.tables()[table], dataset=self.dataset.name, **values)
        if self.is_joint or "threat" not in rows:
            return rows
        return rows[rows["threat"].isna() | (rows["threat"] == self.dataset.threat)]

    def lookup(self, table: str, **values: object) -> list[Row]:
        """Return the same rows as `rows`, from an index that makes repeated calls fast."""
        if (table, *values) not in self._indexes:
            index = self._indexes[table, *values] = {}
            for row in self.rows(table).to_dict("records"):
                key = tuple(None if pd.isna(row[column]) else row[column] for column in values)
                index.setdefault(key, []).append(row)
        return self._indexes[table, *values].get(tuple(values.values()), [])

    def row(self, table: str, **values: object) -> Row:
        """Return the last row that has these values, or an empty row if there is none."""
        rows = self.lookup(table, **values)
        return rows[-1] if rows else {}

    def clean(self, model: str) -> Row:
        return self.row("clean", model=model)

    def worst_case(self, model: str, eps: float | None, threat: str | None = None) -> Row:
        threat = threat or self.dataset.threat
        return self.row("robustness", model=model, attack=WORST_CASE, threat=threat, eps=eps)

    def certified(self, model: str, eps: float) -> Row:
        """Return the row of the last method, which includes what the earlier ones verified."""
        return self.row("certified", model=model, eps=eps)

    def ranking(self, eps: float | None, threat: str | None = None) -> list[Row]:
        """Return the rows of the ranking, with the best model first and unranked models last."""
        rows = self.lookup("ranking", threat=threat or self.dataset.threat, eps=eps)
        return sorted(rows, key=lambda row: -row["standing"] if row["rank"] else 1)

    @property
    def _names_its_threat(self) -> bool:
        return self.results.manifest.norm is None and not self.is_joint


def counting_rule(manifest: Manifest) -> str:
    if manifest.settings.get("universal"):
        return "All images are scored under one perturbation, which was fitted on other images."
    return manifest.scoring.rule


def ranked(ranking: list[Row]) -> list[Row]:
    return [row for row in ranking if row["rank"]]


def has_target(row: Row) -> bool:
    """Return whether a row of the robustness table is of a targeted attack."""
    return isinstance(row.get("target"), str)


def detection_attacks(model: ModelRecords) -> tuple[str | None, str | None]:
    """Return the white-box and the black-box attack that the detection figures show."""
    fair = [name for name in attacks_on_all_images(model) if model.entry.attacks[name].feeds_auc]
    transfer = [name for name in fair if model.kind(name) is Kind.TRANSFER]
    direct = [name for name in fair if name not in model.attacks_of_kind(Kind.TRANSFER, Kind.NOISE)]
    return next(iter(direct), None), next(iter(transfer), None)


def shown_signals(model: ModelRecords) -> list[str]:
    """Return the model's own signals, or the first baseline if it has none."""
    return list(model.entry.signals) or model.detectors.names[:1]
