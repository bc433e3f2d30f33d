"""Image files, decoded a batch at a time and seen as an image viewer shows them."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import Framing
from harness.core.storage import digest, file_digest
from harness.data.labels import read_labels
from harness.data.limits import MAX_IMAGE_PIXELS
from harness.data.splits import Dataset, Indices, Split, assemble

Listing = Sequence[tuple[Path, str]]
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16L", "I;16B")
_LARGEST_KEPT_SIDE = 1024
_USUAL_SIDE = 224


class FileSplit(Split):
    def __init__(
        self, paths: Sequence[Path], labels: Indices, channels: int, framing: Framing
    ) -> None:
        self.paths, self.labels, self.framing = paths, labels, framing
        self.shape = (channels, *framing.size)

    def read(self, indices: Indices) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(self._read_one, indices)))

    def check(self, indices: Indices) -> None:
        for start in range(0, len(indices), 64):
            self.read(indices[start : start + 64])

    def content_hash(self) -> str:
        framing = self.framing
        hashed = hashlib.sha256(
            digest(framing.resize, framing.interpolation, framing.round_down).encode()
        )
        for path in self.paths:
            hashed.update(file_digest(path).encode())
        return hashed.hexdigest()

    def framed(self, framing: Framing) -> Split:
        return FileSplit(self.paths, self.labels, self.shape[0], framing)

    def _read_one(self, index: int) -> Tensor:
        with _opened(self.paths[index]) as image:
            pixels = to_tensor(frame(as_seen(image, self.shape[0]), self.framing))
        return pixels.expand(self.shape[0], -1, -1)


def from_files(
    name: str, listings: Mapping[str, Listing], side: int | None, notes: Sequence[str] = ()
) -> Dataset:
    """A data set from the (path, label) pairs of each split."""
    labels = read_labels({key: [row[1] for row in rows] for key, rows in listings.items()}, name)
    headers = [_header(path) for path, _ in listings["test"]]
    channels = 1 if all(grey for _, grey in headers) else 3
    sizes = Counter(size for size, _ in headers)
    size = next(iter(sizes))
    if side is None and len(sizes) == 1 and max(size) <= _LARGEST_KEPT_SIDE:
        framing = Framing(size, resize=size)
    else:
        side = side or min(round(median(min(size) for size, _ in headers)), _USUAL_SIDE)
        framing = Framing((side, side), resize=side)
        notes = [
            *notes,
            f"Images of {name} are resized and centre-cropped to {side}×{side} for models that "
            "bring no preprocessing of their own. --image-size changes that.",
        ]
    splits = {
        key: FileSplit([row[0] for row in rows], labels.by_split[key], channels, framing)
        for key, rows in listings.items()
    }
    return assemble(name, splits, labels.class_names, labels.are_names, notes)


def as_seen(image: Image.Image, channels: int) -> Image.Image:
    """Upright, on a white background, and in the mode L, RGB or (for deep images) F."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 255 if values.max() > 1.001 else 1
        return Image.fromarray(values / np.float32(white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def frame(image: Image.Image, framing: Framing) -> Image.Image:
    if isinstance(framing.resize, int):
        shorter = min(image.size)
        width, height = (int(framing.resize * side / shorter) for side in image.size)
    else:
        height, width = framing.resize
    method = Image.Resampling[framing.interpolation.upper()]
    whole = int if framing.round_down else round
    top, left = whole((height - framing.size[0]) / 2), whole((width - framing.size[1]) / 2)
    box = (left, top, left + framing.size[1], top + framing.size[0])
    return image.resize((width, height), method).crop(box)


def to_tensor(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).permute(2, 0, 1)
    return pixels.clamp(0, 1) if image.mode == "F" else pixels / 255


def _header(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright (H, W), and whether the image is grey."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit applies
        with _opened(path) as image:
            # The base class reads the header alone, where PNG's own method would decode.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            height, width = image.size if turned else image.size[::-1]
            return (height, width), image.mode in _GREY_MODES


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Shrink or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Replace or remove it."
        ) from error
