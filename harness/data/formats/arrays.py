"""Arrays of images, in any common layout and range of values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.data.images.white_levels import find_white_level
from harness.data.labels.reading import find_stray_word, read_labels, refuse_counting_from_one
from harness.data.limits import MAX_IMAGE_PIXELS
from harness.data.options import ReadingOptions
from harness.data.splits import Array, ArraySplit, Dataset, Labels, LazyArray, assemble, slices


def from_arrays(
    name: str,
    splits: Mapping[str, tuple[Any, Any]],
    options: ReadingOptions,
    class_names: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> Dataset:
    """Build a data set from the (images, labels) under "test" and perhaps "train"."""
    images = {key: x if isinstance(x, LazyArray) else as_array(x) for key, (x, _) in splits.items()}
    raw = {key: as_array(y) for key, (_, y) in splits.items()}
    for key, values in raw.items():
        shape = _lazy_channels_first(images[key], options.layout, name).shape
        require_one_label_each(shape, values.shape, f"{name}: the {key} split")
    labels = (
        options.label_reader.from_arrays(raw, name, class_names) if options.label_reader else None
    )
    labels = labels or read_array_labels(raw, name, class_names, options.class_order)
    return from_labelled_arrays(name, images, labels, options, notes)


def from_labelled_arrays(
    name: str,
    images: Mapping[str, Array],
    labels: Labels,
    options: ReadingOptions,
    notes: Sequence[str],
) -> Dataset:
    splits = {}
    for key, stored in images.items():
        array = _lazy_channels_first(stored, options.layout, name)
        ranges = np.array([(part.min(), part.max()) for part in slices(stored)])
        white, white_notes = find_white_level(ranges, options.white_level, f"{name} ({key})")
        splits[key] = ArraySplit(array, labels.by_split[key], white)
        notes = [*notes, *white_notes]
    return assemble(name, splits, labels, notes)


def read_array_labels(
    raw: Mapping[str, NDArray[Any]],
    name: str,
    class_names: Sequence[str] | None,
    order: str | None,
    *,
    how_to_name: str = "add an array 'class_names'",
    numbers_may_be_names: bool = False,
) -> Labels:
    """Call `read_labels`, and refuse labels that count from 1 or that have a stray word.

    `how_to_name` tells the user how to name the classes in this format.
    """
    labels = read_labels(
        raw, name, class_names, order=order, numbers_may_be_names=numbers_may_be_names
    )
    are_indices = class_names is None and not numbers_may_be_names
    if are_indices and all(values.size == len(values) for values in raw.values()):
        refuse_counting_from_one(labels, name, how_to_name)
    if class_names is None and labels.are_names and order != "text":
        words = [labels.class_names[i] for column in labels.by_split.values() for i in column]
        if (stray := find_stray_word(words)) is not None:
            raise InputError(
                f"{name}: the label '{words[stray]}' stands among whole numbers. Correct it, or "
                "remove the image. If it is a class, give --class-order text."
            )
    return labels


def _lazy_channels_first(images: Array, layout: str | None, source: str) -> Array:
    """Apply `channels_first` without reading a lazy array."""
    if not isinstance(images, LazyArray):
        return channels_first(images, layout, source)
    template = channels_first(
        np.broadcast_to(np.zeros((), images.dtype), images.shape), layout, source
    )
    return LazyArray(
        template.shape, template.dtype, lambda rows: channels_first(images[rows], layout, source)
    )


def require_pixel_limit(shape: Sequence[int], source: str) -> None:
    """Refuse images with too many pixels. `shape` starts with N, and may have any layout."""
    pixels = math.prod(sorted(shape[1:])[-2:])
    if pixels > MAX_IMAGE_PIXELS or math.prod(shape[1:]) > 3 * MAX_IMAGE_PIXELS:
        raise InputError(
            f"{source}: images of shape {tuple(shape[1:])} are over the limit of "
            f"{MAX_IMAGE_PIXELS:,} pixels. Shrink them."
        )


def require_one_label_each(images: Sequence[int], labels: Sequence[int], split: str) -> None:
    """Refuse the shapes of images and labels if their lengths differ."""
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
    """Return a view of the images as N×C×H×W. `layout` is the value of --layout."""
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: the images are {images.dtype} of shape {images.shape}. Give at least one "
            "image, as numbers laid out N×H×W, N×H×W×C or N×C×H×W."
        )
    require_pixel_limit(images.shape, source)
    if images.ndim == 3:
        return images[:, None]
    if layout is None:
        may_be_nchw, may_be_nhwc = images.shape[1] in (1, 3), images.shape[3] in (1, 3)
        if may_be_nchw == may_be_nhwc:
            raise InputError(
                f"{source}: the shape {images.shape} could be N×C×H×W or N×H×W×C. "
                "Say which with --layout nchw or --layout nhwc."
            )
        layout = "nchw" if may_be_nchw else "nhwc"
    return images if layout == "nchw" else images.transpose(0, 3, 1, 2)
