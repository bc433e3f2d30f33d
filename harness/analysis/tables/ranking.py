"""Rows of the ranking. One model ranks above another only if it is significantly more robust."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, pairwise

import numpy as np

from harness.analysis.comparison import RecordsByThreat, why_not_alike
from harness.analysis.findings.model import why_degenerate
from harness.analysis.statistics import SIGNIFICANCE, paired_over_seeds
from harness.analysis.strength import strengths
from harness.analysis.tables.accuracy import Row
from harness.analysis.tables.across_threats import (
    complete_groups,
    group_correct,
    union_members,
    union_robust,
)
from harness.core.errors import short_list
from harness.records.completeness import gaps
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.schema import NO_THREAT, UNION, WORST_CASE, Array

NOT_ATTACKED = "it was not attacked"
DIFFERENT_SIZES = "the models see images of different sizes"
_EMPTY_ROW: Row = {"rank": None, "reason": None, "standing": np.nan, "next": None}
_EMPTY_ROW |= dict.fromkeys(("lead", "lead_low", "lead_high", "p"), np.nan)
_Contenders = Mapping[str, Sequence[RecordsByThreat]]
"""The records of each seed, by the model's name."""
_Setting = tuple[str, float | None, Callable[[RecordsByThreat], Array]]
"""A threat and a budget to rank at, with a function that scores each image there."""


def ranking_rows(models: Sequence[ModelRecords], manifest: Manifest) -> Iterator[Row]:
    """Yield a row for each model, threat and budget.

    The column `standing` is the share of images on which the attacker fails. `lead` is the
    difference in that share from the `next` model. `reason` says why a model has no rank.
    """
    for data in manifest.distinct_datasets:
        contenders: dict[str, list[RecordsByThreat]] = {name: [] for name in manifest.models}
        for records in group_by_model(
            model for model in models if model.entry.dataset == data.name
        ):
            contenders[manifest.without_seed(records[0].entry.model)].append(records)
        units = next((seeds[0][0].unit_counts for seeds in contenders.values() if seeds), None)
        for threats, settings in _settings(manifest, data.name):
            reasons = _why_unranked(contenders, manifest, data.name, threats)
            for threat, eps, score in settings:
                scores = {
                    name: np.array([*map(score, seeds)])
                    for name, seeds in contenders.items()
                    if not reasons[name]
                }
                ranked = rank_models(scores, units)
                for name in contenders:
                    key = {"model": name, "dataset": data.name, "threat": threat, "eps": eps}
                    yield key | _EMPTY_ROW | ranked.get(name, {"reason": reasons[name]})


def rank_models(scores: Mapping[str, Array], units: Array | None = None) -> dict[str, Row]:
    """Rank models by their scores, which are seeds × images.

    A model's rank is 1 plus the number of models that are significantly ahead of it. If each
    image has several `units`, the scores count the right ones.
    """
    per_image = 1 if units is None else units.mean() or 1
    means = {name: float(values.mean() / per_image) for name, values in scores.items()}
    order = sorted(scores, key=lambda name: -means[name])
    tests = {
        (a, b): paired_over_seeds(scores[a], scores[b], units) for a, b in combinations(order, 2)
    }
    beaten = [loser for (_, loser), test in tests.items() if test.p < SIGNIFICANCE]
    rows: dict[str, Row] = {}
    for name in order:
        # A model never ranks above a more robust one, even if it is less clearly behind the best.
        rank = 1 + max(beaten.count(other) for other in order if means[other] >= means[name])
        rows[name] = {"rank": rank, "standing": means[name]}
    for name, following in pairwise(order):
        test = tests[name, following]
        rows[name] |= {"next": following, "lead": test.difference, "p": test.p}
        rows[name] |= {"lead_low": test.low, "lead_high": test.high}
    return rows


def _settings(manifest: Manifest, dataset: str) -> Iterator[tuple[list[str], list[_Setting]]]:
    """Yield the threats and the settings of each threat, each group of threats, and the union."""

    def robust_at(threat: str, position: int, records: RecordsByThreat) -> Array:
        (model,) = (model for model in records if model.entry.threat == threat)
        return np.asarray(model.unbroken(WORST_CASE)[position][model.attackable])

    def robust_under_all(records: RecordsByThreat) -> Array:
        return np.asarray(union_robust(records)[union_members(records)[0].attackable])

    def group_mean(group: str, records: RecordsByThreat) -> Array:
        return np.asarray(group_correct(complete_groups(records)[group]).mean((0, 1)))

    threats = manifest.threats
    for name in threats:
        budgets = enumerate(manifest.dataset(dataset, name).budgets)
        yield [name], [(name, eps, partial(robust_at, name, i)) for i, eps in budgets]
    for group in dict.fromkeys(threat.group for threat in threats.values() if threat.group):
        members = [name for name, threat in threats.items() if threat.group == group]
        yield members, [(group, None, partial(group_mean, group))]
    adversarial = [name for name, threat in threats.items() if threat.adversarial]
    if len(adversarial) > 1:
        yield adversarial, [(UNION, None, robust_under_all)]


def _why_unranked(
    contenders: _Contenders, manifest: Manifest, dataset: str, threats: Sequence[str]
) -> dict[str, str]:
    """Return why each model has no rank under these threats, or "" if it can be ranked."""
    relevant_gaps = [
        gap
        for gap in gaps(manifest)
        if gap.spoils_worst_case
        and gap.dataset in ("", dataset)
        and gap.threat in (NO_THREAT, *threats)
    ]
    reasons, eligible = {}, []
    for name, seeds in contenders.items():
        models = [model for records in seeds for model in records if model.entry.threat in threats]
        model_gaps = [gap for gap in relevant_gaps if manifest.without_seed(gap.model) == name]
        if not models or any(not gap.attack for gap in model_gaps):
            reasons[name] = "one of its seeds failed" if models else "it failed"
        elif lacking := [*model_gaps, *(gap for model in models for gap in model.gaps)]:
            attacks = short_list(dict.fromkeys(gap.attack for gap in lacking))
            reasons[name] = f"it lacks the results of {attacks}, so it was attacked less"
        elif not all(model.has_worst_case for model in models):
            reasons[name] = NOT_ATTACKED
        else:
            reasons[name] = next(filter(None, map(why_degenerate, models)), "")
        if not reasons[name]:
            eligible += models
    reference = {model.entry.threat: model for model in eligible}
    if any(why_not_alike(reference[model.entry.threat], model) for model in eligible):
        return {name: reason or DIFFERENT_SIZES for name, reason in reasons.items()}
    return reasons | _why_attacked_less(eligible, manifest)


def _why_attacked_less(models: Sequence[ModelRecords], manifest: Manifest) -> dict[str, str]:
    """Return a reason for each model that met a weaker attacker, and so would look too good."""
    reasons = {}
    for threat in dict.fromkeys(model.entry.threat for model in models):
        compared = [model for model in models if model.entry.threat == threat]
        attackers = strengths(compared)
        for model, strength in zip(compared, attackers, strict=True):
            if strength < max(attackers):
                reasons[manifest.without_seed(model.entry.model)] = (
                    f"it was attacked only {strength}, and another model {max(attackers)}, so the "
                    "attacks were of unequal strength"
                )
    return reasons
