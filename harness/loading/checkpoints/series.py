"""A series: the checkpoints of one model, each of which is evaluated as a model of its own."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from harness.config.patterns import fixed_folder, is_pattern, matching_files
from harness.core.errors import InputError
from harness.data.text import require_utf8
from harness.records.manifest import checkpoint_name

MOST_CHECKPOINTS = 100
"""It is our choice. All checkpoints are in memory at once, and the ranking tests every pair."""
_SUFFIX = re.compile(r"(\.(pt|pth|ckpt|safetensors|bin|tar))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    model: str
    given: tuple[Path, ...]
    """The files and patterns, as `--weights` has them."""
    files: Mapping[str, Path]
    """The file of each checkpoint by the checkpoint's name, in natural order."""

    @property
    def last(self) -> Path:
        return [*self.files.values()][-1]


def file_or_series(model: str, given: Sequence[Path]) -> Path | Series:
    """Return what `--weights` gives one model. A pattern is a series even with one match."""
    if len(set(given)) == 1 and not is_pattern(given[0]):
        return given[0]
    files = {_absolute(file): file for path in given for file in _files_of(path)}
    if len(files) > MOST_CHECKPOINTS:
        raise InputError(
            f"--weights gives {model} more than {MOST_CHECKPOINTS} checkpoints. Give a pattern "
            "that matches fewer, such as 'epoch*0.pt' for every tenth."
        )
    # A label depends on the pattern's folder and not on the matches, so new files rename nothing.
    top = os.path.commonpath([_absolute(fixed_folder(path)) for path in given])
    by_label = {path.relative_to(top).as_posix(): file for path, file in files.items()}
    shortened = {_SUFFIX.sub("", label): file for label, file in by_label.items()}
    by_label = shortened if len(shortened) == len(by_label) else by_label
    labels = sorted(by_label, key=_natural_key)
    return Series(model, tuple(given), {checkpoint_name(model, k): by_label[k] for k in labels})


def _files_of(path: Path) -> list[Path]:
    if not is_pattern(path):
        return [path]
    if not (files := [*islice(matching_files(path), MOST_CHECKPOINTS + 1)]):
        raise InputError(
            f"--weights {path} matches no file. Check the folder and the suffix. For checkpoints "
            "that are folders, name the file in them, as in 'checkpoint-*/model.safetensors'."
        )
    for file in files:
        require_utf8(file)
    return files


def _absolute(path: Path) -> Path:
    """Remove `..` but follow no link, since `last.ckpt` is often a link to another checkpoint."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _natural_key(label: str) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", label.casefold())
    return [int(part) if part.isdecimal() else part for part in parts], label
