"""Findings from how the attacks fared, alone and against each other."""

from collections.abc import Iterator

import numpy as np

from harness.analysis.findings import Finding, clearly_above
from harness.analysis.findings.model import nan_outputs
from harness.analysis.units import Units
from harness.records.model_records import TELLING_SHARE, ModelRecords

_WHITE_BOX = ("one-step", "iterative")
_LATE_SHARE = 0.02


def from_one_attack(model: ModelRecords, attack: str, units: Units) -> Iterator[Finding]:
    records = model.records(attack)
    if repaired := int(records["repaired"].sum()):
        yield Finding(
            "over-budget",
            "warning",
            f"{attack} proposed {repaired:,} images that were NaN, out of range or over budget. "
            "They were projected back before being judged. Fix the attack.",
        )
    late = records["late"]
    if late.any() and model.entry.attacks[attack].family != "adaptive":
        # Images that another attack breaks anyway cannot move the worst case.
        late = late & model.survivors([name for name in model.attacks if name != attack])
    late = late.sum(1)
    if late.max() > max(_LATE_SHARE * len(model.clean), 2):
        yield Finding(
            "not-converged",
            "warning",
            f"At ε = {units.short(model.budgets[late.argmax()])}, {late.max():,} images fell "
            f"only in the last fifth of a run of {attack}, so a longer one would break more. "
            "Raise its steps or queries, as in pgd:steps=200.",
        )
    yield from nan_outputs(model, records, f"under {attack}")
    if model.entry.attacks[attack].family in _WHITE_BOX:
        yield from _rise(model, attack, units)


def _rise(model: ModelRecords, attack: str, units: Units) -> Iterator[Finding]:
    correct = model.correct(attack)
    accuracy, chance = correct.mean(1), 1 / len(model.entry.class_names)
    # Large budgets turn images into noise, and guessing brings accuracy back up to chance.
    rise = (accuracy - np.minimum.accumulate(accuracy)) * (accuracy > 1.5 * chance)
    high = int(rise.argmax())
    low = int(accuracy[: high + 1].argmin())
    if clearly_above(correct[high], correct[low]):
        yield Finding(
            "accuracy-rises",
            "warning",
            f"Under {attack}, accuracy rises from {accuracy[low]:.1%} at ε = "
            f"{units.short(model.budgets[low])} to {accuracy[high]:.1%} at "
            f"{units.short(model.budgets[high])}. More budget cannot help a model, so the "
            "attack is failing there. Read the worst case, with --preset standard.",
        )


def from_accuracy(model: ModelRecords, units: Units) -> Iterator[Finding]:
    iterative = model.of_family("iterative")
    white_box = model.of_family(*_WHITE_BOX)
    for attack in model.of_family("transfer", "noise", "query", "one-step"):
        family = model.entry.attacks[attack].family
        # A long search may fairly beat a single step, so it is held against iterative attacks.
        rivals = iterative if family in ("one-step", "query") else white_box
        if not rivals:
            continue
        strong, weak = model.survivors(rivals), model.survivors([attack])
        at = int((strong.mean(1) - weak.mean(1)).argmax())
        if clearly_above(strong[at], weak[at]):
            code = "one-step-beats-many" if family == "one-step" else "black-box-beats-white-box"
            yield Finding(
                code,
                "warning",
                f"At ε = {units.short(model.budgets[at])}, {attack} leaves "
                f"{weak[at].mean():.1%} correct, but the better informed {' + '.join(rivals)} "
                f"leaves {strong[at].mean():.1%}. The model's gradients mislead. Read the "
                "worst case, with --preset standard.",
            )
    yield from _flat_near_images(model, units)
    yield from _queries_break_more(model, units)
    if model.attacks and not iterative:
        yield Finding(
            "upper-bound",
            "info",
            "No built-in iterative white-box attack was run, so the accuracy under attack is only "
            "an upper bound, and often a loose one. --preset standard gives a figure to rely on.",
        )


def _flat_near_images(model: ModelRecords, units: Units) -> Iterator[Finding]:
    inside, outside = model.named("pgd", "apgd"), model.named("fab")
    if not (inside and outside):
        return
    held, free = model.survivors(inside), model.survivors(outside)
    at = int((held.mean(1) - free.mean(1)).argmax())
    if clearly_above(held[at], free[at]):
        yield Finding(
            "flat-near-images",
            "warning",
            f"At ε = {units.short(model.budgets[at])}, {' + '.join(inside)} leaves "
            f"{held[at].mean():.1%} correct, but {' + '.join(outside)}, which searches from "
            f"outside the budget, leaves {free[at].mean():.1%}. The gradients near the images "
            "mislead. Read the worst case; fab:exhaustive=true may lower it further.",
        )


def _queries_break_more(model: ModelRecords, units: Units) -> Iterator[Finding]:
    queries = model.of_family("query")
    # The verdicts on a random model differ between attacks by chance.
    if not (queries and model.of_family("iterative")) or model.entry.diagnosis.random:
        return
    broken = model.broken_only_by(queries).sum(1)
    if broken.max() > max(TELLING_SHARE * len(model.clean), 1):
        yield Finding(
            "queries-break-more",
            "warning",
            f"At ε = {units.short(model.budgets[broken.argmax()])}, {' + '.join(queries)} broke "
            f"{broken.max():,} of {len(model.clean):,} images that no other attack did. The "
            "gradients mislead on some images, so more queries may lower the worst case further.",
        )
