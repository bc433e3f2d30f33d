"""Every table of a run, computed from its records."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis import findings
from harness.analysis.accuracy import Row, class_rows, clean_row, radius_rows, robustness_rows
from harness.analysis.detection import Detection
from harness.analysis.outcomes import Outcomes, each_model
from harness.analysis.units import Units
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest
from harness.records.schema import OOD, WORST_CASE

FORMAT = 1
_PAPER_BUDGET = 0.3
_COLUMNS = {
    "clean": [],
    "robustness": [],
    "detection": ["attack", "signal", "eps", "auc", "threshold", "wrong_and_unflagged"],
    "ood": ["other", "signal", "auc"],
    "radii": ["attack", "median"],
    "classes": [],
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
    findings: pd.DataFrame
    path: Path
    manifest: Manifest
    outcomes: list[Outcomes]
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
        return rows.merge(clean)[columns]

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
    for failure in manifest.failures:
        names = {"model": failure["model"], "dataset": failure["dataset"]}
        advice = " Its results are missing from this report. --debug shows the traceback."
        message = failure["message"].rstrip(".") + "." + advice
        rows["findings"].append(names | asdict(findings.Finding("failed", "error", message)))
    for outcomes in models:
        _analyse_model(outcomes, manifest, rows)
        outcomes.release()
    headlines = _headline_budgets(pd.DataFrame(rows["robustness"]), manifest)
    rows["classes"] = [row for o in models for row in class_rows(o, headlines[o.dataset.name])]
    rows["findings"].sort(key=lambda row: _SEVERITIES.index(row["severity"]))
    tables = {
        name: pd.DataFrame(rows[name])
        if rows[name]
        else pd.DataFrame(columns=["model", "dataset", *columns])
        for name, columns in _COLUMNS.items()
    }
    return Results(
        **tables, path=folder.path, manifest=manifest, outcomes=models, headline_budgets=headlines
    )


def _analyse_model(outcomes: Outcomes, manifest: Manifest, rows: dict[str, list[Row]]) -> None:
    units = Units.of(manifest, outcomes.dataset)
    detection = None if manifest.settings.get("no_detection") else Detection(outcomes)
    detected: list[Row] = []
    found = [*findings.from_diagnosis(outcomes.entry.diagnosis)]
    found += findings.nan_outputs(outcomes, outcomes.clean, "with no attack")
    rows["clean"].append(clean_row(outcomes))
    for attack in outcomes.attacks:
        rows["robustness"] += robustness_rows(outcomes, attack, manifest.eps_units)
        rows["radii"] += radius_rows(outcomes, attack, manifest.eps_units)
        detected += detection.attack_rows(attack) if detection else []
        said = {finding.code for finding in found if finding.code.startswith("nan-")}
        found += [
            f for f in findings.from_one_attack(outcomes, attack, units) if f.code not in said
        ]
    rows["robustness"] += robustness_rows(outcomes, WORST_CASE, manifest.eps_units)
    if detection:
        detected += detection.worst_case_rows()
        if OOD in outcomes.entry.attacks:
            rows["ood"] += detection.ood_rows(Path(manifest.settings["ood"]).name)
    rows["detection"] += detected
    found += findings.from_accuracy(outcomes, units)
    found += findings.from_detection(outcomes, pd.DataFrame(detected), units)
    rows["findings"] += [outcomes.names | asdict(finding) for finding in found]


def _headline_budgets(robustness: pd.DataFrame, manifest: Manifest) -> dict[str, float]:
    """The paper's 0.3 σ where it was run; else the largest budget at which a model keeps 10%."""
    headlines = {}
    for dataset in manifest.datasets:
        rows = select(robustness, dataset=dataset.name, attack=WORST_CASE)
        attacked = [eps for eps in dataset.budgets if eps] or dataset.budgets
        telling = rows["eps"][(rows["accuracy"] >= 0.1) & (rows["eps"] > 0)]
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
