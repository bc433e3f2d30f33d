"""Rows that join one model's threats: the union of the adversarial ones, and a group's mean."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.analysis.accuracy import Row, counted, reached, success_rate
from harness.analysis.statistics import wilson
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import UNION, WORST_CASE, Array


def in_union(models: Sequence[ModelRecords]) -> list[ModelRecords]:
    """Those under adversarial threats. There are none if one lacks its worst case."""
    attacked = [model for model in models if model.threat.adversarial]
    return attacked if len(attacked) > 1 and all(m.has_worst_case for m in attacked) else []


def union_correct(models: Sequence[ModelRecords]) -> Array:
    """The images that are correct under every threat, each at its largest budget."""
    return np.asarray(np.all([model.correct(WORST_CASE)[-1] for model in in_union(models)], 0))


def union_standing(models: Sequence[ModelRecords]) -> Array:
    return np.asarray(np.all([model.standing(WORST_CASE)[-1] for model in in_union(models)], 0))


def costliest(models: Sequence[ModelRecords]) -> list[ModelRecords]:
    """Those under the threats that leave the fewest images at their largest budgets."""
    left = [(model, model.standing(WORST_CASE)[-1].sum()) for model in in_union(models)]
    return [model for model, count in left if count == min(count for _, count in left)]


def union_rows(models: Sequence[ModelRecords], manifest: Manifest) -> Iterator[Row]:
    for first in in_union(models)[:1]:
        correct = union_correct(models)
        row = _about(first, UNION, None, manifest) | counted(correct) | success_rate(first, correct)
        row |= reached(first, union_standing(models), manifest.target)
        yield row | {"costliest": ", ".join(model.entry.threat for model in costliest(models))}


def mean_rows(models: Sequence[ModelRecords], manifest: Manifest) -> Iterator[Row]:
    """For each group of threats: a row for each budget that all of them have, and one for all."""
    for group in dict.fromkeys(filter(None, (model.threat.group for model in models))):
        members = [model for model in models if model.threat.group == group]
        if not all(model.has_worst_case for model in members):
            continue
        shared = sorted(set.intersection(*(set(model.budgets) for model in members)))
        by_budget = [
            np.array([model.correct(WORST_CASE)[model.budgets.index(eps)] for model in members])
            for eps in shared
        ]
        for eps, correct in zip([*shared, None], [*by_budget, np.vstack(by_budget)], strict=True):
            yield _about(members[0], group, eps, manifest) | _pooled(members[0], correct)


def _about(model: ModelRecords, threat: str, eps: float | None, manifest: Manifest) -> Row:
    row: Row = {"attack": WORST_CASE, "threat": threat, "eps": eps}
    return model.names | row | {"eps_units": manifest.eps_units, "cumulative": False}


def _pooled(model: ModelRecords, correct: Array) -> Row:
    """Versions of one image are not independent, so the interval counts each image once."""
    images, before = correct.shape[1], is_correct(model.clean)
    low, high = wilson(float(correct.mean()) * images, images)
    success = float((~correct[:, before]).mean()) if before.any() else None
    return counted(correct.ravel()) | {"low": low, "high": high, "success_rate": success}
