"""NumPy `.npz` files."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped]
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.data.arrays import require_one_label_each
from harness.data.limits import MAX_ARRAY_BYTES

_KEYS = [("x", "y"), ("images", "labels"), ("data", "labels"), ("data", "targets")]
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
Splits = dict[str, tuple[NDArray[Any], NDArray[Any]]]


def read_npz(path: Path) -> tuple[Splits, list[str] | None]:
    """The images and labels of each split, and the class names if the file has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                canonical_name(name.removesuffix(".npy")): name for name in archive.namelist()
            }
            test = _pair(members, "test") or _pair(members, "val") or _pair(members, "")
            if test is None:
                found = short_list(name.removesuffix(".npy") for name in members.values())
                raise InputError(
                    f"{path} holds {found or 'nothing'}. Name the arrays x_test and y_test, "
                    "and x_train and y_train if anything is to be trained."
                )
            pairs = {"test": test} | ({"train": p} if (p := _pair(members, "train")) else {})
            for split, pair in pairs.items():
                images, labels = (_checked_shape(archive, member, path) for member in pair)
                require_one_label_each(images, labels, f"{path}: the {split} split")
            splits = {
                split: (_array(archive, pair[0], path), _array(archive, pair[1], path))
                for split, pair in pairs.items()
            }
            if "classnames" not in members:
                return splits, None
            return splits, _array(archive, members["classnames"], path).astype(str).tolist()
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in memory. Use an image folder, which is read lazily."
        ) from error
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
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
    _checked_shape(archive, member, path)
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _checked_shape(archive: zipfile.ZipFile, member: str, path: Path) -> tuple[int, ...]:
    """The shape in an array's header, once it is clear that the array can be read."""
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
    if size > (held := archive.getinfo(member).file_size):
        raise InputError(
            f"{path}: '{name}' claims {size:,} bytes but holds {held:,}, so the file is cut short "
            "or damaged. Copy it again, or save it with numpy.savez."
        )
    if size > (free := _free_memory()):
        raise InputError(
            f"{path}: '{name}' takes {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory "
            "are free. Use an image folder, which is read lazily."
        )
    return tuple(shape)


def _free_memory() -> int:
    """Past this the system would end the process, with no message."""
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return min([int(free), *(int(limit) for limit in limits if limit.isdecimal())])
