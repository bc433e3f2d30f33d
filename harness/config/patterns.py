"""Wildcards in `--weights`, which stand for a series of checkpoints."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness.config.settings import split_assignment

# Unlike Path, os.path raises no error for a text that is too long or has an unknown ~user.
# ruff: noqa: PTH111, PTH113


def is_pattern(path: Path) -> bool:
    """Return whether the path has a wildcard, and is not the real name of a file."""
    rest = path.relative_to(fixed_folder(path))
    return bool(re.search(r"[*?[]", str(rest))) and not os.path.isfile(path)


def fixed_folder(path: Path) -> Path:
    """Return the deepest folder on the path that exists. Wildcards in its name are plain text."""
    return next(filter(os.path.isdir, path.parents), Path(path.anchor))


def matching_files(pattern: Path) -> Iterator[Path]:
    """Yield the files that match. As in a shell, `*` matches no hidden file."""
    folder = fixed_folder(pattern)
    names = glob.iglob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    return filter(os.path.isfile, (folder / name for name in names))


def has_matches(path: Path) -> bool:
    return is_pattern(path) and any(matching_files(path))


def split_weights(text: str) -> tuple[str, Path]:
    """Split `[NAME=]FILE` as `split_assignment` does, where FILE may be `epoch=*.ckpt`."""
    name, file = split_assignment(text)
    if not os.path.isfile(file):
        for start in [0, *(match.end() for match in re.finditer("=", text))]:
            if has_matches(pattern := Path(os.path.expanduser(text[start:]))):
                return text[:start].removesuffix("="), pattern
    return name, file
