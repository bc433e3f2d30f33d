"""NumPy `.npz` files."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError, some
from harness.core.registry import plain
from harness.data.limits import MAX_ARRAY_BYTES

_KEYS = [("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "targets")]
Splits = dict[str, tuple[NDArray[Any], NDArray[Any]]]


def read_npz(path: Path) -> tuple[Splits, list[str] | None]:
    """The images and labels of each split, and the class names if the file has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {plain(name.removesuffix(".npy")): name for name in archive.namelist()}
            test = _pair(members, "test") or _pair(members, "val") or _pair(members, "")
            if test is None:
                found = some(name.removesuffix(".npy") for name in members.values())
                raise InputError(
                    f"{path} holds {found or 'nothing'}. Name the arrays x_test and y_test, "
                    "and x_train and y_train if anything is to be trained."
                )
            pairs = {"test": test, "train": _pair(members, "train")}
            splits = {
                split: (_array(archive, pair[0], path), _array(archive, pair[1], path))
                for split, pair in pairs.items()
                if pair
            }
            if "classnames" not in members:
                return splits, None
            return splits, _array(archive, members["classnames"], path).astype(str).tolist()
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a readable .npz file ({error}). Copy it again, or save it with "
            "numpy.savez."
        ) from error


def _pair(members: dict[str, str], split: str) -> tuple[str, str] | None:
    for images, labels in _KEYS:
        for pair in ((images + split, labels + split), (split + images, split + labels)):
            if all(key in members for key in pair):
                return members[pair[0]], members[pair[1]]
    return None


def _array(archive: zipfile.ZipFile, member: str, path: Path) -> NDArray[Any]:
    npy = np.lib.format
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    name, size = member.removesuffix(".npy"), math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise InputError(
            f"{path}: '{name}' holds pickled objects, which could run code. "
            "Save it as an array of numbers or strings."
        )
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{path}: '{name}' takes {size / 2**30:.0f} GiB, over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB. Use an image folder, which is read lazily."
        )
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)
