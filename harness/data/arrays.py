"""Arrays of images, in any common layout and range."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.data.labels import read_labels, refuse_counting_from_one
from harness.data.splits import ArraySplit, Dataset, assemble

_ROUNDING = 1e-3
_DIMMEST_BYTE_IMAGE = 20


def from_arrays(
    name: str,
    splits: Mapping[str, tuple[Any, Any]],
    layout: str | None = None,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """`splits` holds images and labels under "test" and perhaps "train"."""
    images = {key: channels_first(as_array(pair[0]), layout, name) for key, pair in splits.items()}
    raw = {key: as_array(pair[1]) for key, pair in splits.items()}
    for key, values in raw.items():
        if values.shape[:1] != images[key].shape[:1]:
            count = len(values) if values.ndim else 1
            raise InputError(
                f"{name}: the {key} split has {len(images[key])} images but {count} labels. "
                "Give one label for each image."
            )
    labels = read_labels(dict(raw), name, class_names)
    if class_names is None and all(values.size == len(values) for values in raw.values()):
        refuse_counting_from_one(labels, name)
    ready = {
        key: ArraySplit(array, labels.by_split[key], white_level(array, f"{name} ({key})"))
        for key, array in images.items()
    }
    return assemble(name, ready, labels.class_names, labels.are_names)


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


def white_level(images: NDArray[Any], source: str) -> int:
    """The value that stands for white: 1, 255, or 65,535 in 16-bit data."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise InputError(f"{source}: the images hold NaN or infinite values. Remove those images.")
    white = 1 if high <= 1 + _ROUNDING else 255
    if images.dtype == np.uint16 and high > 255:
        white = 65535
    too_dim = images.dtype != np.uint8 and white > 1 and high < _DIMMEST_BYTE_IMAGE
    if low < -_ROUNDING * white or high > (1 + _ROUNDING) * white or too_dim:
        raise InputError(
            f"{source}: pixel values run from {low:.3g} to {high:.3g}, so the images look "
            "normalised or rescaled. Give them in 0–1 or 0–255, and normalise inside the model."
        )
    return white
