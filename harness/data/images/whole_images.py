"""Splits of whole images, which keep their own sizes and have a mask or boxes for their truth."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.storage import digest, file_digest
from harness.data.images import decoding
from harness.data.images.channels import three_channel_note
from harness.data.images.decoding import Header, ImageSource
from harness.data.images.image_files import measure_white_levels
from harness.data.options import ReadingOptions
from harness.data.splits import Dataset, Indices, Split, shuffled
from harness.data.text import printable, short_names

_MEASURED_IMAGES = 64
"""The channel statistics come from this many images. We chose it to keep loading quick."""


class TruthForm(ABC):
    """A truth form tells a split what its task's truth holds. Its `repr` enters the fingerprint."""

    @abstractmethod
    def ids_in(self, truth: NDArray[Any]) -> list[int]:
        """Return the class ids in one image's truth, as they are stored."""

    def class_of(self, stored_id: int) -> int:
        """Return the class that a stored id stands for, or −1 if it is ignored."""
        return stored_id

    @abstractmethod
    def stack(self, truths: Sequence[NDArray[Any]]) -> Tensor:
        """Join the truths of images of one size."""


class WholeImageSplit(Split):
    """This split reads every truth once to check it, and keeps neither truths nor images."""

    notes: list[str]

    def __init__(self, form: TruthForm) -> None:
        self.form = form
        self.stored_ids: dict[int, str] = {}
        """For each id in the stored truths, this names the first file or image that has it."""

    def _scan(self, truths: Iterable[tuple[tuple[int, int], NDArray[Any], str]]) -> None:
        """Go through each image's size, its truth and the name of that truth."""
        sizes, hashed = [], hashlib.sha256()
        for size, truth, source in truths:
            sizes.append(size)
            hashed.update(repr((size, truth.shape)).encode() + truth.tobytes())
            for stored_id in self.form.ids_in(truth):
                self.stored_ids.setdefault(stored_id, source)
        self._sizes, self._truth_hash = np.array(sizes, np.int64), hashed.hexdigest()

    def _set_shape(self, channels: int) -> None:
        height, width = self._sizes.max(0).tolist()
        self.shape = (channels, height, width)

    def __len__(self) -> int:
        return len(self._sizes)

    def sizes(self, indices: Indices) -> Indices:
        return self._sizes[indices]

    def class_sources(self) -> Mapping[int, str]:
        sources = {self.form.class_of(id_): source for id_, source in self.stored_ids.items()}
        return {id_: sources[id_] for id_ in sorted(sources) if id_ >= 0}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.content_hash(), self.shape, self._truth_hash, repr(self.form))


class WholeFiles(WholeImageSplit):
    """The images of this split are files. `parse` turns each of `stored` into an image's truth."""

    def __init__(
        self,
        files: Sequence[tuple[Path, Any]],
        parse: Callable[[Any, Path, Header], NDArray[Any]],
        form: TruthForm,
        name: str,
        options: ReadingOptions,
    ) -> None:
        super().__init__(form)
        # One order makes the same data give the same sample of images in every format.
        self._files = sorted(files, key=lambda pair: (pair[0].name, pair[0]))
        self._parse = parse
        headers: dict[ImageSource, Header] = {
            path: decoding.read_header(path) for path, _ in self._files
        }
        self._headers = [headers[path] for path, _ in self._files]
        self._white_levels, self.notes = measure_white_levels(headers, options.white_level, name)
        self._scan(
            (headers[path].size, self._truth(i), printable(of if isinstance(of, Path) else path))
            for i, (path, of) in enumerate(self._files)
        )
        grey = all(header.grey for header in self._headers)
        self._set_shape(options.channels or (1 if grey else 3))
        if grey and self.shape[0] == 3:
            self.notes.append(three_channel_note(name))

    def read(self, indices: Indices) -> Tensor:
        return torch.stack([self._image(index) for index in indices])

    def truth(self, indices: Indices) -> Tensor:
        return self.form.stack([self._truth(index) for index in indices])

    def check(self, indices: Indices) -> None:
        for index in indices:
            self._image(index)

    def file_names(self, indices: Indices) -> list[str | None]:
        return [self._short_names[index] for index in indices]

    def content_hash(self) -> str:
        levels = decoding.unusual_white_levels(self._white_levels)
        return digest([file_digest(path) for path, _ in self._files], levels)

    @cached_property
    def _short_names(self) -> list[str]:
        return short_names([path for path, _ in self._files])

    def _image(self, index: int) -> Tensor:
        with decoding.open_image(self._files[index][0]) as image:
            displayed = decoding.as_displayed(image, self.shape[0], self._white_levels)
        return decoding.to_tensor(displayed).expand(self.shape[0], -1, -1)

    def _truth(self, index: int) -> NDArray[Any]:
        path, stored = self._files[index]
        return self._parse(stored, path, self._headers[index])


class DeferredSplit(Split):
    """This split is read when it is first used, since most runs never need the training split."""

    def __init__(self, load: Callable[[], WholeImageSplit], form: TruthForm) -> None:
        self._load, self._form = load, form

    @cached_property
    def _split(self) -> WholeImageSplit:
        split = self._load()
        split.form = self._form
        return split

    @cached_property
    def shape(self) -> tuple[int, int, int]:  # type: ignore[override]
        return self._split.shape

    @cached_property
    def fingerprint(self) -> str:
        return self._split.fingerprint

    @property
    def is_unread(self) -> bool:
        return "_split" not in vars(self)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._split)

    def read(self, indices: Indices) -> Tensor:
        return self._split.read(indices)

    def truth(self, indices: Indices) -> Tensor:
        return self._split.truth(indices)

    def sizes(self, indices: Indices) -> Indices:
        return self._split.sizes(indices)

    def class_sources(self) -> Mapping[int, str]:
        return self._split.class_sources()

    def content_hash(self) -> str:
        return self._split.content_hash()

    def check(self, indices: Indices) -> None:
        self._split.check(indices)

    def file_names(self, indices: Indices) -> list[str | None] | None:
        return self._split.file_names(indices)


def assemble_whole(
    name: str,
    task: str,
    test: WholeImageSplit,
    load_train: Callable[[ReadingOptions], WholeImageSplit] | None,
    names: Mapping[int, str],
    options: ReadingOptions,
    notes: Sequence[str],
) -> Dataset:
    """Build a data set. `names` holds the names of those class ids that have one."""
    count = max([*names, *test.class_sources()]) + 1
    class_names = tuple(names.get(id_, str(id_)) for id_ in range(count))
    info = DatasetInfo(name, test.shape, count, *_channel_statistics(test), class_names, task)
    like_test = replace(options, channels=test.shape[0])
    train = DeferredSplit(partial(load_train, like_test), test.form) if load_train else None
    are_names = not all(word.isdecimal() for word in names.values())
    return Dataset(info, test, train, labels_are_names=are_names, notes=(*notes, *test.notes))


def _channel_statistics(split: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and standard deviation, in which every pixel counts equally."""
    sums, pixels = torch.zeros(2, split.shape[0], dtype=torch.float64), 0
    for index in shuffled(len(split), 0)[:_MEASURED_IMAGES]:
        values = split.read(np.array([index]))[0].flatten(1).double()
        sums += torch.stack([values.sum(1), values.square().sum(1)])
        pixels += values.shape[1]
    means, squares = sums / pixels
    deviations = (squares - means.square()).clamp(min=0).sqrt()
    return (
        tuple(round(value, 4) for value in means.tolist()),
        tuple(round(value, 4) or 1.0 for value in deviations.tolist()),
    )


def needs_turning(size: tuple[int, int] | None, image: Path, header: Header, what: str) -> bool:
    """Tell whether truth of this size was drawn on the stored pixels, and not the upright image.

    Labelling tools differ in whether they apply the EXIF orientation, so only the size can tell.
    """
    if header.orientation == 1:
        return False
    if size is None or header.orientation < 5 or header.size[0] == header.size[1]:
        raise InputError(
            f"{printable(image)} is turned or mirrored by its EXIF orientation, and nothing tells "
            f"whether {what} is too. Save the image without that tag, the way it was labelled."
        )
    return size == header.size[::-1]
