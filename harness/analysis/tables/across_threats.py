"""Rows that join one model's threats: the union of the adversarial ones, and a group's mean."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.analysis.statistics import wilson
from harness.analysis.tables import several_units
from harness.analysis.tables.accuracy import Row, accuracy_columns, success_rate, target_columns
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords
from harness.records.schema import UNION, WORST_CASE, Array
from harness.records.unit_records import UnitRecords


def union_members(models: Sequence[ModelRecords]) -> list[ModelRecords]:
    """Return the records that form the union, or none if any of them lacks a worst case."""
    attacked = [model for model in models if model.threat.adversarial]
    return attacked if len(attacked) > 1 and all(m.has_worst_case for m in attacked) else []


def union_correct(models: Sequence[ModelRecords]) -> Array:
    """Return which images are correct under every threat, each at its largest budget."""
    return models[0].under_all(union_members(models), targeted=False)


def union_robust(models: Sequence[ModelRecords]) -> Array:
    """Return the images on which the attacker misses its goal under every threat."""
    return models[0].under_all(union_members(models), targeted=True)


def most_harmful(models: Sequence[ModelRecords]) -> list[ModelRecords]:
    """Return the records of the threats that break the most images at their largest budgets."""
    members = union_members(models)
    robust = [model.unbroken(WORST_CASE)[-1].sum() for model in members]
    return [model for model, count in zip(members, robust, strict=True) if count == min(robust)]


def union_rows(models: Sequence[ModelRecords], manifest: Manifest) -> Iterator[Row]:
    if members := union_members(models):
        first, correct = members[0], union_correct(models)
        row = _key_columns(first, UNION, None, manifest) | accuracy_columns(
            correct, first.unit_counts
        )
        if isinstance(first, UnitRecords):
            row |= several_units.attacked_columns(first, first.union_verdicts(members), WORST_CASE)
        row |= success_rate(first, correct)
        row |= target_columns(first, union_robust(models), manifest.target)
        yield row | {"costliest": ", ".join(model.entry.threat for model in most_harmful(models))}


def complete_groups(models: Sequence[ModelRecords]) -> dict[str, list[ModelRecords]]:
    """Return the members of each group of threats, such as the corruptions, that is complete."""
    names = dict.fromkeys(filter(None, (model.threat.group for model in models)))
    groups = {name: [model for model in models if model.threat.group == name] for name in names}
    return {name: group for name, group in groups.items() if all(m.has_worst_case for m in group)}


def shared_budgets(members: Sequence[ModelRecords]) -> list[float]:
    return sorted(set.intersection(*(set(model.budgets) for model in members)))


def group_correct(members: Sequence[ModelRecords]) -> Array:
    """Return which images are correct, as shared budgets × members × images."""
    return np.array(
        [
            [model.correct(WORST_CASE)[model.budgets.index(eps)] for model in members]
            for eps in shared_budgets(members)
        ]
    )


def mean_rows(
    models: Sequence[ModelRecords], manifest: Manifest, rows: Sequence[Row]
) -> Iterator[Row]:
    """Yield each group's mean at every budget that its members share, and over all budgets.

    `rows` are those of the robustness table so far, from which the task's metrics are averaged.
    """
    for group, members in complete_groups(models).items():
        budgets, correct = [*shared_budgets(members), None], group_correct(members)
        for eps, versions in zip(budgets, [*correct, np.vstack([*correct])], strict=True):
            row = _key_columns(members[0], group, eps, manifest)
            row |= _pooled_columns(members[0], versions)
            for name in members[0].scoring.metric_names:
                row[name] = _mean(name, members, budgets if eps is None else [eps], rows)
            yield row


def _mean(
    metric: str,
    members: Sequence[ModelRecords],
    budgets: Sequence[float | None],
    rows: Sequence[Row],
) -> float:
    keys = {(*model.names.values(), model.entry.threat, WORST_CASE) for model in members}
    chosen = (r for r in rows if (r["model"], r["dataset"], r["threat"], r["attack"]) in keys)
    return float(np.mean([row[metric] for row in chosen if row["eps"] in budgets]))


def _key_columns(model: ModelRecords, threat: str, eps: float | None, manifest: Manifest) -> Row:
    row: Row = {"attack": WORST_CASE, "threat": threat, "eps": eps}
    return model.names | row | {"eps_units": manifest.eps_units, "cumulative": False}


def _pooled_columns(model: ModelRecords, correct: Array) -> Row:
    """Pool versions of the same images. They are dependent, so the interval counts images."""
    versions, images = correct.shape
    if (units := model.unit_counts) is not None:
        return accuracy_columns(correct.sum(0), versions * units) | success_rate(model, correct)
    low, high = wilson(float(correct.mean()) * images, images)
    return (
        accuracy_columns(correct.ravel())
        | {"low": low, "high": high}
        | success_rate(model, correct)
    )
