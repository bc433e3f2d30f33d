"""A data set of image files, decoded a batch at a time."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median, mode
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.core.framing import frame, framing_digest
from harness.core.info import Framing
from harness.core.storage import digest, file_digest
from harness.data.formats.folders import Listing
from harness.data.formats.tables.table import ImageCell
from harness.data.images import decoding
from harness.data.images.channels import three_channel_note
from harness.data.images.decoding import ImageSource
from harness.data.images.white_levels import SIXTEEN_BITS
from harness.data.labels.reading import read_folder_labels
from harness.data.limits import MAX_IMAGE_SIDE
from harness.data.options import ReadingOptions
from harness.data.splits import Dataset, Indices, Labels, Split, assemble
from harness.data.text import printable, short_names

_LARGEST_KEPT_SIDE = 1024
"""Images of one size are not resized up to this side. We chose it to bound a batch's memory."""
_DEFAULT_SIDE = 224
"""Other images are cropped to a square of at most this side, which is usual for ImageNet."""
_MAX_ASPECT_RATIO = 100
"""Thinner images are refused. We chose the value, at which a square crop keeps 1% of them."""
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class FileSplit(Split):
    """The images of this split are files, or encoded images in a table."""

    framing: Framing

    def __init__(
        self,
        paths: Sequence[ImageSource],
        labels: Indices,
        channels: int,
        framing: Framing,
        white_levels: decoding.WhiteLevels,
    ) -> None:
        self.paths, self.labels, self.framing, self.white_levels = (
            paths,
            labels,
            framing,
            white_levels,
        )
        self.shape = (channels, *framing.size)

    def read(self, indices: Indices) -> Tensor:
        return torch.stack(_map_in_threads(self._read_one, indices))

    def check(self, indices: Indices) -> None:
        _map_in_threads(lambda index: self._read_one(index).shape, indices)

    def headers(self, indices: Indices) -> list[decoding.Header]:
        return [decoding.read_header(self.paths[index]) for index in indices]

    def file_names(self, indices: Indices) -> list[str | None]:
        if isinstance(self.paths[0], ImageCell):
            return [cast(ImageCell, self.paths[index]).file_name for index in indices]
        names = short_names(self.paths)
        return [names[index] for index in indices]

    def content_hash(self) -> str:
        hashed = hashlib.sha256(framing_digest(self.framing).encode())
        if levels := decoding.unusual_white_levels(self.white_levels):
            hashed.update(digest(levels).encode())
        for path in self.paths:
            hashed.update(_digest(path).encode())
        return hashed.hexdigest()

    def framed(self, framing: Framing) -> Split:
        return FileSplit(self.paths, self.labels, self.shape[0], framing, self.white_levels)

    def _read_one(self, index: int) -> Tensor:
        with decoding.open_image(self.paths[index]) as image:
            displayed = decoding.as_displayed(
                image, self.shape[0], self.white_levels, drop_alpha=self.framing.drop_alpha
            )
            framed = frame(decoding.crop_thin_strip(displayed, self.framing), self.framing)
        return decoding.to_tensor(framed).expand(self.shape[0], -1, -1)


def from_folders(
    name: str,
    listings: Mapping[str, Listing],
    classes: Sequence[str],
    options: ReadingOptions,
    notes: Sequence[str],
) -> Dataset:
    """Build a data set from image folders. `classes` includes the empty class folders."""
    words = {key: [label for _, label in rows] for key, rows in listings.items()}
    labels = read_folder_labels(words, classes, name, options.class_order)
    paths = {key: [path for path, _ in rows] for key, rows in listings.items()}
    data = from_image_files(name, paths, labels, options, notes)
    return replace(data, class_folders=tuple(classes))


def from_image_files(
    name: str,
    paths: Mapping[str, Sequence[ImageSource]],
    labels: Labels,
    options: ReadingOptions,
    notes: Sequence[str],
) -> Dataset:
    if (options.image_size or 0) > MAX_IMAGE_SIDE:
        raise InputError(
            f"--image-size {options.image_size} is over the limit of {MAX_IMAGE_SIDE:,}. Give the "
            "side of the model's input in pixels, such as 224."
        )
    headers = {path: decoding.read_header(path) for path in paths["test"]}
    test_headers = [headers[path] for path in paths["test"]]
    if any(header.deep for header in test_headers):  # Both splits share one white level.
        headers |= {path: decoding.read_header(path) for path in paths.get("train", ())}
    grey = all(header.grey for header in test_headers)
    channels = options.channels or (1 if grey else 3)
    framing = _default_framing([h.size for h in test_headers], options.image_size, name)
    white_levels, white_notes = measure_white_levels(headers, options.white_level, name)
    notes = [*notes, *white_notes]
    if grey and channels == 3:
        notes.append(three_channel_note(name))
    splits = {
        key: FileSplit(paths[key], labels.by_split[key], channels, framing, white_levels)
        for key in paths
    }
    return assemble(name, splits, labels, notes)


def measure_white_levels(
    headers: Mapping[ImageSource, decoding.Header], stated: int | None, name: str
) -> tuple[decoding.WhiteLevels, list[str]]:
    """Return the white levels of those files that have over 8 bits a channel, and notes."""
    _refuse_lost_bits([path for path, header in headers.items() if header.cut_to_8_bits], stated)
    ranges = _map_in_threads(
        _value_range, [path for path, header in headers.items() if header.deep]
    )
    return decoding.find_white_levels(ranges, stated, name)


def _default_framing(sizes: Sequence[tuple[int, int]], side: int | None, name: str) -> Framing:
    """Return the framing for a model that declares none, and whose input trial finds none."""
    commonest = mode(sizes)
    if side is None and len(set(sizes)) == 1 and max(commonest) <= _LARGEST_KEPT_SIDE:
        return Framing(commonest, resize=commonest)
    if side is None and median(max(size) / min(size) for size in sizes) > _MAX_ASPECT_RATIO:
        raise InputError(
            f"The images of {name} are thin strips, such as {commonest[1]}×{commonest[0]}, and "
            "cropping them to a square would leave next to nothing. Pass them as arrays to keep "
            "their size, or give --image-size to crop them anyway."
        )
    side = side or min(round(median(map(min, sizes))), _DEFAULT_SIDE)
    return Framing((side, side), resize=side)


def _refuse_lost_bits(paths: Sequence[ImageSource], white: int | None) -> None:
    """Refuse 16-bit colour files that use fewer bits, since Pillow keeps only the upper 8."""

    def is_dark(path: ImageSource) -> bool:
        with decoding.open_image(path) as image:
            return bool(np.asarray(image.convert("RGB")).max() < 128)

    if paths and white != SIXTEEN_BITS and (white or all(map(is_dark, paths))):
        raise InputError(
            f"The image {printable(paths[0])} has 16 bits a colour, but its white seems to be far "
            f"below {SIXTEEN_BITS}, and only the upper 8 bits of such files can be read. Save them "
            "with 8 bits, or pass them as arrays with --white-level. If they are meant to be "
            f"dark, give --white-level {SIXTEEN_BITS}."
        )


def _digest(path: ImageSource) -> str:
    """Return a hash that is the same for a file and for its bytes in a table."""
    content = path if isinstance(path, Path) else path.content()
    if isinstance(content, Path):
        return file_digest(content)
    return hashlib.sha256(content).hexdigest()[:16]


def _value_range(path: ImageSource) -> tuple[str, float, float]:
    with decoding.open_image(path) as image:
        return decoding.value_range(image)


def _map_in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, items))
