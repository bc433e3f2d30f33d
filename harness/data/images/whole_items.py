"""Whole images and their truths from arrays, lists or a torch Dataset."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from harness.core.errors import InputError
from harness.core.storage import digest
from harness.data.formats.arrays import as_array, channels_first
from harness.data.formats.pairs import image_and_truth
from harness.data.formats.pytorch import randomness
from harness.data.formats.pytorch.datasets import not_repeatable_error
from harness.data.images.channels import three_channel_note, with_channels
from harness.data.images.decoding import as_displayed, is_deep
from harness.data.images.white_levels import find_white_level
from harness.data.images.whole_images import TruthForm, WholeImageSplit
from harness.data.options import ReadingOptions
from harness.data.splits import Indices

_REREADS = 32
"""This many items are read again with other seeds. A random flip escapes once in 4 billion."""
Item = tuple[NDArray[Any], NDArray[Any]]


class WholeItems(WholeImageSplit):
    """Each item is drawn with a seed of its own, so a random transform moves image and truth alike.

    `parse` takes what an item holds as its truth, the image's size, and the image's name.
    """

    def __init__(
        self,
        items: Any,
        parse: Callable[[Any, tuple[int, int], str], NDArray[Any]],
        form: TruthForm,
        name: str,
        options: ReadingOptions,
        may_be_random: bool = False,
    ) -> None:
        super().__init__(form)
        self._items, self._parse, self._name, self._layout = items, parse, name, options.layout
        self._checksums: list[int] = []
        ranges, channels, hashed = [], set(), hashlib.sha256()

        def truths() -> Iterator[tuple[tuple[int, int], NDArray[Any], str]]:
            for index, (image, truth) in enumerate(self._draw(range(len(items)))):
                ranges.append((image.min(), image.max()))
                channels.add(len(image))
                hashed.update(image.tobytes())
                self._checksums.append(_checksum(image, truth))
                yield (image.shape[1], image.shape[2]), truth, f"image {index}"

        self._scan(truths())
        self._scanning_process = os.getpid()
        self._set_shape(options.channels or max(channels))
        if len(used := channels | {self.shape[0]}) > 1 and not used <= {1, 3}:
            raise InputError(
                f"The images of {name} have {max(used - {1, 3})} channels, which cannot be mixed "
                "with grey or RGB or converted. Give all the same number, and no --channels."
            )
        if len({"f" if high.dtype.kind == "f" else high.dtype.name for _, high in ranges}) > 1:
            raise InputError(
                f"The images of {name} have different types, such as float32 and uint8, so their "
                "white may differ. Give them all one type."
            )
        self._white, self.notes = find_white_level(np.array(ranges), options.white_level, name)
        if channels == {1} and self.shape[0] == 3:
            self.notes.append(three_channel_note(name))
        self._hash = digest(hashed.hexdigest(), self._white)
        if not may_be_random:
            for count in range(_REREADS):
                self._reread(np.array([count % len(self)]), seed=len(self) + count)

    def read(self, indices: Indices) -> Tensor:
        images = (
            torch.tensor(image[None].astype(np.float32)) for image, _ in self._reread(indices)
        )
        scaled = (image.div_(self._white).clamp_(0, 1) for image in images)
        return torch.cat([with_channels(image, self.shape[0]) for image in scaled]).contiguous()

    def truth(self, indices: Indices) -> Tensor:
        return self.form.stack([truth for _, truth in self._reread(indices)])

    def content_hash(self) -> str:
        return self._hash

    def _reread(self, indices: Indices, seed: int | None = None) -> list[Item]:
        items = [*self._draw(indices.tolist(), seed)]
        # On another machine, a transform may round its last bit differently.
        if os.getpid() == self._scanning_process:
            for index, (image, truth) in zip(indices, items, strict=True):
                if _checksum(image, truth) != self._checksums[index]:
                    raise not_repeatable_error(self._name)
        return items

    def _draw(self, indices: Iterable[int], seed: int | None = None) -> Iterator[Item]:
        generators = randomness.generators_of(self._items)
        for index in indices:
            with randomness.seeded(generators, index if seed is None else seed):
                image, stored = image_and_truth(self._items[index], self._name)
            where = f"{self._name}, image {index}"
            pixels = channels_first(_as_pixels(image)[None], self._layout, where)[0]
            yield pixels, self._parse(stored, (pixels.shape[1], pixels.shape[2]), where)


def _as_pixels(image: Any) -> NDArray[Any]:
    if not isinstance(image, Image.Image) or is_deep(image):
        return as_array(image)
    # A Dataset's truth lies on the pixels as it gives them, so no EXIF tag may turn them.
    untagged = image.copy()
    untagged.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return np.asarray(as_displayed(untagged, 1 if image.mode == "L" else 3, {}))


def _checksum(image: NDArray[Any], truth: NDArray[Any]) -> int:
    return zlib.crc32(image.tobytes(), zlib.crc32(truth.tobytes()))
