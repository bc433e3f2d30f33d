"""Masks, which hold a class id for each pixel, and the values in them that are ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from harness.core.errors import InputError, short_list
from harness.data.formats.arrays import as_array
from harness.data.images.decoding import Header, open_image, read_header
from harness.data.images.whole_images import TruthForm, needs_turning
from harness.data.labels.names import header_key
from harness.data.limits import MAX_CLASSES
from harness.data.text import printable

IGNORED = 255
"""Pascal VOC and Cityscapes mark the pixels that are not scored with this value."""
_IGNORED_NAMES = ("unlabeled", "unlabelled", "void", "ignore", "ignored")
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF")


@dataclass(frozen=True)
class Masks(TruthForm):
    ignored: tuple[int, ...] = ()
    is_binary: bool = False
    """Whether the masks are black and white, so that 255 is class 1."""

    def ids_in(self, truth: NDArray[Any]) -> list[int]:
        return [int(id_) - 1 for id_ in np.flatnonzero(np.bincount(truth.ravel() + 1))]

    def class_of(self, stored_id: int) -> int:
        if stored_id in self.ignored:
            return -1
        return 1 if self.is_binary and stored_id == IGNORED else stored_id

    def stack(self, truths: Sequence[NDArray[Any]]) -> Tensor:
        masks = np.stack(truths)
        classes = np.array([*map(self.class_of, range(-1, masks.max() + 1))], np.int64)
        return torch.from_numpy(classes[masks + 1])


def interpret_values(
    sources: Mapping[int, str], names: Mapping[int, str], ignore_value: int | None, name: str
) -> tuple[Masks, dict[int, str], list[str]]:
    """Decide what the values in `sources` mean. Return that, the classes' names, and notes."""
    void = [id_ for id_, word in names.items() if header_key(word) in _IGNORED_NAMES]
    ignored = {*void, *([] if ignore_value is None else [ignore_value])}
    values = sources.keys() - ignored - {-1}
    is_binary = IGNORED in values and values <= {0, IGNORED} and len(names) <= 2
    if not is_binary and IGNORED not in names:
        ignored.add(IGNORED)
    form = Masks(tuple(sorted(ignored)), is_binary)
    if not (values := values - ignored):
        raise InputError(f"Every pixel in the masks of {name} is ignored. Give masks of class ids.")
    if not is_binary and set(names) == set(range(top := max(values))) and names:
        raise InputError(
            f"{sources[top]} has the class {top}, but the names end at {top - 1}, so they may all "
            "be off by one. Name every value from 0, with 'background' or 'unlabeled' first if "
            f"that is what 0 means. If {top} is not scored, give --ignore-value {top}."
        )
    notes = []
    if is_binary:
        notes.append(
            f"The masks of {name} hold only 0 and 255, so 255 is read as class 1. To ignore those "
            "pixels, give --ignore-value 255."
        )
    if found := [f"{id_} ({names[id_]})" for id_ in void if id_ in sources]:
        notes.append(f"Pixels of {name} with the value {short_list(found)} are ignored.")
    classes = {form.class_of(id_): word for id_, word in names.items()}
    return form, {id_: word for id_, word in classes.items() if id_ >= 0}, notes


def from_file(path: Path, image: Path, header: Header) -> NDArray[Any]:
    """Read the mask of an image, upright as that is."""
    where, own = f"The mask {printable(path)}", read_header(path)
    with open_image(path) as file:
        is_lossy = file.format in _LOSSY_FORMATS
        mask = np.asarray(ImageOps.exif_transpose(file))
        has_alpha = file.mode in ("LA", "RGBA")
    if is_lossy:
        raise InputError(
            f"{where} is a {file.format} file, whose compression changes class ids. Export the "
            "masks again as PNG."
        )
    if mask.ndim == 3:
        colours = mask[..., :-1] if has_alpha else mask
        is_grey = (colours == mask[..., :1]).all() and not own.cut_to_8_bits
        if not is_grey or (has_alpha and np.ptp(mask[..., -1])):
            raise InputError(
                f"{where} has colours or transparency, and not class ids. Map each colour to its "
                "class id, and save the ids as a grey or palette PNG."
            )
        mask = mask[..., 0]
    if own.orientation not in (1, header.orientation):
        raise InputError(f"{where} has another EXIF orientation than its image. Remove that tag.")
    if own.orientation == 1 and needs_turning(own.size, image, header, "its mask"):
        across, down = header.orientation in (6, 7), header.orientation in (7, 8)
        mask = mask.T[:: -1 if down else 1, :: -1 if across else 1]
    return _checked(mask, header.size, where)


def from_array(stored: Any, size: tuple[int, int], image: str) -> NDArray[Any]:
    mask = np.asarray(stored) if isinstance(stored, Image.Image) else as_array(stored)
    if mask.shape in ((1, *size), (*size, 1)):
        mask = mask.reshape(size)
    return _checked(mask, size, f"{image}: the mask")


def _checked(mask: NDArray[Any], size: tuple[int, int], where: str) -> NDArray[Any]:
    if mask.shape != size:
        raise InputError(
            f"{where} has the shape {mask.shape}, but its image has the height and width {size}. "
            "Give one class id for each pixel. Resize masks only by nearest neighbour."
        )
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and (mask % 1 != 0).any()):
        raise InputError(
            f"{where} holds values that are not whole numbers. Give class ids, and do not scale "
            "or interpolate them, as ToTensor and Resize do."
        )
    if int(mask.max()) >= MAX_CLASSES:
        raise InputError(
            f"{where} holds the value {int(mask.max())}. Give class ids below {MAX_CLASSES:,}."
        )
    return mask.astype(np.int64).clip(min=-1).astype(np.int32)
