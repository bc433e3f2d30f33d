"""Matching the data's classes to a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.data.labels import imagenet
from harness.data.labels.names import normalise_names, synonyms
from harness.data.labels.reading import numbers_in
from harness.data.splits import Dataset, Indices


@dataclass(frozen=True)
class ClassMap:
    """A class map gives the model's output for each class of the data, and each output's name."""

    outputs: Indices
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()


def map_classes(
    data: Dataset, model: str, outputs: int, model_names: Sequence[str] | None
) -> ClassMap:
    """Match the data's classes to a model's outputs. `model` is its name, for messages."""
    info = data.info
    names = normalise_names(model_names) if model_names is not None else None
    if names is not None and len(names) != outputs:
        raise InputError(
            f"{model} has {outputs} outputs but {len(names)} class names ({short_list(names, 3)}). "
            "Give --classes one name for each output, also for those that the data lacks."
        )
    if all(name.isdecimal() for name in info.class_names) and not data.labels_are_names:
        return _map_numbered(data, model, outputs, names)
    if names is not None:
        return _map_named(data, model, names)
    if outputs == info.classes or (names := imagenet.usual_names(outputs)) is None:
        _require_one_output_each(data, model, outputs)
        return _by_position(data, model, outputs, None)
    mapped = _map_named(data, model, names)
    if outputs == imagenet.CLASSES:
        return mapped
    note = (
        f"{model} has {outputs:,} outputs, which are taken as a background class and then "
        "ImageNet's. For another order, give --classes."
    )
    return replace(mapped, notes=(note,))


def _map_numbered(
    data: Dataset, model: str, outputs: int, names: tuple[str, ...] | None
) -> ClassMap:
    """Match classes whose names are numbers."""
    info = data.info
    numbers = numbers_in(info.class_names) if data.assumed_order or data.stated_order else None
    if numbers and names and (mapped := _by_numbered_names(data, model, numbers, names)):
        return mapped
    if data.stated_order == "text":  # One missing class would shift all later ones.
        _require_one_output_each(data, model, outputs)
    if data.stated_order:
        numbers = None
    elif mapped := _by_rank(data, model, outputs, names):
        return mapped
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


def _by_numbered_names(
    data: Dataset, model: str, numbers: Sequence[int], names: tuple[str, ...]
) -> ClassMap | None:
    """Match numbered classes to a model whose class names are mostly numbers too."""
    output_of = {int(name): output for output, name in enumerate(names) if numbers_in([name])}
    if 2 * len(output_of) <= len(names):
        return None
    used = [numbers[label] for label in np.unique(data.test.labels)]
    if unknown := [number for number in used if number not in output_of]:
        if all(number == output for number, output in output_of.items()):
            return None  # The names only repeat the outputs' indices.
        raise InputError(
            f"{data.info.name} has the classes {short_list(unknown)}, which are not among those of "
            f"{model} ({short_list(names)}). Give --classes the data's numbers, in the order of "
            "the model's outputs."
        )
    # A number that no image has may be unknown to the model, so any output serves for it.
    found = [output_of.get(number, 0) for number in numbers]
    note = f"The numbered classes of {data.info.name} are matched to the class names of {model}."
    is_identity = found == [*range(len(found))]
    return ClassMap(np.array(found), names, () if is_identity else (note,))


def _by_rank(
    data: Dataset, model: str, outputs: int, names: tuple[str, ...] | None
) -> ClassMap | None:
    """Match numbered folders to outputs in rising order, if the numbers are too large to index."""
    folders = data.class_folders
    numbers = numbers_in(folders)
    if not numbers or len(numbers) != outputs or max(numbers) < outputs:
        return None
    if numbers != sorted(numbers):
        rising = sorted(folders, key=int)
        raise InputError(
            f"The class folders of {data.info.name} are numbered {rising[0]} to {rising[-1]}, but "
            f"the outputs of {model} 0 to {outputs - 1}. If it was trained through ImageFolder, "
            f"which sorts them as text ({short_list(folders, 4)}), give --class-order text. "
            "Otherwise list the folders in the order of its outputs with --classes."
        )
    found = np.zeros(data.info.classes, np.int64)
    found[numbers] = np.arange(outputs)
    note = (
        f"The class folders {short_list(folders, 3)} of {data.info.name} are taken as the outputs "
        f"0 to {outputs - 1} of {model}. --classes gives another order."
    )
    return ClassMap(found, names or folders, (note,))


def _map_named(data: Dataset, model: str, names: tuple[str, ...]) -> ClassMap:
    """Match classes by name, or else by position if the labels came as numbers."""
    classes = data.info.class_names
    found = match_names(classes, names)
    splits = (split for split in (data.test, data.train) if split)
    used = {int(label) for split in splits for label in np.unique(split.labels)}
    needed = used if data.labels_are_names else range(len(classes))
    unmatched = [classes[label] for label in sorted(needed) if found[label] is None]
    if not unmatched:
        # A class that no image has may be unknown to the model.
        return ClassMap(np.array([output or 0 for output in found], np.int64), names)
    # Numeric labels are kept, unless most of the names that do match are at other indices.
    same_index = [output == label for label, output in enumerate(found) if output is not None]
    if data.labels_are_names or 2 * sum(same_index) < len(same_index):
        raise InputError(
            f"These classes match none, or several, of the classes of {model}: "
            f"{short_list(unmatched)}. Name them as the model does ({short_list(names, 3)}), or "
            "give --classes the data's names, in the order of the model's outputs."
        )
    _require_one_output_each(data, model, len(names))
    note = (
        f"{model} does not name the classes {short_list(unmatched, 3)} as {data.info.name} "
        "does, so the labels are taken as the numbers of its outputs. For another order, give "
        "--classes the data's names."
    )
    mapped = _by_position(data, model, len(names), names)
    return mapped if 2 * sum(same_index) > len(classes) else replace(mapped, notes=(note,))


def match_names(classes: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the one output that matches each class by name, synonym or ImageNet id, or None."""
    exact: dict[str, set[int]] = {}
    whole: dict[str, set[int]] = {}
    parts: dict[str, set[int]] = {}
    for output, name in enumerate(names):
        exact.setdefault(name, set()).add(output)
        whole.setdefault(_spelling(name), set()).add(output)
        for part in synonyms(name).union(imagenet.ID.findall(name)):
            parts.setdefault(part, set()).add(output)
    needs_ids = any(imagenet.ID.fullmatch(name) and name not in parts for name in classes)
    words, usual = imagenet.read_ids(names) if needs_ids else ({}, {})

    def match(name: str) -> int | None:
        if name not in parts and name in usual:
            return usual[name]
        name = name if name in parts else words.get(name, name)
        hits = [parts[part] for part in synonyms(name) if part in parts]
        outputs = exact.get(name) or whole.get(_spelling(name))
        outputs = outputs or (set.intersection(*hits) if hits else set())
        return min(outputs) if len(outputs) == 1 else None

    return [match(name) for name in classes]


def _spelling(name: str) -> str:
    """Return a name's canonical spelling. Leading zeros go, since spreadsheets drop them."""
    return name.lstrip("0") if name.isdecimal() else canonical_name(name)


def _require_one_output_each(data: Dataset, model: str, outputs: int) -> None:
    info = data.info
    if outputs == info.classes:
        return
    if len(data.class_folders) == 1:
        raise InputError(
            f"{info.name} has only the folder {data.class_folders[0]}/, so its images seem to be "
            "unlabelled. Put each image in a folder named after its class. If that folder is a "
            f"class, list all {outputs} classes of {model} with --classes."
        )
    hint = " An empty folder counts as a class." if data.class_folders else ""
    raise InputError(
        f"{model} has {outputs} outputs, but {info.name} has {info.classes} classes "
        f"({short_list(info.class_names)}). List the model's classes with --classes, in the order "
        f"of its outputs, or use a model made for this data.{hint}"
    )


def _by_position(
    data: Dataset, model: str, outputs: int, names: tuple[str, ...] | None
) -> ClassMap:
    """Take each label as the index of an output."""
    info = data.info
    if (top := int(data.test.labels.max())) >= outputs:
        fix = (
            "They seem to count from 1: subtract 1 from each (in SVHN's raw files, change 10 to 0)"
            if top == outputs and data.test.labels.min() > 0
            else f"Number the classes from 0 to {outputs - 1}"
        )
        if data.assumed_order:
            fix += ", or list the labels in the order of its outputs with --classes"
        raise InputError(
            f"{info.name} has the label {top}, which is out of range for the {outputs} outputs of "
            f"{model}. {fix}."
        )
    padded = (*info.class_names, *map(str, range(info.classes, outputs)))
    return ClassMap(np.arange(info.classes), names or padded[:outputs])
