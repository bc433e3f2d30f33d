"""Arrays of images, in any common layout and range."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.data.labels import find_stray_word, read_labels, refuse_counting_from_one
from harness.data.options import ReadingOptions
from harness.data.splits import ArraySplit, Dataset, assemble
from harness.data.white_levels import find_white


def from_arrays(
    name: str,
    splits: Mapping[str, tuple[Any, Any]],
    options: ReadingOptions,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """`splits` holds images and labels under "test" and perhaps "train"."""
    images = {
        key: channels_first(as_array(pair[0]), options.layout, name) for key, pair in splits.items()
    }
    raw = {key: as_array(pair[1]) for key, pair in splits.items()}
    for key, values in raw.items():
        require_one_label_each(images[key].shape, values.shape, f"{name}: the {key} split")
    labels = read_labels(raw, name, class_names, order=options.class_order)
    if class_names is None and all(values.size == len(values) for values in raw.values()):
        refuse_counting_from_one(labels, name)
    if class_names is None and labels.are_names and options.class_order != "text":
        words = [labels.class_names[i] for column in labels.by_split.values() for i in column]
        if (stray := find_stray_word(words)) is not None:
            raise InputError(
                f"{name}: the label '{words[stray]}' stands among whole numbers. Correct it, or "
                "remove the image. If it is a class, give --class-order text."
            )
    ready, notes = {}, list(labels.notes)
    for key, array in images.items():
        low, high = float(array.min()), float(array.max())
        white = find_white(low, high, array.dtype, options.white_level, f"{name} ({key})")
        ready[key] = ArraySplit(array, labels.by_split[key], white.level)
        notes += white.notes
    return assemble(name, ready, labels.class_names, labels.are_names, notes)


def require_one_label_each(images: Sequence[int], labels: Sequence[int], split: str) -> None:
    """`images` and `labels` are shapes."""
    if images[:1] != labels[:1]:
        count, labelled = (shape[0] if shape else 1 for shape in (images, labels))
        raise InputError(
            f"{split} has {count} images but {labelled} labels. Give one label for each image."
        )


def as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return np.asarray(values.float() if values.dtype == torch.bfloat16 else values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(
            "The images differ in size. Resize them, or use an image folder."
        ) from error


def channels_first(images: NDArray[Any], layout: str | None, source: str) -> NDArray[Any]:
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: the images are {images.dtype} of shape {images.shape}. Give at least one "
            "image, as numbers laid out N×H×W, N×H×W×C or N×C×H×W."
        )
    if images.ndim == 3:
        return images[:, None]
    if layout is None:
        first, last = images.shape[1] in (1, 3), images.shape[3] in (1, 3)
        if first == last:
            raise InputError(
                f"{source}: the shape {images.shape} could be N×C×H×W or N×H×W×C. "
                "Say which with --layout nchw or --layout nhwc."
            )
        layout = "nchw" if first else "nhwc"
    return images if layout == "nchw" else images.transpose(0, 3, 1, 2)
