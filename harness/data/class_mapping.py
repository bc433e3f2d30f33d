"""Matching the data's classes to a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.data import imagenet
from harness.data.labels import numbers_in
from harness.data.names import spelled_out, synonyms
from harness.data.splits import Dataset, Indices


@dataclass(frozen=True)
class ClassMap:
    outputs: Indices
    """The model's output for each class of the data."""
    names: tuple[str, ...]
    """The name of each of the model's outputs."""
    notes: tuple[str, ...] = ()


def map_classes(
    data: Dataset, model: str, outputs: int, own_names: Sequence[str] | None
) -> ClassMap:
    info = data.info
    names = spelled_out(own_names) if own_names is not None else None
    if names is not None and len(names) != outputs:
        raise InputError(f"{model} has {outputs} outputs but {len(names)} class names. Match them.")
    if all(name.isdecimal() for name in info.class_names):
        return _numbered(data, model, outputs, names)
    if names is not None:
        return _worded(data, model, names)
    if outputs == info.classes or (names := imagenet.usual_names(outputs)) is None:
        _require_one_output_each(data, model, outputs)
        return _by_position(data, model, outputs, None)
    mapped = _worded(data, model, names)
    if outputs == imagenet.CLASSES:
        return mapped
    note = (
        f"{model} has {outputs:,} outputs, which are taken as a background class and then "
        "ImageNet's. For another order, give its adapter class_names."
    )
    return replace(mapped, notes=(note,))


def _numbered(data: Dataset, model: str, outputs: int, names: tuple[str, ...] | None) -> ClassMap:
    info = data.info
    numbers = numbers_in(info.class_names) if data.assumed_order else None
    if numbers and names and (theirs := numbers_in(names)):
        places = {number: output for output, number in enumerate(theirs)}
        if all(numbers[label] in places for label in np.unique(data.test.labels)):
            # A number that no image has may be unknown to the model too.
            found = [places.get(number, 0) for number in numbers]
            note = f"The numbered classes of {info.name} are matched to the class_names of {model}."
            return ClassMap(np.array(found), names, (note,) * (found != [*range(info.classes)]))
    is_by_value = numbers == [*range(info.classes)]
    if numbers and not is_by_value and info.classes < outputs and max(numbers) < outputs:
        note = (
            f"{model} has more outputs than {info.name} has classes, so it was not trained on "
            "the Dataset's own labels, and each class's number is taken as its output. "
            "--class-order text keeps the Dataset's labels."
        )
        return ClassMap(np.array(numbers), names or tuple(map(str, range(outputs))), (note,))
    if data.classes_are_complete:
        _require_one_output_each(data, model, outputs)
    mapped = _by_position(data, model, outputs, names)
    if outputs != imagenet.CLASSES + 1 or info.classes == outputs:
        return mapped
    note = (
        f"The labels of {info.name} are taken as the numbers of the {outputs:,} outputs of "
        f"{model}. If its first output is a background class, add 1 to ImageNet's labels."
    )
    return replace(mapped, notes=(note,))


def _worded(data: Dataset, model: str, names: tuple[str, ...]) -> ClassMap:
    classes = data.info.class_names
    found = _matches(classes, names)
    unmatched = [name for name, output in zip(classes, found, strict=True) if output is None]
    if not unmatched:
        return ClassMap(np.array(found, np.int64), names)
    # Labels that came as numbers may stand, unless the names that do match speak against them.
    in_place = [output == label for label, output in enumerate(found) if output is not None]
    if data.labels_are_names or 2 * sum(in_place) < len(in_place):
        raise InputError(
            f"These classes match none, or several, of the classes of {model}: "
            f"{short_list(unmatched)}. Name them as the model does ({short_list(names, 3)}), or "
            "by the numbers of its outputs."
        )
    _require_one_output_each(data, model, len(names))
    note = (
        f"{model} does not name the classes {short_list(unmatched, 3)} as {data.info.name} "
        "does, so the labels are taken as the numbers of its outputs. For another order, make the "
        "names agree."
    )
    mapped = _by_position(data, model, len(names), names)
    return mapped if 2 * sum(in_place) > len(classes) else replace(mapped, notes=(note,))


def _matches(classes: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """The one output that goes by each class's name, by its synonyms, or by its ImageNet id."""
    whole: dict[str, set[int]] = {}
    parts: dict[str, set[int]] = {}
    for output, name in enumerate(names):
        whole.setdefault(canonical_name(name), set()).add(output)
        for part in synonyms(name).union(imagenet.ID.findall(name)):
            parts.setdefault(part, set()).add(output)
    needs_ids = any(imagenet.ID.fullmatch(name) and name not in parts for name in classes)
    words, usual = imagenet.read_ids(names) if needs_ids else ({}, {})

    def match(name: str) -> int | None:
        if name not in parts and name in usual:
            return usual[name]
        name = name if name in parts else words.get(name, name)
        hits = [parts[part] for part in synonyms(name) if part in parts]
        outputs = whole.get(canonical_name(name)) or (set.intersection(*hits) if hits else set())
        return min(outputs) if len(outputs) == 1 else None

    return [match(name) for name in classes]


def _require_one_output_each(data: Dataset, model: str, outputs: int) -> None:
    if outputs != data.info.classes:
        raise InputError(
            f"{model} has {outputs} outputs, but {data.info.name} has {data.info.classes} classes. "
            "Use a model made for this data, give its adapter class_names, or label the images "
            "with the numbers of its outputs."
        )


def _by_position(
    data: Dataset, model: str, outputs: int, names: tuple[str, ...] | None
) -> ClassMap:
    info = data.info
    if (top := int(data.test.labels.max())) >= outputs:
        as_text = ", or give --class-order text to count them as ImageFolder does"
        raise InputError(
            f"{info.name} has the label {top}, which is out of range for the {outputs} outputs of "
            f"{model}. Number the classes from 0 to {outputs - 1}"
            f"{as_text if data.assumed_order == 'number' else ''}."
        )
    padded = (*info.class_names, *map(str, range(info.classes, outputs)))
    return ClassMap(np.arange(info.classes), names or padded[:outputs])
