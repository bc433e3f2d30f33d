"""`Results`, and the analysis that computes its tables from a run's records."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.findings.case import Case
from harness.analysis.findings.collecting import gap_finding, model_findings
from harness.analysis.metrics import flat_metrics
from harness.analysis.saved_images import AdversarialImages, adversarial_images, saved_rows
from harness.analysis.tables import several_units
from harness.analysis.tables.accuracy import Row, clean_row, radius_rows, robustness_rows
from harness.analysis.tables.across_threats import mean_rows, union_rows
from harness.analysis.tables.audit import audit_rows
from harness.analysis.tables.certified import certified_rows
from harness.analysis.tables.cost import cost_rows
from harness.analysis.tables.detection import Detection
from harness.analysis.tables.per_image import (
    class_rows,
    first_breaks,
    image_table,
    strongest_attacks,
)
from harness.analysis.tables.ranking import ranking_rows
from harness.analysis.tables.seeds import add_seed_column, mean_over_seeds
from harness.analysis.units import Units
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest, seeded_name
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.opening import open_all_records
from harness.records.schema import OOD, WORST_CASE, Array
from harness.records.unit_records import UnitRecords

FORMAT = 1
"""The version of `results.json`."""
_PAPER_BUDGET = 0.3
"""The budget, in standard deviations, at which runs are compared with the KCN paper."""
_HEADLINE_ACCURACY = 0.1
"""Our choice of the lowest robust accuracy at which a budget still tells models apart."""
# These are the columns that each table has even when it is empty, beside the model and data set.
_COLUMNS = {
    "clean": [],
    "robustness": [
        *("attack", "threat", "eps", "eps_units", "cumulative"),
        *("n", "correct", "accuracy", "low", "high"),
    ],
    "audit": ["threat", "eps", "survivors", "audited", "full", "broke", "missed_bound"],
    "certified": ["threat", "eps", "method", "n", "certified", "accuracy", "low", "high"],
    "ranking": ["threat", "eps", "rank", "reason"],
    "detection": ["attack", "signal", "threat", "eps", "auc", "threshold", "wrong_and_unflagged"],
    "ood": ["other", "signal", "auc"],
    "radii": ["attack", "threat", "median"],
    "classes": [],
    "cost": ["attack", "threat", "n", "forward", "backward"],
    "saved": ["attack", "threat", "eps", "fooled", "png", "jpeg"],
    "findings": ["threat", "code", "severity", "message", "command"],
}
_SEVERITIES = ("error", "warning", "info")
_RUN_FIELDS = (
    *("settings", "command", "norm", "target", "eps_units"),
    *("seed", "device", "versions", "notes"),
)
_MODEL_FIELDS = ("dataset", "weights_hash", "code_hash", "parameters", "history", "preprocessing")


@dataclass(repr=False)
class Results:
    """A run's results. The tables have the columns of the lists in `results.json`.

    Only the tables, `images`, `path`, `report`, `adversarial`, `metrics` and `model` are public.
    """

    clean: pd.DataFrame
    robustness: pd.DataFrame
    audit: pd.DataFrame
    certified: pd.DataFrame
    ranking: pd.DataFrame
    detection: pd.DataFrame
    ood: pd.DataFrame
    radii: pd.DataFrame
    classes: pd.DataFrame
    cost: pd.DataFrame
    saved: pd.DataFrame
    findings: pd.DataFrame
    path: Path
    manifest: Manifest
    model_records: list[ModelRecords]
    headline_budgets: dict[tuple[str, str], float]
    """The budget that a report shows first, by data set and threat."""
    parts: "tuple[Results, Results] | None" = None
    """The main job's two runs: the strong attacks on a sample, and FGSM on all images."""
    model: Any = None
    """The new module, in the results that `harness.harden` returns."""

    @cached_property
    def images(self) -> pd.DataFrame:
        """A row for each image, model and threat. `eps` is the smallest budget that broke it."""
        folder, datasets = RunFolder(self.path), self.manifest.distinct_datasets
        files = {data.name: folder.file_names(data.name) for data in datasets}
        tables = [image_table(model, files[model.dataset.name]) for model in self.model_records]
        return add_seed_column(pd.concat(tables, ignore_index=True), self.manifest)

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def adversarial(
        self,
        model: str,
        eps: float | str | None = None,
        attack: str = WORST_CASE,
        threat: str | None = None,
        dataset: str | None = None,
        seed: int | None = None,
    ) -> AdversarialImages:
        """Return the images that a run with `save_adversarial` kept, with indices and labels.

        The worst case takes each image's most harmful version from any attack within `eps`. `eps`,
        `threat` and `dataset` may be left out where the run has only one. `seed` defaults to the
        run's first.
        """
        first = self.manifest.seed
        model = seeded_name(model, first, 0 if seed is None else seed - first)
        return adversarial_images(self.model_records, model, eps, attack, threat, dataset)

    def metrics(self) -> dict[str, float]:
        """Return the verdict's figures as a flat dict, for MLflow, TensorBoard or another tracker.

        The keys are such as `robust_accuracy/MODEL/DATASET/THREAT/EPS`, and depend on nothing else
        in the run. A figure that is missing has no key, and `complete` is then 0.
        """
        shown = (self.parts[0] if self.parts else self).over_seeds()
        is_outdated = bool(RunFolder(self.path).outdated_warning())
        return flat_metrics(shown.tables(), self.manifest, is_outdated=is_outdated)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in _COLUMNS}

    def over_seeds(self) -> "Results":
        """Return the means over the training seeds, with the records of the first seed."""
        if not self.manifest.settings.get("seeds"):
            return self
        tables: dict[str, Any] = {
            name: mean_over_seeds(table) for name, table in self.tables().items()
        }
        firsts = [model for model in self.model_records if model.entry.seed == self.manifest.seed]
        tables["findings"] = self.findings
        return replace(self, **tables, model_records=firsts)

    def as_json(self) -> dict[str, Any]:
        manifest = self.manifest
        return {
            "format": FORMAT,
            **{
                name: to_strict_json(table.to_dict("records"))
                for name, table in self.tables().items()
            },
            **{name: getattr(manifest, name) for name in _RUN_FIELDS},
            **({"hardening": asdict(manifest.hardening)} if manifest.hardening else {}),
            "datasets": [asdict(dataset) for dataset in manifest.datasets],
            "models": [
                {"model": manifest.without_seed(entry.model)}
                | {name: getattr(entry, name) for name in _MODEL_FIELDS}
                | {"offers": entry.diagnosis.offers, "stand_in": entry.diagnosis.stand_in}
                | {"seed": entry.seed}
                for entry in manifest.distinct_models
            ],
        }

    def _robustness_summary(self) -> pd.DataFrame:
        """Return the rows at the headline budget, or with several threats at each one's largest."""
        rows, budgets = self.robustness, self.headline_budgets
        setting = ["attack", "eps", "eps_units"]
        if self.manifest.norm is None:
            budgets = {(d.name, d.threat): d.budgets[-1] for d in self.manifest.datasets}
            grouped = [name for name, threat in self.manifest.threats.items() if threat.group]
            rows = select(rows[~rows["threat"].isin(grouped)], attack=WORST_CASE)
            setting.insert(1, "threat")
        rows = rows[rows["eps"].isna() | _is_at_budget(rows, budgets)]
        names = [name for name in ("model", "dataset", "seed") if name in self.clean]
        wanted = ("accuracy", "low", "high", "reached_rate", *self.manifest.scoring.metric_names)
        measures = [name for name in wanted if name in rows]
        clean = self.clean[[*names, "accuracy"]].rename(columns={"accuracy": "clean"})
        return clean.merge(rows, how="left")[[*names, "clean", *setting, *measures]]

    def _summaries(self) -> list[pd.DataFrame]:
        if self.certified.empty:
            return [self._robustness_summary()]
        key = [c for c in ("model", "dataset", "threat", "eps", "seed") if c in self.certified]
        rows = self.certified.drop_duplicates(key, keep="last")
        rows = rows[_is_at_budget(rows, self.headline_budgets)]
        return [self._robustness_summary(), rows[[*key, "certified", "open", "broken"]]]

    def __repr__(self) -> str:
        def note(row: dict[Any, Any]) -> str:
            names_threat = self.manifest.norm is None and isinstance(row["threat"], str)
            under = f" under {row['threat']}" if names_threat else ""
            return f"{row['severity']}: {row['model']}{under}: {row['message']}"

        # Several seeds of a model can give the same note, which is shown once.
        notes = dict.fromkeys(map(note, self.findings.to_dict("records")))
        tables = (table.to_string(index=False) for table in self._summaries())
        return "\n".join([*tables, *notes, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return "".join(t.to_html(index=False) for t in [*self._summaries(), self.findings])


def _is_at_budget(rows: pd.DataFrame, budgets: dict[tuple[str, str], float]) -> Array:
    settings = rows[["dataset", "threat", "eps"]].to_numpy()
    return np.array([budgets.get((data, threat)) == eps for data, threat, eps in settings], bool)


def analyse(folder: RunFolder) -> Results:
    results = _analyse_run(folder)
    if not results.manifest.has_paper_run:
        return results
    return _join_main_job(results, _analyse_run(folder.paper_run))


def _join_main_job(strong: Results, paper: Results) -> Results:
    """Take an attack's rows from the run on all images if it ran there, else from the sample."""
    tables: dict[str, Any] = {"clean": paper.clean, "ood": paper.ood}
    for name in ("robustness", "detection"):
        sampled, whole = getattr(strong, name), getattr(paper, name)
        whole = whole[whole["attack"].isin(paper.manifest.attacks)]
        sampled = sampled[~sampled["attack"].isin(whole["attack"])]
        tables[name] = sampled if whole.empty else pd.concat([whole, sampled], ignore_index=True)
    return replace(strong, **tables, parts=(strong, paper))


def _analyse_run(folder: RunFolder) -> Results:
    manifest, models = folder.finished_manifest(), list(open_all_records(folder))
    rows: dict[str, list[Row]] = defaultdict(list)
    for gap in gaps(manifest):
        about = {"model": gap.model, "dataset": gap.dataset, "threat": gap.threat or None}
        rows["findings"].append(about | asdict(gap_finding(gap)))
    for under_each_threat in group_by_model(models):
        _analyse_model(under_each_threat, manifest, rows)

    ranking = _table("ranking", [*ranking_rows(models, manifest)])
    ranking["rank"] = ranking["rank"].astype("Int64")
    headlines = _headline_budgets(ranking, manifest)
    for model in models:
        eps = headlines[model.dataset.name, model.entry.threat]
        if isinstance(model, UnitRecords):
            rows["classes"] += several_units.class_rows(model)
        else:
            rows["classes"] += class_rows(model, first_breaks(model), eps)
    rows["findings"].sort(key=lambda row: _SEVERITIES.index(row["severity"]))
    tables: dict[str, Any] = {n: add_seed_column(_table(n, rows[n]), manifest) for n in _COLUMNS}
    tables["ranking"] = ranking
    return Results(
        **tables,
        path=folder.path,
        manifest=manifest,
        model_records=models,
        headline_budgets=headlines,
    )


def _table(name: str, rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=None if rows else ["model", "dataset", *_COLUMNS[name]])


def _analyse_model(
    models: list[ModelRecords], manifest: Manifest, rows: dict[str, list[Row]]
) -> None:
    """Add to `rows` the results of one model on one data set, under all of its threats."""
    first = models[0]
    rows["clean"].append(clean_row(first))
    cases = [_analyse_threat(model, manifest, rows) for model in models]
    rows["robustness"] += [
        *mean_rows(models, manifest, rows["robustness"]),
        *union_rows(models, manifest),
    ]
    if OOD in first.entry.attacks and manifest.scores_signals:
        rows["ood"] += Detection(first).ood_rows(Path(manifest.settings["ood"]).name)
    rows["cost"] += (row for m in models for row in cost_rows(m, with_shared=m is first))
    for threat, finding in model_findings(cases, manifest):
        rows["findings"].append(first.names | {"threat": threat} | asdict(finding))


def _analyse_threat(model: ModelRecords, manifest: Manifest, rows: dict[str, list[Row]]) -> Case:
    is_expensive = model.entry.diagnosis.is_black_box or model.entry.smoothing
    is_uncalibrated = is_expensive and model.calibration is None
    is_skipped = not manifest.scores_signals or is_uncalibrated
    detection = None if is_skipped else Detection(model)
    detection_rows: list[Row] = []
    for attack in model.attacks:
        # A corruption's only attack would repeat the row of the worst case.
        if model.threat.adversarial or len(model.attacks) > 1:
            rows["robustness"] += robustness_rows(model, attack, manifest)
        rows["radii"] += radius_rows(model, attack, manifest.eps_units)
        detection_rows += detection.attack_rows(attack) if detection else []
    if model.has_worst_case:
        worst = zip(
            robustness_rows(model, WORST_CASE, manifest), strongest_attacks(model), strict=True
        )
        rows["robustness"] += [row | {"strongest": names} for row, names in worst]
        rows["saved"] += saved_rows(model, manifest)
    rows["audit"] += audit_rows(model)
    rows["certified"] += certified_rows(model, manifest.eps_units)
    detection_rows += detection.worst_case_rows() if detection else []
    rows["detection"] += detection_rows
    return Case(model, Units.from_run(manifest, model.dataset), pd.DataFrame(detection_rows))


def _headline_budgets(ranking: pd.DataFrame, manifest: Manifest) -> dict[tuple[str, str], float]:
    """Choose the budget that a report shows first, for each data set and threat.

    It is the budget that `harden` trained for or the KCN paper's, where that was run. Otherwise it
    is the largest at which a ranked model reaches `_HEADLINE_ACCURACY`, or under a threat that is
    not nested, the most harmful.
    """
    headlines = {}
    for dataset in manifest.datasets:
        rows = select(ranking, dataset=dataset.name, threat=dataset.threat)
        rows = rows.reindex(columns=["eps", "standing"]).dropna()
        rows = rows[rows["eps"] > 0]
        attacked = [eps for eps in dataset.budgets if eps] or dataset.budgets
        informative = rows["eps"][rows["standing"] >= _HEADLINE_ACCURACY]
        threat = manifest.threats[dataset.threat]
        if not (threat.nested or threat.universal):
            informative = rows.groupby("eps")["standing"].mean().nsmallest(1).index.to_series()
        as_in_paper = manifest.eps_units == "normalized" and _PAPER_BUDGET in attacked
        usual = _PAPER_BUDGET if as_in_paper else max(informative, default=attacked[0])
        trained_for = manifest.hardening and manifest.hardening.budgets.get(dataset.threat)
        headlines[dataset.name, dataset.threat] = trained_for if trained_for in attacked else usual
    return headlines


def select(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """Return the rows that have these values. None matches an empty cell."""
    for column, value in values.items():
        table = table[table[column].isna() if value is None else table[column] == value]
    return table


def to_strict_json(value: Any) -> Any:
    """Convert a value to strict JSON, in which NaN and the infinities become null."""
    if isinstance(value, dict):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    if value is pd.NA:
        return None
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
