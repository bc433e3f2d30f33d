"""Paired differences between models or runs, on the same images."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import combinations, product

import numpy as np
import pandas as pd

from harness.analysis.statistics import paired
from harness.analysis.strength import query_limit, strengths
from harness.analysis.tables.accuracy import Row
from harness.analysis.tables.across_threats import (
    complete_groups,
    group_correct,
    union_correct,
    union_members,
)
from harness.config.settings import RANDOM_TARGET, flag, stored_surrogates
from harness.core.errors import InputError, short_list
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.manifest import DatasetEntry, Manifest
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.opening import open_all_records
from harness.records.schema import CLEAN, UNION, WORST_CASE, Array

RecordsByThreat = Sequence[ModelRecords]
"""The records of one model on one data set, with an item for each threat."""
READING_OPTIONS = (
    "image_size",
    "channels",
    "white_level",
    "layout",
    "class_order",
    "label_column",
    "split_column",
    "ignore_value",
)
"""These options change the pixels or labels that are read from the same files."""


def compare(folders: Sequence[RunFolder]) -> tuple[pd.DataFrame, list[str]]:
    """Compare each pair of one run's models, or each later run with the first.

    Returns:
        The table of differences, and sentences on what is left out or may mislead.
    """
    first = group_by_model(open_all_records(folders[0]))
    pairs = list(combinations(first, 2)) if len(folders) == 1 else []
    for folder in folders[1:]:
        require_comparable(folders[0], folder)
        crossed = product(first, group_by_model(open_all_records(folder)))
        # A model that failed in one run keeps its name there, and is paired with no other model.
        shared = set(folders[0].manifest().models) & set(folder.manifest().models)
        pairs += [(old, new) for old, new in crossed if old[0].names == new[0].names or not shared]
    rows: list[Row] = []
    caveats = [f"In {run.path}, {gap.message}" for run in folders for gap in gaps(run.manifest())]
    for olds, news in pairs:
        if olds[0].dataset.hash == news[0].dataset.hash:
            rows += differences(olds, news)
            for old, new in pair_by_threat(olds, news):
                caveats += _caveats(old, new)
    if not rows:
        nothing = "There is nothing to compare. Give two runs, or one with two models."
        raise InputError(" ".join([nothing, *filter(None, caveats)]))
    for folder in folders:
        caveats += [
            release_caveat(folders[0].manifest(), folder.manifest()),
            folder.outdated_warning(),
        ]
    return pd.DataFrame(rows), list(dict.fromkeys(filter(None, caveats)))


def pair_by_threat(
    olds: RecordsByThreat, news: RecordsByThreat
) -> list[tuple[ModelRecords, ModelRecords]]:
    return [(old, new) for old in olds for new in news if old.entry.threat == new.entry.threat]


def _caveats(old: ModelRecords, new: ModelRecords) -> Iterator[str]:
    if old.is_targeted:
        target = "a random class"
        if old.folder.manifest().target != RANDOM_TARGET:
            target = " and ".join(dict.fromkeys([old.target_name, new.target_name]))
        yield f"The attacks aim at {target}. These are accuracies, and not targeted success rates."
    yield why_not_alike(old, new)
    yield unequal_attacks_caveat(old, new)
    yield from (why_not_paired(old, new, attack) for attack in old.scored_attacks)
    if old.gaps or new.gaps:
        yield (
            "A result that is incomplete has no worst case, so it is compared under the attacks "
            "that both sides finished."
        )


def why_not_alike(one: ModelRecords, other: ModelRecords) -> str:
    """Return a sentence if the models' image sizes make one ε a different threat to each."""
    shapes = one.entry.shape, other.entry.shape
    if None in shapes or shapes[0] == shapes[1] or not one.threat.depends_on_size:
        return ""
    first, second = (
        f"{o.entry.model} {'×'.join(map(str, o.entry.shape or ()))}" for o in (one, other)
    )
    return (
        f"The models see images of different sizes ({first}, {second}). The same "
        f"{one.threat.group or one.threat.label} budget is a different threat to each, so they are "
        "not compared under attack."
    )


def unequal_attacks_caveat(one: ModelRecords, other: ModelRecords) -> str:
    """Return a sentence if attacks that only one side faced lowered its worst case."""
    if not (one.has_worst_case and other.has_worst_case):
        return ""
    sentences = []
    for model, counterpart in ((one, other), (other, one)):
        extra = [name for name in model.attacks if name not in counterpart.attacks]
        others = [name for name in model.attacks if name not in extra]
        lost = model.left_by(others).sum(1) - model.left_by(model.attacks).sum(1)
        if extra and (broken := int(lost.max())) > 0:
            total = len(model.clean) if model.unit_counts is None else model.unit_counts.sum()
            sentences.append(
                f"Only {model.entry.model} in {model.folder.path} faced {short_list(extra)}, which "
                f"lowered its worst case by up to {broken:,} of {total:,} {model.scoring.unit}s."
            )
    return " ".join(sentences)


def why_not_paired(one: ModelRecords, other: ModelRecords, attack: str) -> str:
    """Return a sentence if this attack's row measures something different on each side."""
    if attack not in one.scored_attacks or attack not in other.scored_attacks:
        return ""
    if attack == WORST_CASE:
        return _why_unequal_strength(one, other)
    first, second = one.earlier_attacks(attack), other.earlier_attacks(attack)
    if (first is None) != (second is None):
        return (
            f"{attack} is not compared: its row is cumulative on one side, and is of that attack "
            "alone on the other."
        )
    if set(first or ()) != set(second or ()):
        return f"{attack} is not compared: its row is cumulative, after other attacks on each side."
    if len({query_limit(model, [*(first or ()), attack]) for model in (one, other)}) > 1:
        return f"{attack} is not compared: --max-queries limited it differently on each side."
    return ""


def _why_unequal_strength(one: ModelRecords, other: ModelRecords) -> str:
    first, second = strengths([one, other])
    if first == second:
        return ""
    names = [f"{m.entry.model} in {m.folder.path}" for m in (one, other)]
    if one.folder.path == other.folder.path:
        names = [one.entry.model, other.entry.model]
    return (
        f"The worst cases are of unequal strength, and are not compared: {names[0]} was attacked "
        f"{first}, and {names[1]} {second}."
    )


def differences(olds: RecordsByThreat, news: RecordsByThreat) -> Iterator[Row]:
    """Yield the paired differences. `difference` is the new accuracy minus the old one."""
    units = olds[0].unit_counts
    counts = {"n": len(olds[0].clean)}
    if units is not None:
        counts = {"n": int(units.sum()), "images": len(units)}

    def row(attack: str, threat: str | None, eps: float | None, before: Array, after: Array) -> Row:
        test = paired(after, before, units)
        return {
            "dataset": olds[0].dataset.name,
            "first_run": str(olds[0].folder.path),
            "first": olds[0].entry.model,
            "second_run": str(news[0].folder.path),
            "second": news[0].entry.model,
            "attack": attack,
            "threat": threat,
            "eps": eps,
            "cumulative": False,
            **counts,
            "first_accuracy": float(olds[0].accuracy(before)),
            "second_accuracy": float(news[0].accuracy(after)),
            **asdict(test),
            # The test took the new model as its first argument, and the table has it second.
            "only_first": test.only_second,
            "only_second": test.only_first,
        }

    only_threat = olds[0].entry.threat if len(olds) == 1 else None
    yield row(CLEAN, only_threat, 0.0, olds[0].clean_correct, news[0].clean_correct)
    alike = [pair for pair in pair_by_threat(olds, news) if not why_not_alike(*pair)]
    for old, new in alike:
        attacks = old.scored_attacks if old.threat.adversarial else old.scored_attacks[-1:]
        for attack in attacks:
            if attack in new.scored_attacks and not why_not_paired(old, new, attack):
                before = dict(zip(old.budgets, old.correct(attack), strict=True))
                after = dict(zip(new.budgets, new.correct(attack), strict=True))
                mark = {"cumulative": old.is_cumulative(attack)}
                yield from (
                    row(attack, old.entry.threat, eps, before[eps], after[eps]) | mark
                    for eps in before
                    if eps and eps in after
                )
    for group, members in complete_groups(olds).items():
        if (others := complete_groups(news).get(group)) and not why_not_alike(
            members[0], others[0]
        ):
            shares = (group_correct(side).mean((0, 1)) for side in (members, others))
            yield row(WORST_CASE, group, None, *shares)
    joined = len(union_members([old for old, new in alike if not _why_unequal_strength(old, new)]))
    if joined and joined == len(union_members(olds)) == len(union_members(news)):
        yield row(WORST_CASE, UNION, None, union_correct(olds), union_correct(news))


def require_comparable(first: RunFolder, second: RunFolder) -> None:
    """Raise `InputError` unless both runs have the same images, threats, attacks and budgets."""
    problems = [*dict.fromkeys(_mismatches(first.finished_manifest(), second.finished_manifest()))]
    if not problems:
        olds, news = (
            [m[0] for m in group_by_model(open_all_records(run))] for run in (first, second)
        )
        for old in olds:
            same_data = (new for new in news if new.dataset.hash == old.dataset.hash)
            if any(not np.array_equal(old.clean["index"], new.clean["index"]) for new in same_data):
                problems = ["they evaluated different images (their --seed differs)"]
    if problems:
        raise InputError(
            f"{first.path} and {second.path} cannot be compared: {'; '.join(problems)}. Run both "
            "with the same data, --samples, attacks and budgets; a run's config.toml repeats it."
        )


def release_caveat(first: Manifest, second: Manifest) -> str:
    """Return a sentence if different releases made the two runs."""
    one, other = (manifest.versions["advharness"] for manifest in (first, second))
    if one == other:
        return ""
    return (
        f"The runs are from advharness {one} and {other}, so a difference may come from the "
        "attacks and not the model. Repeat the older run with its config.toml."
    )


def _preset(manifest: Manifest) -> str | None:
    """Return the preset that chose the attacks, or None if the user named them."""
    return None if manifest.settings.get("attacks") else manifest.preset


def _perturbations(manifest: Manifest) -> str:
    return "universal" if manifest.settings.get("universal") else "one for each image"


def _reading_mismatches(one: Manifest, other: Manifest) -> Iterator[str]:
    """Yield each option that may have made different data of the same files, with its fix."""

    def stated(manifest: Manifest, option: str) -> str:
        value = manifest.settings.get(option, "none")
        values = map(str, value if isinstance(value, list) else [value])
        # A size in the form NAME=N belongs to that model, and leaves the data as it is.
        return next((text for text in values if "=" not in text), "none")

    for option in READING_OPTIONS:
        if (first := stated(one, option)) != (second := stated(other, option)):
            fix = "give both the same"
            if option == "image_size":
                fix += ", or in both runs state it for the model alone, as --image-size NAME=N"
            yield f"they differ in {flag(option)} ({first} against {second}), so {fix}"


def _mismatches(one: Manifest, other: Manifest) -> Iterator[str]:
    def budgets(values: list[float]) -> str:
        return short_list(f"{eps:.4g}" for eps in values)

    def asked_for(data: DatasetEntry) -> list[float]:
        return [eps for eps in data.budgets if eps not in data.found_budgets]

    facts: list[tuple[object, ...]] = [
        ("the threats", *(short_list(sorted(m.threats), 30) for m in (one, other))),
        ("the targets", *(m.target or "none" for m in (one, other))),
        ("the perturbations", *(_perturbations(m) for m in (one, other))),
        (
            "the score thresholds",
            *(m.settings.get("score_threshold", "the model's own") for m in (one, other)),
        ),
        ("the units of ε", one.eps_units, other.eps_units),
        (
            "the surrogates",
            *(" + ".join(sorted(stored_surrogates(m.settings))) for m in (one, other)),
        ),
    ]
    # A preset may gain attacks in a later release, and a stored baseline must keep working.
    if _preset(one) is None or _preset(one) != _preset(other):
        attacks = (short_list(sorted(m.attacks), 20) or "none" for m in (one, other))
        facts.append(("the attacks", *attacks))
    ours, theirs = ({d.hash: d for d in manifest.datasets} for manifest in (one, other))
    if ours.keys() != theirs.keys():
        named = (
            short_list(f"{d.name} #{d.hash[:6]}" for d in side.values()) for side in (ours, theirs)
        )
        facts.append(("the data", *named))
        yield from _reading_mismatches(one, other)
    for key in ours.keys() & theirs.keys():
        facts.append(("the numbers of images", ours[key].evaluated, theirs[key].evaluated))
        for threat in (name for name in one.threats if name in other.threats):
            first = asked_for(one.dataset(ours[key].name, threat))
            second = asked_for(other.dataset(theirs[key].name, threat))
            if first != second:
                of = f" of {one.threats[threat].group or threat}" if len(one.threats) > 1 else ""
                yield f"the budgets{of} differ ({budgets(first)} against {budgets(second)})"
        if one.eps_units == "normalized":
            facts.append(("the standard deviations behind ε", ours[key].std, theirs[key].std))
    yield from (f"{what} differ ({a} against {b})" for what, a, b in facts if a != b)
