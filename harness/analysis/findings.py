"""Findings: what could make a result mislead, each saying what was seen and what to do."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.analysis.outcomes import Outcomes, is_correct
from harness.analysis.statistics import Array, paired, wilson
from harness.analysis.units import Units
from harness.records.manifest import Diagnosis
from harness.records.schema import BASELINES, WORST_CASE, signal_column

MASKING = (
    "zero-gradient",
    "nan-gradient",
    "unbounded-survivors",
    "black-box-beats-white-box",
    "one-step-beats-many",
    "accuracy-rises",
    "flat-near-images",
)
"""The codes that point to masked gradients."""
_WHITE_BOX = ("one-step", "iterative")
_GAP = 0.02
_LATE_SHARE = 0.02
_LARGE_SPREAD = 200


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str


def from_diagnosis(seen: Diagnosis) -> Iterator[Finding]:
    of_probed = f"of {seen.probed} probed images"
    fallback = (
        "A run adds gradient-free attacks; trust only its worst case. " * seen.hides_gradients
    )
    if seen.zero_gradients > 0.05 * seen.probed:
        yield Finding(
            "zero-gradient",
            "warning",
            f"The gradient is zero or missing on {seen.zero_gradients} {of_probed}, so gradient "
            f"attacks do nothing there. That is not robustness. {fallback}Look for no_grad, "
            "detach, rounding or a saturated softmax in forward.",
        )
    if seen.nan_gradients:
        yield Finding(
            "nan-gradient",
            "warning",
            f"The gradient holds NaN on {seen.nan_gradients} {of_probed}, and attacks read that as "
            f"zero. {fallback}Look for a root, logarithm or division at zero.",
        )
    if seen.masks_gradients and not seen.hides_gradients:
        yield Finding(
            "unbounded-survivors",
            "warning",
            f"With a budget that allows any image at all, PGD still left "
            f"{seen.unbounded_survivors} {of_probed} correct, so the gradients mislead. Trust "
            "only a worst case that includes square.",
        )
    if seen.output != "logits":
        yield Finding(
            seen.output,
            "warning" if seen.output == "probabilities" else "info",
            f"The model returns {seen.output}, not logits, so it was attacked through the "
            "log-probabilities. Return the scores before the softmax, which cannot saturate.",
        )
    elif seen.logit_spread > _LARGE_SPREAD:
        yield Finding(
            "large-logits",
            "info",
            f"The logits are very large (they span about {seen.logit_spread:,.0f}), which makes "
            "plain cross-entropy flat. The losses used here are not affected; distrust other "
            "tools' figures, and check for a temperature.",
        )
    if seen.random:
        yield Finding(
            "random-output",
            "warning",
            "The same image gives different outputs, so gradients and verdicts are averaged over "
            "several passes. If that is not intended, look for dropout or noise in eval mode.",
        )
    if seen.batch_dependent:
        yield Finding(
            "batch-dependent",
            "warning",
            "An image's output depends on the rest of its batch, so these results depend on "
            "--batch-size. Look for batch statistics or a reduction over the first axis.",
        )
    if seen.predict_differs:
        yield Finding(
            "predict-differs",
            "warning",
            "predict and forward give different logits, so attacks aim at one classifier and are "
            "judged on another. Make them agree.",
        )


def from_one_attack(outcomes: Outcomes, attack: str, units: Units) -> Iterator[Finding]:
    records = outcomes.records(attack)
    if repaired := int(records["repaired"].sum()):
        yield Finding(
            "over-budget",
            "warning",
            f"{attack} proposed {repaired:,} images that were NaN, out of range or over budget. "
            "They were projected back before being judged. Fix the attack.",
        )
    late = outcomes.grid(records["late"].to_numpy())
    if late.any() and outcomes.entry.attacks[attack].family != "adaptive":
        # Images that another attack breaks anyway cannot move the worst case.
        late = late & outcomes.survivors([name for name in outcomes.attacks if name != attack])
    late = late.sum(1)
    if late.max() > max(_LATE_SHARE * len(outcomes.clean), 2):
        yield Finding(
            "not-converged",
            "warning",
            f"At ε = {units.short(outcomes.budgets[late.argmax()])}, {late.max():,} images fell "
            f"only in the last fifth of a run of {attack}, so a longer one would break more. "
            "Raise its steps or queries, as in pgd:steps=200.",
        )
    yield from nan_outputs(outcomes, records, f"under {attack}")
    if outcomes.entry.attacks[attack].family in _WHITE_BOX:
        yield from _rise(outcomes, attack, units)


def nan_outputs(outcomes: Outcomes, records: pd.DataFrame, where: str) -> Iterator[Finding]:
    broken = records["prediction"] < 0
    if broken.any():
        yield Finding(
            "nan-output",
            "warning",
            f"The model returned NaN for {broken.sum():,} images {where}. They count as wrong. "
            "Look for a division by zero or an overflow.",
        )
    for signal in outcomes.entry.signals:
        if count := int((records[signal_column(signal)].isna() & ~broken).sum()):
            yield Finding(
                "nan-signal",
                "warning",
                f"The signal {signal} is NaN for {count:,} images {where}. They count as flagged. "
                "Make it finite.",
            )


def _rise(outcomes: Outcomes, attack: str, units: Units) -> Iterator[Finding]:
    correct = outcomes.correct(attack)
    accuracy, chance = correct.mean(1), 1 / len(outcomes.entry.class_names)
    # Large budgets turn images into noise, and guessing brings accuracy back up to chance.
    rise = (accuracy - np.minimum.accumulate(accuracy)) * (accuracy > 1.5 * chance)
    high = int(rise.argmax())
    low = int(accuracy[: high + 1].argmin())
    if _clearly_above(correct[high], correct[low]):
        yield Finding(
            "accuracy-rises",
            "warning",
            f"Under {attack}, accuracy rises from {accuracy[low]:.1%} at ε = "
            f"{units.short(outcomes.budgets[low])} to {accuracy[high]:.1%} at "
            f"{units.short(outcomes.budgets[high])}. More budget cannot help a model, so the "
            "attack is failing there. Read the worst case, with --preset standard.",
        )


def near_chance(clean: Array, classes: int) -> Iterator[Finding]:
    chance = 1 / classes
    if (
        clean.mean() < chance + 0.15 * (1 - chance)
        and wilson(int(clean.sum()), len(clean))[1] < 0.9
    ):
        yield Finding(
            "near-chance",
            "warning",
            f"Clean accuracy is {clean.mean():.1%}, near the {chance:.1%} of guessing, so its "
            "robustness means little. Likely causes: the model lacks its own normalisation (images "
            "arrive in [0, 1]), its class order differs from the data's, or it has no weights.",
        )


def from_accuracy(outcomes: Outcomes, units: Units) -> Iterator[Finding]:
    yield from near_chance(is_correct(outcomes.clean), len(outcomes.entry.class_names))
    iterative = outcomes.of_family("iterative")
    white_box = outcomes.of_family(*_WHITE_BOX)
    for attack in outcomes.of_family("transfer", "noise", "query", "one-step"):
        family = outcomes.entry.attacks[attack].family
        # A long search may fairly beat a single step, so it is held against iterative attacks.
        rivals = iterative if family in ("one-step", "query") else white_box
        if not rivals:
            continue
        strong, weak = outcomes.survivors(rivals), outcomes.survivors([attack])
        at = int((strong.mean(1) - weak.mean(1)).argmax())
        if _clearly_above(strong[at], weak[at]):
            code = "one-step-beats-many" if family == "one-step" else "black-box-beats-white-box"
            yield Finding(
                code,
                "warning",
                f"At ε = {units.short(outcomes.budgets[at])}, {attack} leaves "
                f"{weak[at].mean():.1%} correct, but the better informed {' + '.join(rivals)} "
                f"leaves {strong[at].mean():.1%}. The model's gradients mislead. Read the "
                "worst case, with --preset standard.",
            )
    yield from _flat_near_images(outcomes, units)
    if not iterative:
        yield Finding(
            "upper-bound",
            "info",
            "No built-in iterative white-box attack was run, so the accuracy under attack is only "
            "an upper bound, and often a loose one. --preset standard gives a figure to rely on.",
        )


def _flat_near_images(outcomes: Outcomes, units: Units) -> Iterator[Finding]:
    inside, outside = outcomes.named("pgd", "apgd"), outcomes.named("fab")
    if not (inside and outside):
        return
    held, free = outcomes.survivors(inside), outcomes.survivors(outside)
    at = int((held.mean(1) - free.mean(1)).argmax())
    if _clearly_above(held[at], free[at]):
        yield Finding(
            "flat-near-images",
            "warning",
            f"At ε = {units.short(outcomes.budgets[at])}, {' + '.join(inside)} leaves "
            f"{held[at].mean():.1%} correct, but {' + '.join(outside)}, which searches from "
            f"outside the budget, leaves {free[at].mean():.1%}. The gradients near the images "
            "mislead. Read the worst case; fab:exhaustive=true may lower it further.",
        )


def from_detection(outcomes: Outcomes, rows: pd.DataFrame, units: Units) -> Iterator[Finding]:
    if rows.empty or not outcomes.entry.signals:
        return
    adaptive = outcomes.of_family("adaptive")
    pooled = rows[
        rows["eps"].isna() & ~rows["attack"].isin([*adaptive, *outcomes.of_family("noise")])
    ]
    means = pooled.groupby("signal")["auc"].mean()
    for signal in outcomes.entry.signals:
        if (
            len(means)
            and means[signal] <= means[best := max(BASELINES, key=lambda b: means[b])] + 0.005
        ):
            yield Finding(
                "weak-detector",
                "info",
                f"The signal {signal} (mean AUC {means[signal]:.3f} over the attacks) does no "
                f"better than the baseline {best} ({means[best]:.3f}), which any classifier has "
                "for free. Do not count it as a defence on this evidence.",
            )
        if adaptive and signal in outcomes.entry.diagnosis.flat_signals:
            yield Finding(
                "flat-signal",
                "warning",
                f"The signal {signal} has no gradient, so the adaptive attack could not aim at it "
                "and its figures flatter it. Compute it with differentiable operations.",
            )
        worst = rows[(rows["attack"] == WORST_CASE) & (rows["signal"] == signal)]
        beaten = worst[worst["wrong_and_unflagged"].astype(float) > 0.5]
        if adaptive and len(beaten):
            first = beaten.iloc[0]
            yield Finding(
                "detector-evaded",
                "info",
                f"At ε = {units.short(first['eps'])}, an attacker who knows the signal {signal} "
                f"gets {first['wrong_and_unflagged']:.1%} of images wrong and unflagged. Do not "
                "rely on it at that budget.",
            )
    if not adaptive:
        yield Finding(
            "detector-unchallenged",
            "info",
            "No attack aimed at the detector, so its figures hold only for an attacker who ignores "
            "it. --preset standard adds the adaptive attack.",
        )


def _clearly_above(first: Array, second: Array) -> bool:
    gap = paired(first, second)
    return gap.difference > _GAP and gap.p < 0.01
