"""Rows of the accuracy tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.analysis.statistics import calibration_error, wilson
from harness.records.model_records import Outcomes, is_correct
from harness.records.schema import MAX_SOFTMAX, WORST_CASE, Array, signal_column

Row = dict[str, Any]


def counted(correct: Array) -> Row:
    count, hits = len(correct), int(correct.sum())
    low, high = wilson(hits, count)
    return {"n": count, "correct": hits, "accuracy": hits / count, "low": low, "high": high}


def clean_row(outcomes: Outcomes) -> Row:
    clean = outcomes.clean
    correct, confidence = is_correct(clean), 1 - clean[signal_column(MAX_SOFTMAX)].to_numpy()
    means = {s: float(clean[signal_column(s)].astype(float).mean()) for s in outcomes.entry.signals}
    error = calibration_error(confidence, correct)
    return outcomes.names | counted(correct) | {"calibration_error": error, "signals": means}


def robustness_rows(outcomes: Outcomes, attack: str, units: str) -> Iterator[Row]:
    """`accuracy` is over all images; `success_rate` over those that were correct unattacked."""
    before = is_correct(outcomes.clean)
    for eps, correct in zip(outcomes.budgets, outcomes.correct(attack), strict=True):
        success = float((~correct[before]).mean()) if before.any() else None
        budget = {"attack": attack, "eps": eps, "eps_units": units}
        yield outcomes.names | budget | counted(correct) | {"success_rate": success}


def radius_rows(outcomes: Outcomes, attack: str, units: str) -> Iterator[Row]:
    """The median smallest perturbation. An image that is wrong unattacked has the radius 0."""
    radii = outcomes.records(attack)["radius"][-1].astype(np.float64)
    if not np.isnan(radii).all():
        summary = {"median": float(np.median(radii)), "not_found": int(np.isinf(radii).sum())}
        yield outcomes.names | {"attack": attack, "eps_units": units, "n": len(radii)} | summary


def class_rows(outcomes: Outcomes, eps: float) -> Iterator[Row]:
    labels, before = outcomes.clean["label"].to_numpy(), is_correct(outcomes.clean)
    at = outcomes.budgets.index(eps)
    after = outcomes.correct(WORST_CASE)[at] if outcomes.has_worst_case else None
    for label in np.unique(labels).tolist():
        members = labels == label
        yield outcomes.names | {
            "label": label,
            "class": outcomes.entry.class_names[label],
            "eps": eps,
            "n": int(members.sum()),
            "clean_accuracy": float(before[members].mean()),
            "worst_case_accuracy": None if after is None else float(after[members].mean()),
        }
