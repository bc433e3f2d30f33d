"""Matching the classes of masks, boxes or label columns to those of a model."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.core.errors import InputError, short_list
from harness.core.task import UNSCORED, BackgroundClass
from harness.data.labels.class_mapping import ClassMap, match_names
from harness.data.labels.names import normalise_names
from harness.data.splits import Dataset

_BACKGROUND = "background"


def match_classes(
    data: Dataset, model: str, outputs: int | None, model_names: Sequence[str] | None
) -> ClassMap:
    """Match by name if both sides have names, and otherwise by number.

    `outputs` is the number of the model's classes, or None if its outputs do not show that. A class
    that neither the test images nor the model has is `UNSCORED`.
    """
    classes, sources = data.info.class_names, data.test.class_sources()
    needed = dict.fromkeys(range(len(classes)), data.info.name) if sources is None else sources
    names = None if model_names is None else normalise_names(model_names)
    if names is not None and outputs not in (None, len(names)):
        raise InputError(
            f"{model} has {outputs} outputs but {len(names)} class names ({short_list(names, 3)}). "
            "Give --classes one name for each output, also for those that the data lacks."
        )
    if names is not None and data.labels_are_names:
        found = match_names(classes, names)
        fix = (
            f"Name it as the model does ({short_list(names, 4)}), or give --classes the data's "
            "names, in the order of the model's classes."
        )
        _require_known(found, needed, classes, model, fix)
        return ClassMap(np.array([UNSCORED if i is None else i for i in found]), names)
    count = outputs or len(names or classes)
    has_a_column_for_each_class = sources is None
    if has_a_column_for_each_class and count != len(classes):
        raise InputError(
            f"{model} has {count} outputs, but {data.info.name} has {len(classes)} labels "
            f"({short_list(classes)}). List the model's labels with --classes, in the order of its "
            "outputs."
        )
    numbered = [label if label < count else None for label in range(len(classes))]
    fix = f"The model numbers its classes from 0 to {count - 1}. Number the data's in that way."
    _require_known(numbered, needed, classes, model, fix)
    padded = (*classes, *map(str, range(len(classes), count)))
    if not data.labels_are_names:  # The data may have any of the model's classes.
        numbered += range(len(classes), count)
    return ClassMap(
        np.array([UNSCORED if i is None else i for i in numbered]), names or padded[:count]
    )


def match_beside_background(
    data: Dataset, model: str, background: BackgroundClass, model_names: Sequence[str] | None
) -> ClassMap:
    """Match the classes of a model whose class 0 is the background, which data often leaves out."""
    classes, needed = data.info.class_names, data.test.class_sources() or {}
    if model_names is not None and len(model_names) == background.class_count - 1:
        model_names = [_BACKGROUND, *model_names]
    # COCO's ids start at 1, and the gap before them has its number for a name.
    is_named = data.labels_are_names and classes[0].strip("_").lower() not in ("0", _BACKGROUND)
    is_by_number = model_names is None or not data.labels_are_names
    if is_by_number and len(classes) == background.class_count - 1 and (is_named or 0 in needed):
        return ClassMap(np.arange(len(classes)) + 1, tuple(model_names or (_BACKGROUND, *classes)))
    matched = match_classes(data, model, None, model_names)
    for label in needed:
        if background.is_certain and matched.outputs[label] == 0:
            raise InputError(
                f"{needed[label]} has the class '{classes[label]}', which would be {model}'s class "
                "0. That is its background, which it never reports. Give --classes the names of "
                f"its other {background.class_count - 1} classes, in their order."
            )
    return matched


def _require_known(
    found: Sequence[int | None],
    needed: Mapping[int, str],
    classes: Sequence[str],
    model: str,
    fix: str,
) -> None:
    if lacking := [label for label in sorted(needed) if found[label] is None]:
        first, *others = lacking
        more = f" It also lacks {short_list(classes[label] for label in others)}." if others else ""
        raise InputError(
            f"{needed[first]} has the class '{classes[first]}', which {model} lacks.{more} {fix}"
        )
    outputs = [found[label] for label in sorted(needed)]
    if twins := [classes[label] for label in sorted(needed) if outputs.count(found[label]) > 1]:
        raise InputError(
            f"The classes {short_list(twins)} match one class of {model}. Give each its own name."
        )
