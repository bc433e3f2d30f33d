"""Decoding an image as a viewer displays it. A deep image has more than 8 bits a channel."""

import io
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import Framing
from harness.data.formats.stored_files import HEAD_BYTES, describe_placeholder
from harness.data.formats.tables.table import ImageCell
from harness.data.images.white_levels import SIXTEEN_BITS, find_white_level
from harness.data.limits import MAX_IMAGE_PIXELS
from harness.data.text import printable

ImageSource = Path | ImageCell
WhiteLevels = Mapping[str, int]
"""The white level of deep integer images is under "I", and that of float images under "F"."""
_MAX_RESIZED_PIXELS = 2**26
"""A strip is cropped first if resizing would give more pixels than this (256 MiB in RGB)."""
_KEPT_ASPECT_RATIO = 32
"""A cropped strip keeps this aspect ratio. We chose it to lie far beyond the centre crop."""
_EXIF_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


@dataclass(frozen=True)
class Header:
    """A header holds what can be learnt of an image without decoding its pixels."""

    size: tuple[int, int]
    """The size is the (H, W) of the upright image."""
    grey: bool
    deep: bool
    cut_to_8_bits: bool
    """True if the file has 16 bits a colour, of which Pillow keeps the upper 8."""
    has_alpha: bool
    orientation: int = 1
    """The EXIF tag that turns the stored pixels upright. 1 leaves them as they are."""


def read_header(source: ImageSource) -> Header:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit applies.
        with open_image(source) as image:
            width, height = image.size
            if isinstance(image, TiffImagePlugin.TiffImageFile):  # A TIFF's `size` is upright.
                tags = image.tag_v2
                width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
            raw_modes = " ".join(str(tile[3]) for tile in getattr(image, "tile", ()))
            if isinstance(image, PngImagePlugin.PngImageFile) and _has_late_exif(image):
                image.load()
            # The base class reads the header alone, where PNG's own method would always decode.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            is_sideways = orientation in (5, 6, 7, 8)
            return Header(
                (width, height) if is_sideways else (height, width),
                grey=is_deep(image) or image.mode in ("1", "L", "LA"),
                deep=is_deep(image),
                cut_to_8_bits=not is_deep(image) and any(f";16{end}" in raw_modes for end in "BLN"),
                has_alpha=image.has_transparency_data,
                orientation=orientation if orientation in range(1, 9) else 1,
            )


def _has_late_exif(image: PngImagePlugin.PngImageFile) -> bool:
    """Tell whether EXIF data follows the pixels, where Pillow finds it only by decoding them."""
    if not image.tile or (file := image.fp) is None:
        return False
    # A PNG chunk has 4 bytes of length and 4 of type, then its data, then a 4-byte checksum.
    file.seek(image.tile[0][2] - 8)
    while len(head := file.read(32)) >= 8:
        length, kind = struct.unpack_from(">I4s", head)
        if kind == b"eXIf" or (kind.endswith(b"Xt") and head.startswith(_EXIF_KEYWORDS, 8)):
            return True
        file.seek(length + 12 - len(head), io.SEEK_CUR)
    return False


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image, and turn any failure to decode it into a refusal that names it."""
    content = source if isinstance(source, Path) else source.content()
    head = b""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            head = file.read(HEAD_BYTES)
            with Image.open(file) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise Image.DecompressionBombError
                if image.format == "EPS":  # Pillow would run the file through Ghostscript.
                    raise ValueError("it is a PostScript program")
                yield image
    except Image.DecompressionBombError as error:
        raise InputError(
            f"The image {printable(source)} has more than the limit of {MAX_IMAGE_PIXELS:,} "
            "pixels. Shrink or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = (describe_placeholder(head) or "unknown format") if is_unknown else error
        raise InputError(
            f"Cannot read the image {printable(source)} ({cause}). Replace or remove it."
        ) from error


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def value_range(image: Image.Image) -> tuple[str, float, float]:
    """Return a deep image's kind ("I" or "F"), and its lowest and highest values."""
    values = np.asarray(image)
    return image.mode[0], float(values.min()), float(values.max())


def find_white_levels(
    ranges: Iterable[tuple[str, float, float]], stated: int | None, source: str
) -> tuple[WhiteLevels, list[str]]:
    """Return one level for all images of a kind, so that a dark image stays dark, and notes."""
    by_kind: dict[str, list[float]] = {}
    for kind, *extremes in ranges:
        by_kind.setdefault(kind, []).extend(extremes)
    levels, notes = {}, []
    for kind, extremes in by_kind.items():
        dtype = np.uint16 if kind == "I" else np.float32
        levels[kind], level_notes = find_white_level(np.array(extremes), stated, source, dtype)
        notes += level_notes
    if stated is None and levels.get("F", 1) != 1:
        notes.append(f"{source}: in the float images, 255 is white. --white-level sets it.")
    return levels, notes


def unusual_white_levels(white_levels: WhiteLevels) -> WhiteLevels:
    """Return the levels that a hash of the files must include, as the files do not imply them."""
    usual = {"I": (SIXTEEN_BITS,), "F": (1, 255)}
    return {kind: level for kind, level in white_levels.items() if level not in usual[kind]}


def as_displayed(
    image: Image.Image, channels: int, white_levels: WhiteLevels, *, drop_alpha: bool = False
) -> Image.Image:
    """Return the image upright, on a white background, and in the mode L, RGB or (if deep) F."""
    image = ImageOps.exif_transpose(image)
    if is_deep(image):
        white = white_levels.get(image.mode[0]) or _default_white_level(image)
        return Image.fromarray(np.asarray(image, np.float32) / np.float32(white))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not drop_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("L" if channels == 1 else "RGB")


def _default_white_level(image: Image.Image) -> int:
    """Return the level for a deep image among 8-bit ones, for which none was measured."""
    if image.mode != "F":
        return SIXTEEN_BITS
    return find_white_levels([value_range(image)], None, "A float image")[0]["F"]


def crop_thin_strip(image: Image.Image, framing: Framing) -> Image.Image:
    """Crop a thin strip to its middle, if enlarging all of it would take gigabytes."""
    shorter, longer = sorted(image.size)
    is_cropped = isinstance(framing.resize, int) or framing.fit == "cover"
    if not is_cropped or np.max(framing.resize) ** 2 * longer / shorter <= _MAX_RESIZED_PIXELS:
        return image
    left, top = (max(0, side - _KEPT_ASPECT_RATIO * shorter) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def to_tensor(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).permute(2, 0, 1)
    return pixels.clamp(0, 1) if image.mode == "F" else pixels / 255
