"""Checks of what the model did during the run: its outputs, its gradients and its classes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy

from harness.analysis.findings.case import Case, clearly_above
from harness.analysis.statistics import wilson
from harness.records.columns import Records
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import Array, signal_column
from harness.records.unit_records import UnitRecords

# These limits are our choice. Lower ones would raise findings by chance on small samples.
_FEWEST_IMAGES_OF_A_MOVED_CLASS = 3
_FEWEST_IMAGES_OF_OTHER_CLASSES = 2
_SINGLE_SCORE = (
    " A single score is read as a probability if it lies in [0, 1], and else as a logit, which "
    "means the second class when it is above 0."
)


def nan_gradients(case: Case) -> Iterator[str]:
    for attack in case.model.attacks:
        observed = case.model.entry.attacks[attack].observed
        if observed.nan_gradients:
            yield (
                f"Under {attack}, {observed.nan_gradients:,} of {observed.gradients:,} gradients "
                "contained NaN, which attacks read as zero."
            )


def zero_gradients(case: Case) -> Iterator[str]:
    for attack in case.model.attacks:
        observed = case.model.entry.attacks[attack].observed
        if observed.has_zero_gradients(len(case.model.clean)):
            yield (
                f"Under {attack}, the gradient was zero on {observed.zero_gradients:,} images, so "
                "the attack could do nothing there."
            )
        elif observed.has_stalls:
            yield (
                f"Under {attack}, {observed.stalled_gradients:,} of {observed.gradients:,} "
                "gradients were zero on images that were still unbroken, so the attack "
                "stalled there."
            )


def nan_outputs(case: Case) -> Iterator[str]:
    if case.model.entry.diagnosis.offers != "labels":
        yield from _without_a_class(case.model, "returned NaN, or overflowed,")


def unknown_labels(case: Case) -> Iterator[str]:
    if case.model.entry.diagnosis.offers == "labels":
        yield from _without_a_class(case.model, "gave a label that is no class of the data")


def _without_a_class(model: ModelRecords, fault: str) -> Iterator[str]:
    for where, records in _every_pass(model):
        if count := int((np.asarray(records["prediction"]) < 0).sum()):
            yield f"The model {fault} for {count:,} images {where}. They count as wrong."


def nan_signals(case: Case) -> Iterator[str]:
    for where, records in _every_pass(case.model):
        for signal in case.model.entry.signals:
            has_class = np.asarray(records["prediction"]) >= 0
            if count := int((np.isnan(records[signal_column(signal)]) & has_class).sum()):
                yield (
                    f"The signal {signal} is NaN for {count:,} images {where}. They count as "
                    "flagged."
                )


def _every_pass(model: ModelRecords) -> Iterator[tuple[str, Records]]:
    yield "with no attack", model.clean
    yield from ((f"under {attack}", model.records(attack)) for attack in model.attacks)


def other_input_fits_better(case: Case) -> Iterator[str]:
    if case.model.entry.fits_better:
        yield case.model.entry.fits_better


def near_chance(case: Case) -> Iterator[str]:
    model = case.model
    if not isinstance(model, UnitRecords):
        yield from describe_near_chance(is_correct(model.clean), len(model.entry.class_names))
    elif reason := why_degenerate(model):
        yield f"The model's robustness means little, as {reason}."


def one_answer(case: Case) -> Iterator[str]:
    """Report a constant model, which `near_chance` misses where one class is by far the largest."""
    clean, names = case.model.clean, case.model.entry.class_names
    if predicts_one_class(case.model):
        hint = _SINGLE_SCORE if len(names) == 2 else ""
        yield (
            f"The model predicts '{names[clean['prediction'].iloc[0]]}' for all {len(clean):,} "
            f"clean images, though {(~is_correct(clean)).sum():,} are of another class, so its "
            f"robustness means little.{hint}"
        )


def why_degenerate(model: ModelRecords) -> str:
    """Return why this model only looks robust, since no attack can make it worse, or ""."""
    if isinstance(model, UnitRecords):
        return model.scoring.why_degenerate(model.clean_verdicts)
    correct = is_correct(model.clean)
    if any(describe_near_chance(correct, len(model.entry.class_names))):
        return f"its clean accuracy of {correct.mean():.1%} is near chance"
    return "it predicts the same class for every image" if predicts_one_class(model) else ""


def predicts_one_class(model: ModelRecords) -> bool:
    classes, wrong = model.clean["prediction"].unique(), (~is_correct(model.clean)).sum()
    return bool(len(classes) == 1 and classes[0] >= 0 and wrong >= _FEWEST_IMAGES_OF_OTHER_CLASSES)


def describe_near_chance(correct: Array, classes: int) -> Iterator[str]:
    """Yield a sentence if clean accuracy is near chance, on enough images to tell."""
    accuracy, chance = correct.mean(), 1 / classes
    _, upper_end = wilson(int(correct.sum()), len(correct))
    if accuracy < chance + 0.15 * (1 - chance) and upper_end < 0.9:
        yield (
            f"Clean accuracy is {accuracy:.1%}, near the {chance:.1%} of guessing, so its "
            "robustness means little."
        )


def class_order(case: Case) -> Iterator[str]:
    """Report predictions that would fit the labels far better with the classes reordered."""
    model = case.model
    labels, predictions = model.clean["label"].to_numpy(), model.clean["prediction"].to_numpy()
    names, correct = model.dataset.class_names, is_correct(model.clean)
    if all(name.isdecimal() for name in names) and labels.max() < len(names):
        orders = {"text": sorted(names), "number": sorted(names, key=int)}
        for order, ordered in orders.items():
            position = {name: i for i, name in enumerate(ordered)}
            fits = np.array([position[name] for name in names])[labels] == predictions
            if clearly_above(fits, correct):
                how = " (0, 1, 10, 2, as ImageFolder sorts them)" if order == "text" else ""
                yield (
                    f"Clean accuracy is {correct.mean():.1%}, but {fits.mean():.1%} with the "
                    f"classes in {order} order{how}, which --class-order {order} gives to folders "
                    "and lists."
                )
    moved = _consistent_moves(labels, predictions)
    # An order gives each output to one class, so a class whose output was taken fits nowhere.
    was_displaced = np.isin(labels, [*moved.values()]) & ~np.isin(labels, [*moved])
    outputs = np.array([moved.get(label, label) for label in labels.tolist()])
    fits = (outputs == predictions) & ~was_displaced
    if len(moved) > 1 and fits.mean() > correct.mean() + 0.1 and clearly_above(fits, correct):
        label, answer = (model.entry.class_names[i] for i in next(iter(moved.items())))
        yield (
            f"Clean accuracy is {correct.mean():.1%}, but {fits.mean():.1%} with {len(moved)} "
            f"classes moved: for example, images of '{label}' are predicted as '{answer}'."
        )


def _consistent_moves(labels: Array, predictions: Array) -> dict[int, int]:
    """Map each class to the other class that most of its images are given, one to one."""
    table = pd.crosstab(labels, predictions).drop(columns=-1, errors="ignore")
    counts = table.to_numpy()
    fewest = np.maximum(_FEWEST_IMAGES_OF_A_MOVED_CLASS, 0.7 * counts.sum(1, keepdims=True))
    is_move = (counts >= fewest) & np.not_equal.outer(table.index.values, table.columns.values)
    if not is_move.any():  # This spares most runs the slow import of SciPy's solvers.
        return {}
    rows, columns = scipy.optimize.linear_sum_assignment(counts, maximize=True)
    return {
        int(table.index[row]): int(table.columns[column])
        for row, column in zip(rows, columns, strict=True)
        if is_move[row, column]
    }
