"""The contract of every reader: a `Dataset` of splits, whose images are read a batch at a time."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import DatasetInfo, Framing
from harness.core.storage import digest

Indices = NDArray[np.int64]
_MAX_VALIDATION_IMAGES = 2500
"""A tenth of the training split is held out, up to this many images. We chose the cap so that a
large split loses little training data.
"""
MAX_SAMPLED_VALUES = 2**24
"""The channel statistics are measured on about this many values, or 128 MiB in float64."""
SLICE_VALUES = 2**22
"""An array is scanned this many values at a time, or 16 MiB in float32."""


class Split(ABC):
    """A split holds labelled images."""

    labels: Indices
    """The class of each image. Multi-label data has N × labels of 0 or 1, and −1 if unknown."""
    shape: tuple[int, int, int]
    """The C×H×W shape of the images, or the largest height and width if their sizes vary."""
    framing: Framing | None = None
    """The framing says how image files are resized and cropped. Arrays have none."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, indices: Indices) -> Tensor:
        """Return these images, which have one size, as an N×C×H×W float32 tensor in [0, 1]."""

    def truth(self, indices: Indices) -> Tensor:
        """Return the true answers for images of one size, in the form that their task takes."""
        return torch.from_numpy(self.labels[indices])

    def sizes(self, indices: Indices) -> Indices:
        """Return the height and the width of each of these images, as N×2."""
        return np.tile(self.shape[1:], (len(indices), 1))

    def same_size_groups(self, indices: Indices) -> list[Indices]:
        """Group the positions in `indices` by image size, in the order of first occurrence."""
        _, firsts, groups = np.unique(self.sizes(indices), True, True, axis=0)
        return [np.flatnonzero(groups == group) for group in np.argsort(firsts)]

    def class_sources(self) -> Mapping[int, str] | None:
        """For each class that occurs, name a file that has it. None means that all may occur."""
        return None

    @abstractmethod
    def content_hash(self) -> str:
        """Return a hash of everything that decides the pixel values."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.content_hash(), self.shape, array_hash(self.labels))

    @property
    def is_unread(self) -> bool:
        """Whether the split is put off until it is needed, so that even its length costs time."""
        return False

    def check(self, indices: Indices) -> None:  # noqa: B027
        """Refuse unreadable images now, before any long work."""

    def file_names(self, indices: Indices) -> list[str | None] | None:
        """Return each image's file name for the report, or None if there are no files."""
        return None

    @property
    def can_be_framed(self) -> bool:
        return type(self).framed is not Split.framed

    def framed(self, framing: Framing) -> "Split":
        """Return the split as a model with this framing sees it. Only image files change."""
        return self


@dataclass(frozen=True)
class LazyArray:
    """A lazy array stays on disk, and `read` fetches the rows that are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Indices], NDArray[Any]]

    def __getitem__(self, rows: Indices | slice) -> NDArray[Any]:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        return self.read(rows)


Array = NDArray[Any] | LazyArray


class ArraySplit(Split):
    """The images of this split are one N×C×H×W array, with values from 0 to `white`."""

    def __init__(self, images: Array, labels: Indices, white: int) -> None:
        self.images, self.labels, self.white = images, labels, white
        self.shape = (images.shape[1], images.shape[2], images.shape[3])

    def read(self, indices: Indices) -> Tensor:
        batch = torch.from_numpy(np.ascontiguousarray(self.images[indices], np.float32))
        return batch.div_(self.white).clamp_(0, 1)

    def content_hash(self) -> str:
        return digest(array_hash(self.images), self.white)


@dataclass(frozen=True)
class Labels:
    """Labels are class indices under "test" and perhaps "train". See `Dataset` for the fields."""

    by_split: dict[str, Indices]
    class_names: tuple[str, ...]
    are_names: bool
    notes: tuple[str, ...] = ()
    assumed_order: str | None = None


@dataclass(frozen=True)
class Dataset:
    info: DatasetInfo
    test: Split
    train: Split | None = None
    labels_are_names: bool = False
    """True if the labels came as words, so that their indices mean nothing to a model."""
    notes: tuple[str, ...] = ()
    """These sentences tell the user which choices the reader made."""
    classes_are_complete: bool = False
    """True if the data has no other classes, so that a model must have one output for each."""
    assumed_order: str | None = None
    """The reader ordered numbered classes by "number" or as "text", without being told to."""
    stated_order: str | None = None
    """The user gave this order with --class-order."""
    class_folders: tuple[str, ...] = ()
    """An image folder's class names are listed here, sorted as text."""


def assemble(
    name: str, splits: Mapping[str, Split], labels: Labels, notes: Sequence[str]
) -> Dataset:
    """Join the splits under "test" and perhaps "train" into a data set."""
    test, train = splits["test"], splits.get("train")
    if train is not None and train.shape != test.shape:
        raise InputError(
            f"{name}: training images have the shape {train.shape} and test images {test.shape}. "
            "Make them the same."
        )
    return Dataset(
        measure_info(name, train or test, labels.class_names),
        test,
        train,
        labels_are_names=labels.are_names,
        notes=(*notes, *labels.notes),
        assumed_order=labels.assumed_order,
    )


def measure_info(name: str, split: Split, class_names: tuple[str, ...]) -> DatasetInfo:
    """Describe a data set, with channel statistics from a fixed sample of 16 to 5,000 images."""
    count = max(16, min(5000, MAX_SAMPLED_VALUES // math.prod(split.shape)))
    means, deviations = _channel_statistics(split, shuffled(len(split), 0)[:count])
    mean = tuple(round(value, 4) for value in means.tolist())
    std = tuple(round(value, 4) or 1.0 for value in deviations.tolist())
    return DatasetInfo(name, split.shape, len(class_names), mean, std, class_names)


def _channel_statistics(split: Split, indices: Indices) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and standard deviation. Large images are read one at a time."""
    fits = len(indices) * math.prod(split.shape) <= MAX_SAMPLED_VALUES
    parts = [
        torch.var_mean(split.read(part).double(), (0, 2, 3), correction=0)
        for part in np.split(indices, 1 if fits else len(indices))
    ]
    variances, means = map(torch.stack, zip(*parts, strict=True))
    return means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()


def slices(array: Array) -> Iterator[NDArray[Any]]:
    """Yield all rows of an array, a few megabytes at a time."""
    step = SLICE_VALUES // max(math.prod(array.shape[1:]), 1) + 1
    return (array[start : start + step] for start in range(0, array.shape[0], step))


def array_hash(array: Array) -> str:
    hashed = hashlib.sha256()
    for part in slices(array if isinstance(array, LazyArray) else np.atleast_1d(array)):
        hashed.update(np.ascontiguousarray(part).data)
    return hashed.hexdigest()[:16]


def shuffled(count: int, seed: int) -> Indices:
    """Return a permutation that, unlike `default_rng`'s, is the same in every NumPy release."""
    return np.random.RandomState(seed).permutation(count).astype(np.int64)


def hold_out(train: Split) -> tuple[Indices, Indices]:
    """Return the training and validation indices, which are the same for every model and seed."""
    order = shuffled(len(train), 0)
    validation_size = max(1, min(len(train) // 10, _MAX_VALIDATION_IMAGES))
    return order[validation_size:], np.sort(order[:validation_size])
