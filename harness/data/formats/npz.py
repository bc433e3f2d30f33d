"""NumPy `.npz` files."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import psutil  # type: ignore[import-untyped]
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.data.formats.arrays import require_one_label_each, require_pixel_limit
from harness.data.labels.names import read_name_array
from harness.data.limits import MAX_ARRAY_BYTES
from harness.data.split_rows import is_split_header

_KEYS = [
    *(("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "targets")),
    ("images", "masks"),
]
"""An array of images and its array of labels usually have one of these pairs of names."""
MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
"""Linux's cgroups v2 and v1 state a container's memory limit in these files."""
_Member = TypeVar("_Member")
Splits = dict[str, tuple[NDArray[Any], NDArray[Any]]]


def read_npz(path: Path) -> tuple[Splits, list[str] | None]:
    """Return the images and labels of each split, and the class names if the file has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive)
            if not (pairs := find_pairs(members)):
                found = short_list(name.removesuffix(".npy") for name in members.values())
                raise InputError(
                    f"{path} holds {found or 'nothing'}. Name the arrays x_test and y_test, "
                    "and x_train and y_train if anything is to be trained."
                )
            marks = [name for name in members.values() if is_split_header(Path(name).stem)]
            if marks and pairs == {"test": _find_pair(members, "")}:
                raise InputError(
                    f"{path} has the array '{Path(marks[0]).stem}', so some of its images may be "
                    "training images. Save the test images as x_test and y_test."
                )
            for split, pair in pairs.items():
                images, labels = (_checked_shape(archive, member, path) for member in pair)
                require_one_label_each(images, labels, f"{path}: the {split} split")
                require_pixel_limit(images, str(path))
            splits = {
                split: (_read_array(archive, pair[0], path), _read_array(archive, pair[1], path))
                for split, pair in pairs.items()
            }
            if "classnames" not in members:
                return splits, None
            return splits, read_name_array(_read_array(archive, members["classnames"], path), path)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in memory. Use .npy files, which are read lazily."
        ) from error
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a readable .npz file ({error}). Copy it again, or save it with "
            "numpy.savez."
        ) from error


def peek_labels(path: Path) -> NDArray[Any]:
    """Return the test labels without the images. Masks are large, so zeros stand in for them."""
    with zipfile.ZipFile(path) as archive:
        member = find_pairs(_members(archive))["test"][1]
        shape = _checked_shape(archive, member, path)
        return np.broadcast_to(0, shape) if len(shape) > 2 else _read_array(archive, member, path)


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    return {canonical_name(name.removesuffix(".npy")): name for name in archive.namelist()}


def find_pairs(members: Mapping[str, _Member]) -> dict[str, tuple[_Member, _Member]]:
    """Return each split's images and labels, from arrays keyed by their canonical names."""
    test = _find_pair(members, "test") or _find_pair(members, "val") or _find_pair(members, "")
    train = _find_pair(members, "train")
    return ({"test": test} | ({"train": train} if train else {})) if test else {}


def read_array_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an .npy header's shape, Fortran order flag and type. Pickles are refused."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise InputError(
            f"{name} holds pickled objects, which could run code. "
            "Save it as an array of numbers or strings."
        )
    return header


def _find_pair(members: Mapping[str, _Member], split: str) -> tuple[_Member, _Member] | None:
    for images, labels in _KEYS:
        for pair in ((images + split, labels + split), (split + images, split + labels)):
            if all(key in members for key in pair):
                return members[pair[0]], members[pair[1]]
    return None


def _read_array(archive: zipfile.ZipFile, member: str, path: Path) -> NDArray[Any]:
    _checked_shape(archive, member, path)
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _checked_shape(archive: zipfile.ZipFile, member: str, path: Path) -> tuple[int, ...]:
    """Return the shape in an array's header, after checking that the array can be read."""
    name = member.removesuffix(".npy")
    with archive.open(member) as file:
        shape, _, dtype = read_array_header(file, f"{path}: '{name}'")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{path}: '{name}' takes {size / 2**30:.0f} GiB, over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB. Use .npy files, which are read lazily."
        )
    if size > (stored := archive.getinfo(member).file_size):
        raise InputError(
            f"{path}: '{name}' claims {size:,} bytes but holds {stored:,}, so the file is cut "
            "short or damaged. Copy it again, or save it with numpy.savez."
        )
    if size > (free := _free_memory()):
        raise InputError(
            f"{path}: '{name}' takes {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory "
            "are free. Use .npy files, which are read lazily."
        )
    return tuple(shape)


def _free_memory() -> int:
    """Return the bytes beyond which the system would kill the process without a message."""
    limits = [path.read_text().strip() for path in map(Path, MEMORY_LIMIT_FILES) if path.is_file()]
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return min([int(free), *(int(limit) for limit in limits if limit.isdecimal())])
