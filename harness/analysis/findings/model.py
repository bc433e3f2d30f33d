"""Findings about the model itself: its outputs, its gradients and its classes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from harness.analysis.findings import Finding, clearly_above
from harness.analysis.statistics import wilson
from harness.records.columns import Records
from harness.records.manifest import Diagnosis
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import Array, signal_column

_LARGE_SPREAD = 200
_WHERE_GRADIENTS_GO = "Look for no_grad, detach, rounding or a saturated softmax in forward."
_FEWEST_IMAGES_OF_A_MOVED_CLASS = 3


def from_diagnosis(seen: Diagnosis) -> Iterator[Finding]:
    of_probed = f"of {seen.probed} probed images"
    fallback = (
        "A run adds gradient-free attacks, but even its worst case may be too high. "
        * seen.lacks_gradients
    )
    if seen.gradient_error:
        yield Finding(
            "gradient-error",
            "warning",
            f"A backward pass through the model raised {seen.gradient_error.rstrip('.')}. Attacks "
            "that need a gradient fail until that is mended.",
        )
    if seen.zero_gradients > 0.05 * seen.probed:
        cause = f"The cause: {seen.no_derivative}" if seen.no_derivative else _WHERE_GRADIENTS_GO
        yield Finding(
            "zero-gradient",
            "warning",
            f"The gradient is zero or missing on {seen.zero_gradients} {of_probed}, so gradient "
            f"attacks do nothing there. That is not robustness. {fallback}{cause}",
        )
    if seen.coarse:
        yield Finding(
            "coarse-outputs",
            "warning",
            "The scores take only a few values, as votes or one-hot answers do, so no attack here "
            "can tell when it is getting closer. The true accuracy may be far below the worst "
            "case. Return the scores from before the decision.",
        )
    elif seen.saturated:
        yield Finding(
            "saturated-outputs",
            "warning",
            "The scores are saturated: many sit at the same ceiling, as behind a sigmoid for each "
            f"class. {fallback}Return the logits from before it.",
        )
    if seen.nan_gradients:
        yield Finding(
            "nan-gradient",
            "warning",
            f"The gradient holds NaN on {seen.nan_gradients} {of_probed}, and attacks read that as "
            f"zero. {fallback}Look for a root, logarithm or division at zero.",
        )
    if seen.gradients_mislead and not seen.lacks_gradients:
        yield Finding(
            "unbounded-survivors",
            "warning",
            f"With a budget that allows any image at all, PGD still left "
            f"{seen.unbounded_survivors} {of_probed} correct, so the gradients mislead. A "
            "worst case without square means little, and one with it may still be too high.",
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


def from_gradients_in_the_run(model: ModelRecords) -> Iterator[Finding]:
    """What the attacks met on images that the probe did not see."""
    for attack in model.attacks:
        seen = model.entry.attacks[attack].observed
        if seen.nan_gradients:
            yield Finding(
                "nan-gradient",
                "warning",
                f"Under {attack}, {seen.nan_gradients:,} of {seen.gradients:,} gradients held NaN, "
                "which attacks read as zero. Look for a root, logarithm or division at zero.",
            )
        if seen.has_zero_gradients(len(model.clean)):
            yield Finding(
                "zero-gradient",
                "warning",
                f"Under {attack}, the gradient was zero on {seen.zero_gradients:,} images, so the "
                f"attack could do nothing there. That is not robustness. {_WHERE_GRADIENTS_GO}",
            )


def nan_outputs(model: ModelRecords, records: Records, where: str) -> Iterator[Finding]:
    broken = np.asarray(records["prediction"]) < 0
    if broken.any():
        yield Finding(
            "nan-output",
            "warning",
            f"The model returned NaN for {broken.sum():,} images {where}. They count as wrong. "
            "Look for a division by zero or an overflow.",
        )
    for signal in model.entry.signals:
        if count := int((np.isnan(records[signal_column(signal)]) & ~broken).sum()):
            yield Finding(
                "nan-signal",
                "warning",
                f"The signal {signal} is NaN for {count:,} images {where}. They count as flagged. "
                "Make it finite.",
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


def class_order(model: ModelRecords) -> Iterator[Finding]:
    """Whether the answers would fit the labels far better with the classes in another order."""
    labels, answers = (model.clean[name].to_numpy() for name in ("label", "prediction"))
    names, correct = model.dataset.class_names, is_correct(model.clean)
    if all(name.isdecimal() for name in names) and labels.max() < len(names):
        orders = {"text": sorted(names), "number": sorted(names, key=int)}
        for order, spelled in orders.items():
            position = {name: at for at, name in enumerate(spelled)}
            fits = np.array([position[name] for name in names])[labels] == answers
            if clearly_above(fits, correct):
                how = " (0, 1, 10, 2, as ImageFolder sorts them)" * (order == "text")
                yield Finding(
                    "class-order",
                    "warning",
                    f"Clean accuracy is {correct.mean():.1%}, but {fits.mean():.1%} with the "
                    f"classes in {order} order{how}. For folders and lists, pass --class-order "
                    f"{order}; otherwise number the labels in that order.",
                )
                return
    moved = _consistent_moves(labels, answers)
    fits = np.array([moved.get(label, label) for label in labels.tolist()]) == answers
    if len(moved) > 1 and fits.mean() > correct.mean() + 0.1 and clearly_above(fits, correct):
        label, answer = (model.entry.class_names[at] for at in next(iter(moved.items())))
        yield Finding(
            "class-order",
            "warning",
            f"Clean accuracy is {correct.mean():.1%}, but {fits.mean():.1%} with {len(moved)} "
            f"classes moved: images of '{label}' get the answer '{answer}', for one. The model "
            "may number its classes otherwise. Give its adapter class_names, or relabel the data.",
        )


def _consistent_moves(labels: Array, answers: Array) -> dict[int, int]:
    """Classes of which most images get one other answer, with no answer taken twice."""
    table = pd.crosstab(labels, answers).drop(columns=-1, errors="ignore")
    counts = table.to_numpy()
    return {
        int(table.index[row]): int(table.columns[column])
        for row, column in zip(*linear_sum_assignment(counts, maximize=True), strict=True)
        if table.index[row] != table.columns[column]
        and counts[row, column] >= max(_FEWEST_IMAGES_OF_A_MOVED_CLASS, 0.7 * counts[row].sum())
    }
