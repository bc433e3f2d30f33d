"""Files of adversarial images. They may exceed memory, so they go one budget at a time."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

FILE_FORMATS = ("png", "jpeg")
JPEG_QUALITY = 75
_IMAGES = "images.npy"


@contextmanager
def writing(
    file: IO[bytes], shape: tuple[int, ...], others: Mapping[str, NDArray[Any]]
) -> Iterator[IO[bytes]]:
    """An .npz that is open for the float32 bytes of `images`, which has this shape.

    `others` are written last, so the caller may still add to them.
    """
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(_IMAGES, "w", force_zip64=True) as member:
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            yield member
        for name, array in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def each_budget(path: Path) -> Iterator[NDArray[np.float32]]:
    with zipfile.ZipFile(path) as archive, archive.open(_IMAGES) as member:
        np.lib.format.read_magic(member)
        (budgets, *shape), _, dtype = np.lib.format.read_array_header_1_0(member)
        for _ in range(budgets):
            content = member.read(math.prod(shape) * dtype.itemsize)
            yield np.frombuffer(content, dtype).reshape(shape).astype(np.float32)


def proposals_name(budget_place: int) -> str:
    """The array of what the attack proposed at one budget, under a threat that is no ball."""
    return f"proposals_{budget_place}"


def verdicts_name(file_format: str, budget_place: int) -> str:
    """The array of the predictions at one budget, after each image was saved in this format."""
    return f"{file_format}_{budget_place}"
