"""Rows of the accuracy tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.analysis.statistics import calibration_error, clustered_interval, wilson
from harness.analysis.tables import several_units
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import MAX_SOFTMAX, Array, signal_column
from harness.records.unit_records import UnitRecords

Row = dict[str, Any]


def accuracy_columns(correct: Array, units: Array | None = None) -> Row:
    """Summarise whether each image is correct or, if images have `units`, how many are right."""
    if units is not None:
        total, hits = int(units.sum()), int(correct.sum())
        low, high = clustered_interval(correct, units)
        row = {"n": total, "correct": hits, "accuracy": hits / total if total else np.nan}
        return row | {"low": low, "high": high, "images": len(units)}
    count, hits = len(correct), int(correct.sum())
    low, high = wilson(hits, count)
    return {"n": count, "correct": hits, "accuracy": hits / count, "low": low, "high": high}


def target_columns(model: ModelRecords, unbroken: Array, target: str | None) -> Row:
    """Return the targeted success rate, over the images that are not of the target's class."""
    if not model.is_targeted:
        return {}
    count, hits = int(model.attackable.sum()), int((~unbroken).sum())
    low, high = wilson(hits, count)
    rate = {"reached_rate": hits / count, "reached_low": low, "reached_high": high}
    return {"target": target, "n_targeted": count, "reached": hits, **rate}


def success_rate(model: ModelRecords, correct: Array) -> Row:
    """Return the share of what was right when clean that is now lost."""
    before = model.clean_correct
    if not before.any():
        return {"success_rate": None}
    if model.unit_counts is None:
        return {"success_rate": float((~correct[..., before]).mean())}
    return {"success_rate": float((before - correct).clip(0).sum(-1).mean() / before.sum())}


def clean_row(model: ModelRecords) -> Row:
    if isinstance(model, UnitRecords):
        metrics = several_units.metric_columns(model, model.clean_verdicts, with_intervals=True)
        return model.names | accuracy_columns(model.clean_correct, model.unit_counts) | metrics
    clean = model.clean
    correct, confidence = is_correct(clean), 1 - clean[signal_column(MAX_SOFTMAX)].to_numpy()
    means = {s: float(clean[signal_column(s)].astype(float).mean()) for s in model.entry.signals}
    has_scores = model.entry.diagnosis.offers != "labels"
    error = calibration_error(confidence, correct) if has_scores else None
    return model.names | accuracy_columns(correct) | {"calibration_error": error, "signals": means}


def robustness_rows(model: ModelRecords, attack: str, manifest: Manifest) -> Iterator[Row]:
    """Yield a row for each budget. `success_rate` is among images that are correct when clean."""
    grids = zip(model.budgets, model.correct(attack), model.unbroken(attack), strict=True)
    for position, (eps, correct, unbroken) in enumerate(grids):
        row: Row = model.names | {"attack": attack, "threat": model.entry.threat}
        row |= {"eps": eps, "eps_units": manifest.eps_units}
        row |= {"cumulative": model.is_cumulative(attack)} | accuracy_columns(
            correct, model.unit_counts
        )
        if isinstance(model, UnitRecords):
            row |= several_units.attacked_columns(model, model.verdicts(attack)[position], attack)
        yield row | success_rate(model, correct) | target_columns(model, unbroken, manifest.target)


def radius_rows(model: ModelRecords, attack: str, units: str) -> Iterator[Row]:
    """Yield the median of the smallest perturbations. A misclassified image has radius 0."""
    radii = model.records(attack)["radius"][-1][model.attackable].astype(np.float64)
    if not (np.isnan(radii).all() or model.is_cumulative(attack)):
        about = {"attack": attack, "threat": model.entry.threat, "eps_units": units}
        summary = {
            "n": len(radii),
            "median": float(np.median(radii)),
            "not_found": int(np.isinf(radii).sum()),
        }
        yield model.names | about | summary
