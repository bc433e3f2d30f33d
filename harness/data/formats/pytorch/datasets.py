"""A torch `Dataset` of (image, label) pairs."""

import hashlib
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from harness.core.errors import InputError
from harness.core.storage import digest
from harness.data.formats.arrays import as_array, channels_first
from harness.data.formats.pytorch import randomness
from harness.data.formats.pytorch.class_names import find_class_names, has_names, joint_names
from harness.data.formats.pytorch.items import as_pair, extra_part_notes
from harness.data.images import decoding
from harness.data.images.white_levels import find_white_level
from harness.data.labels.reading import read_dataset_labels
from harness.data.options import ReadingOptions
from harness.data.splits import Dataset, Indices, Split, assemble, shuffled
from harness.data.text import short_names

_MAX_REREADS = 1000
"""At most this many items are read again to detect hidden randomness."""
_MAX_REREAD_VALUES = 2**25
"""The items that are read again hold about this many values at most.

We chose both caps. Higher ones catch rarer random transforms, but slow down loading.
"""


class TorchSplit(Split):
    """This split reads every item once for its label, range and hash, but keeps no images."""

    def __init__(self, items: Any, options: ReadingOptions, name: str) -> None:
        self.items, self.options, self.name = items, options, name
        if is_stream(items):
            raise InputError(
                f"{name} is an IterableDataset, but images are read by index. Give a Dataset with "
                "__getitem__ and __len__, or a list of its (image, label) pairs."
            )
        if not hasattr(items, "__len__"):
            raise InputError(f"{name} has no length. Give a Dataset that is read by index.")
        if not len(items):
            raise InputError(f"{name} is empty. Give it at least one image.")
        generators = randomness.generators_of(items)
        with randomness.seeded(generators, 0):
            self._white_levels, self.notes = self._find_deep_white_levels()
            before = randomness.state_hash(generators)
            self._scan()
            drew = randomness.state_hash(generators) != before
            self.is_random = self._changes_between_reads(generators, drew)
            self.class_names = find_class_names(items, self.raw_labels)
            self.notes += extra_part_notes(items[0], name)

    def read(self, indices: Indices) -> Tensor:
        # Seeding by the batch gives each epoch new draws, while any one batch can be repeated.
        seed = zlib.crc32(np.asarray(indices, np.int64).tobytes())
        generators = randomness.generators_of(self.items) if self.is_random else None
        with randomness.seeded(generators, seed) if generators else nullcontext():
            items = [self._item(int(index)) for index in indices]
        # On another machine, a transform may round its last bit differently.
        is_checked = not self.is_random and os.getpid() == self._scanning_process
        if is_checked and [_checksum(*i) for i in items] != self._checksums[indices].tolist():
            raise not_repeatable_error(self.name)
        pixels = np.stack([image for image, _ in items]).astype(np.float32)
        return torch.from_numpy(pixels).contiguous().div_(self.white).clamp_(0, 1)

    def file_names(self, indices: Indices) -> list[str | None] | None:
        """Return file names for an ImageFolder or a Subset of one. Other Datasets have none."""
        items, rows = self.items, indices.tolist()
        while type(items).__getitem__ is Subset.__getitem__:
            items, rows = items.dataset, [int(items.indices[row]) for row in rows]
        if not type(items).__getitem__.__qualname__.startswith("DatasetFolder."):
            return None
        names = short_names([path for path, _ in items.samples])
        return [names[row] for row in rows]

    def content_hash(self) -> str:
        return self._hash

    def _find_deep_white_levels(self) -> tuple[decoding.WhiteLevels, list[str]]:
        """Find the white levels of Pillow images with over 8 bits, as for image files."""

        def is_deep(image: Any) -> bool:
            return isinstance(image, Image.Image) and decoding.is_deep(image)

        count = len(self.items) if is_deep(self._pair(0)[0]) else 0
        images = (self._pair(index)[0] for index in range(count))
        ranges = map(decoding.value_range, filter(is_deep, images))
        return decoding.find_white_levels(ranges, self.options.white_level, self.name)

    def _scan(self) -> None:
        channels, height, width = self._item(0)[0].shape
        self.shape = (channels, height, width)
        self.raw_labels, ranges, checksums = [], [], []
        hashed = hashlib.sha256()
        for index in range(len(self.items)):
            image, label = self._item(index)
            if image.shape != self.shape:
                raise InputError(
                    f"{self.name}: image {index} differs in size or channels. Add a Resize "
                    "transform, and remove random transforms."
                )
            self.raw_labels.append(label)
            ranges.append((image.min(), image.max()))
            checksums.append(_checksum(image, label))
            hashed.update(np.ascontiguousarray(image).data)
        self._checksums = np.array(checksums)
        self._scanning_process = os.getpid()
        stated = self.options.white_level
        self.white, white_notes = find_white_level(np.array(ranges), stated, self.name)
        self.notes += white_notes
        pixel_hash = hashed.hexdigest()
        self._hash = digest(pixel_hash, stated) if stated == self.white else pixel_hash

    def _changes_between_reads(self, generators: list[Any], drew: bool) -> bool:
        """Tell whether the items are random. `drew` says whether the scan advanced a generator.

        A transform with a small probability seldom changes an image, but it always draws a number.
        """
        count = len(self.items)
        if drew:
            # A Dataset that seeds itself for each item ends every pass in the same state.
            before = randomness.state_hash(generators)
            if not all(map(self._is_unchanged, range(count))):
                return True
            if randomness.state_hash(generators) != before:
                return not randomness.is_switched_off(self.items)
        # A generator that is made anew for each item can be detected only from the images.
        affordable = max(16, _MAX_REREAD_VALUES // math.prod(self.shape))
        indices = np.resize(shuffled(count, 0), min(_MAX_REREADS, 25 * count, affordable))
        return not all(map(self._is_unchanged, indices.tolist()))

    def _is_unchanged(self, index: int) -> bool:
        return bool(_checksum(*self._item(index)) == self._checksums[index])

    def _pair(self, index: int) -> tuple[Any, Any]:
        return as_pair(self.items[index], self.name)

    def _item(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        image, label = self._pair(index)
        if not isinstance(image, Image.Image):
            pixels = channels_first(as_array(image)[None], self.options.layout, self.name)[0]
            return pixels, as_array(label)
        channels = self.options.channels or (1 if image.mode == "L" else 3)
        displayed = decoding.as_displayed(image, channels, self._white_levels)
        return decoding.to_tensor(displayed).numpy(), as_array(label)


def from_torch(
    name: str, sources: Mapping[str, Any], options: ReadingOptions, notes: Sequence[str] = ()
) -> Dataset:
    splits = {"test": TorchSplit(sources["test"], options, name)}
    if splits["test"].is_random:
        raise not_repeatable_error(name)
    notes = list(notes)
    names = splits["test"].class_names
    if "train" in sources:
        train = splits["train"] = TorchSplit(sources["train"], options, name)
        names = joint_names([names, train.class_names], "The test and training Datasets") or names
        if train.is_random:
            notes.append(
                f"The training split of {name} has random transforms. They are drawn anew for "
                "each batch, also for the validation images that are held out from it."
            )
    if names is None and has_names(sources["test"]):
        notes.append(
            f"The labels of {name} are taken as the numbers of the model's outputs. The class "
            "names inside it are not used, since a wrapper or target_transform may have changed "
            "what the labels mean. To match classes by name, set `classes` on the outer Dataset."
        )
    raw = {key: split.raw_labels for key, split in splits.items()}
    labels = options.label_reader.from_arrays(raw, name, names) if options.label_reader else None
    labels = labels or read_dataset_labels(raw, name, names, options.class_order)
    for key, split in splits.items():
        split.labels = labels.by_split[key]
        notes += split.notes
    return assemble(name, splits, labels, notes)


def is_stream(items: Any) -> bool:
    """Tell whether this is an IterableDataset that cannot also be read by index."""
    reader = getattr(type(items), "__getitem__", None)
    return isinstance(items, IterableDataset) and reader is IterableDataset.__getitem__


def _checksum(image: NDArray[Any], label: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(image).data, zlib.crc32(repr(label.tolist()).encode()))


def not_repeatable_error(name: str) -> InputError:
    return InputError(
        f"{name} draws random numbers or gives other items on each read, so no figure could be "
        "repeated. Remove random transforms from the test split. The parts of a random_split "
        "share one transform, so make the test part from a Dataset of its own."
    )
