"""Refusing a run whose predictions show that the labels are in another order than the outputs."""

import re
import shlex
from collections.abc import Iterator

import numpy as np
import scipy
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.data.splits import Indices
from harness.loading.input_spec.goodness_of_fit import p_of_fewer_errors
from harness.loading.loaded_model import LoadedModel

Mask = NDArray[np.bool_]

# All these values are our choice. The first three are strict, because a false alarm stops a run,
# while a wrong order that goes unnoticed still shows as a low clean accuracy.
_SIGNIFICANCE = 0.01
_LEAST_GAIN = 0.1
"""Another order must raise the accuracy by this much."""
_SHARE_ABOVE_GUESSING = 1 / 3
"""Another order must cover this share of the way from chance accuracy to 100%. Even an untrained
network covers a part of it."""
_MOST_CLASSES_TO_MATCH = 300
"""With more classes than the trial has images, the predictions cannot determine an order."""
_MOST_LISTED = 12
"""The most class names that a message shows."""


def require_class_order(
    loaded: LoadedModel, labels: Indices, predictions: Indices, correct: Mask
) -> None:
    """Refuse the run if another order makes clearly more images right than are `correct` now.

    `labels` are classes of the data, and `predictions` are outputs of the model.
    """
    class_count = max(len(np.unique(labels)), 2)
    floor = _SHARE_ABOVE_GUESSING + (1 - _SHARE_ABOVE_GUESSING) / class_count
    for hits, advice in _alternatives(loaded, labels, predictions):
        is_significant = p_of_fewer_errors(hits, correct) < _SIGNIFICANCE
        if is_significant and hits.mean() > max(correct.mean() + _LEAST_GAIN, floor):
            raise InputError(
                f"{loaded.name} gets {correct.mean():.0%} of {len(labels)} images of "
                f"{loaded.data.info.name} right, but {hits.mean():.0%} {advice}"
            )


def _alternatives(
    loaded: LoadedModel, labels: Indices, predictions: Indices
) -> Iterator[tuple[Mask, str]]:
    """Yield the images that each other order would make right, and advice on how to state it."""
    data = loaded.data
    if not (data.labels_are_names or data.class_folders):
        for shift, fix in ((-1, "count from 1. Subtract 1 from"), (1, "are 1 too low. Add 1 to")):
            hits = loaded.classes.outputs[labels] + shift == predictions
            if len(np.unique(labels[hits])) > 2:
                yield hits, f"if the labels {fix} each label."
    is_assumed = (data.labels_are_names or data.assumed_order) and not loaded.settings.class_order
    if is_assumed and loaded.built.adapter.class_names is None:
        yield from _orders_of_names(loaded, labels, predictions)


def _orders_of_names(
    loaded: LoadedModel, labels: Indices, predictions: Indices
) -> Iterator[tuple[Mask, str]]:
    """Try the names sorted as text, by value and naturally, and then the best matching."""
    names = loaded.data.info.class_names
    if all(name.isdecimal() for name in names):
        present = sorted(names[label] for label in np.unique(labels))
        text_order = {name: index for index, name in enumerate(present)}
        by_text = np.array([text_order.get(name, -1) for name in names])[labels] == predictions
        yield by_text, "in the order that ImageFolder gives. Give --class-order text."
        by_value = np.array([float(name) for name in names])[labels] == predictions
        yield by_value, "if each number is the model's output. Give --class-order number."
    folders = loaded.data.class_folders
    if len(loaded.classes.names) == len(folders) != len(names):
        # Numbered folders with a gap, such as 1 to 9, have labels that no folder stands for.
        positions = {int(name): index for index, name in enumerate(folders)}
        labels = np.array([positions[int(names[label])] for label in labels])
        names = folders
    if len(loaded.classes.names) != len(names):
        return
    outputs = np.argsort(sorted(range(len(names)), key=lambda index: _natural_key(names[index])))
    yield outputs[labels] == predictions, _advise_classes(names, outputs)
    if len(names) <= _MOST_CLASSES_TO_MATCH:
        # Two-fold cross-validation keeps a matching from being scored on its own images.
        is_even = np.arange(len(labels)) % 2 == 0
        hits = np.zeros(len(labels), bool)
        for fold in (is_even, ~is_even):
            outputs = _best_matching(labels[~fold], predictions[~fold], len(names))
            hits[fold] = outputs[labels[fold]] == predictions[fold]
        yield hits, _advise_classes(names, _best_matching(labels, predictions, len(names)))


def _best_matching(labels: Indices, predictions: Indices, classes: int) -> Indices:
    """Return each class's output in the matching that makes the most images right."""
    counts = 0.5 * np.eye(classes)  # A tie keeps the present order.
    np.add.at(counts, (labels[predictions >= 0], predictions[predictions >= 0]), 1)
    return np.asarray(scipy.optimize.linear_sum_assignment(counts, maximize=True)[1])


def _natural_key(name: str) -> list[str]:
    """Return a sort key under which class2 comes before class10, and case is ignored."""
    parts = re.split(r"(\d+)", name.lower())
    return [part.zfill(40) if part.isdecimal() else part for part in parts]


def _advise_classes(names: tuple[str, ...], outputs: Indices) -> str:
    order = [names[label] for label in np.argsort(outputs)]
    more = " …" if len(order) > _MOST_LISTED else ""
    return (
        "with its classes in another order, and nothing records the order that it was trained "
        f"with. State it, as in --classes {shlex.join(order[:_MOST_LISTED])}{more}"
    )
