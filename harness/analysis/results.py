"""Every table of a run, computed from its records."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.accuracy import Row, class_rows, clean_row, radius_rows, robustness_rows
from harness.analysis.cost import cost_rows
from harness.analysis.detection import Detection
from harness.analysis.findings.case import Case
from harness.analysis.findings.collecting import of_gap, of_model
from harness.analysis.units import Units
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, each_model
from harness.records.schema import OOD, WORST_CASE

FORMAT = 1
_PAPER_BUDGET = 0.3
_COLUMNS = {
    "clean": [],
    "robustness": [
        *("attack", "threat", "eps", "eps_units", "cumulative"),
        *("n", "correct", "accuracy", "low", "high"),
    ],
    "detection": ["attack", "signal", "threat", "eps", "auc", "threshold", "wrong_and_unflagged"],
    "ood": ["other", "signal", "auc"],
    "radii": ["attack", "median"],
    "classes": [],
    "cost": ["attack", "n", "forward", "backward"],
    "findings": ["code", "severity", "message"],
}
_SEVERITIES = ("error", "warning", "info")


@dataclass(repr=False)
class Results:
    """A run's results. The tables have the columns of the lists in `results.json`.

    The tables, `path` and `report` are public. The rest serves the reports.
    """

    clean: pd.DataFrame
    robustness: pd.DataFrame
    detection: pd.DataFrame
    ood: pd.DataFrame
    radii: pd.DataFrame
    classes: pd.DataFrame
    cost: pd.DataFrame
    findings: pd.DataFrame
    path: Path
    manifest: Manifest
    model_records: list[ModelRecords]
    headline_budgets: dict[str, float]

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in _COLUMNS}

    def as_json(self) -> dict[str, Any]:
        manifest = self.manifest
        kept = ("model", "dataset", "weights_hash", "code_hash", "parameters", "history")
        about = ("settings", "command", "norm", "eps_units", "seed", "device", "versions", "notes")
        return {
            "format": FORMAT,
            **{name: strict(table.to_dict("records")) for name, table in self.tables().items()},
            **{name: getattr(manifest, name) for name in about},
            "datasets": [asdict(dataset) for dataset in manifest.datasets],
            "models": [{name: getattr(entry, name) for name in kept} for entry in manifest.entries],
        }

    def _summary(self) -> pd.DataFrame:
        rows = self.robustness
        rows = rows[rows["eps"] == rows["dataset"].map(self.headline_budgets)]
        clean = self.clean[["model", "dataset", "accuracy"]].rename(columns={"accuracy": "clean"})
        columns = [
            "model",
            "dataset",
            "clean",
            "attack",
            "eps",
            "eps_units",
            "accuracy",
            "low",
            "high",
        ]
        return clean.merge(rows, how="left")[columns]

    def __repr__(self) -> str:
        notes = [
            f"{row.severity}: {row.model}: {row.message}" for row in self.findings.itertuples()
        ]
        return "\n".join([self._summary().to_string(index=False), *notes, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return self._summary().to_html(index=False) + self.findings.to_html(index=False)


def analyse(folder: RunFolder) -> Results:
    manifest, models = folder.finished_manifest(), list(each_model(folder))
    rows: dict[str, list[Row]] = defaultdict(list)
    for gap in gaps(manifest):
        rows["findings"].append({"model": gap.model, "dataset": gap.dataset} | asdict(of_gap(gap)))
    for model in models:
        _analyse_model(model, manifest, rows)
    headlines = _headline_budgets(_table("robustness", rows), manifest)
    rows["classes"] = [row for m in models for row in class_rows(m, headlines[m.dataset.name])]
    rows["findings"].sort(key=lambda row: _SEVERITIES.index(row["severity"]))
    tables = {name: _table(name, rows) for name in _COLUMNS}
    return Results(
        **tables,
        path=folder.path,
        manifest=manifest,
        model_records=models,
        headline_budgets=headlines,
    )


def _table(name: str, rows: dict[str, list[Row]]) -> pd.DataFrame:
    empty = pd.DataFrame(columns=["model", "dataset", *_COLUMNS[name]])
    return pd.DataFrame(rows[name]) if rows[name] else empty


def _analyse_model(model: ModelRecords, manifest: Manifest, rows: dict[str, list[Row]]) -> None:
    units = Units.of(manifest, model.dataset)
    detection = None if manifest.settings.get("no_detection") else Detection(model)
    detected: list[Row] = []
    rows["clean"].append(clean_row(model))
    for attack in model.attacks:
        rows["robustness"] += robustness_rows(model, attack, manifest.eps_units)
        rows["radii"] += radius_rows(model, attack, manifest.eps_units)
        detected += detection.attack_rows(attack) if detection else []
    if model.has_worst_case:
        rows["robustness"] += robustness_rows(model, WORST_CASE, manifest.eps_units)
    if detection:
        detected += detection.worst_case_rows()
        if OOD in model.entry.attacks:
            rows["ood"] += detection.ood_rows(Path(manifest.settings["ood"]).name)
    rows["detection"] += detected
    rows["cost"] += cost_rows(model)
    case = Case(model, units, pd.DataFrame(detected))
    rows["findings"] += [model.names | asdict(finding) for finding in of_model(case)]


def _headline_budgets(robustness: pd.DataFrame, manifest: Manifest) -> dict[str, float]:
    """The paper's 0.3 σ where it was run; else the largest budget at which a model keeps 10%.

    Where a larger budget may do less harm, it is the one that does the most.
    """
    headlines = {}
    for dataset in manifest.datasets:
        rows = select(robustness, dataset=dataset.name, attack=WORST_CASE)
        attacked = [eps for eps in dataset.budgets if eps] or dataset.budgets
        telling = rows["eps"][(rows["accuracy"] >= 0.1) & (rows["eps"] > 0)]
        if not manifest.threats[dataset.threat].nested:
            accuracies = rows[rows["eps"] > 0].groupby("eps")["accuracy"].mean()
            telling = accuracies.nsmallest(1).index.to_series()
        as_in_paper = manifest.eps_units == "normalized" and _PAPER_BUDGET in attacked
        headlines[dataset.name] = (
            _PAPER_BUDGET if as_in_paper else max(telling, default=attacked[0])
        )
    return headlines


def select(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """The rows with these values. None matches an empty cell."""
    for column, value in values.items():
        table = table[table[column].isna() if value is None else table[column] == value]
    return table


def strict(value: Any) -> Any:
    """The value as strict JSON can hold it: NaN and infinities become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
