"""Matching the data's classes to a model's outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.errors import InputError, some
from harness.core.extras import import_extra
from harness.core.registry import plain
from harness.data.splits import Dataset, Indices

_IMAGENET_CLASSES = 1000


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
    names = tuple(map(str, own_names)) if own_names is not None else None
    if names is not None and len(names) != outputs:
        raise InputError(f"{model} has {outputs} outputs but {len(names)} class names. Match them.")
    worded = not all(name.isdecimal() for name in info.class_names)
    if worded and names is None and outputs == _IMAGENET_CLASSES != info.classes:
        names = _imagenet_names()
    if worded and names is not None:
        try:
            return ClassMap(_by_name(info.class_names, names, model), names)
        except InputError:
            if data.labels_are_names:  # otherwise they are numbers, and the names only captions
                raise
    if (worded or data.classes_are_complete) and outputs != info.classes:
        raise InputError(
            f"{model} has {outputs} outputs, but {info.name} has {info.classes} classes. Use a "
            "model made for this data, give its adapter class_names, or label the images with "
            "the numbers of its outputs."
        )
    if (top := int(data.test.labels.max())) >= outputs:
        raise InputError(
            f"{info.name} has the label {top}, which is out of range for the {outputs} outputs of "
            f"{model}. Number the classes from 0 to {outputs - 1}."
        )
    padded = (*info.class_names, *map(str, range(info.classes, outputs)))
    return ClassMap(np.arange(info.classes), names or padded[:outputs])


def _by_name(classes: Sequence[str], names: Sequence[str], model: str) -> Indices:
    whole: dict[str, list[int]] = {}
    synonyms: dict[str, list[int]] = {}
    for output, name in enumerate(names):
        whole.setdefault(plain(name), []).append(output)
        for synonym in name.split(","):
            synonyms.setdefault(plain(synonym), []).append(output)
    if len(names) == _IMAGENET_CLASSES and any(re.fullmatch(r"n\d{8}", name) for name in classes):
        synsets = import_extra("timm.data", "timm").ImageNetInfo().label_names()
        whole |= {synset: [output] for output, synset in enumerate(synsets)}
    found = {name: whole.get(plain(name)) or synonyms.get(plain(name), []) for name in classes}
    if unmatched := [name for name, matches in found.items() if len(set(matches)) != 1]:
        raise InputError(
            f"These classes match none, or several, of the classes of {model}: {some(unmatched)}. "
            f"Name them as the model does ({some(names, 3)}), or by the numbers of its outputs."
        )
    return np.array([found[name][0] for name in classes], np.int64)


def _imagenet_names() -> tuple[str, ...]:
    from torchvision.models import ResNet18_Weights

    return tuple(ResNet18_Weights.DEFAULT.meta["categories"])
