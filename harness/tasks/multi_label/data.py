"""Images with several labels each, in the formats that a classifier's data has."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import DataLoader

from harness.data.formats.arrays import as_array
from harness.data.formats.csv.rows import LIST_SUFFIXES, read_csv_rows
from harness.data.formats.pairs import peek_truths
from harness.data.formats.tables.arrow import is_saved_folder
from harness.data.formats.tables.dataset import Shards
from harness.data.formats.tables.hugging_face import is_hugging_face
from harness.data.formats.tables.shards import TABLE_SUFFIXES
from harness.data.loader import Loader, refusing_os_errors
from harness.data.options import ReadingOptions
from harness.data.paths import FileGroup, local_path
from harness.data.split_names import ANY_SPLIT_NAME
from harness.data.splits import Dataset, Split
from harness.tasks.inputs import Claim
from harness.tasks.multi_label import formats, matrices

_PEEKED_ROWS = 5000
"""A quick look covers this many rows of labels. We chose it to take a fraction of a second."""


class _Judged(Exception):
    """This ends the reading of a table once its labels have been seen."""


class _Judge(formats.MultiLabelReader):
    verdict = Claim.NO

    def from_tables(
        self, name: str, splits: Shards, image: str, role: str | None, options: ReadingOptions
    ) -> NoReturn:
        self.verdict = formats.choose_in_tables(splits["test"][:1], image, options).claim
        raise _Judged


def claim(source: Any, loader: Loader = Loader()) -> Claim:  # noqa: B008 (It is frozen.)
    """Say whether the data is multi-label. `loader` brings --label-column, if that is given."""
    judge = _Judge()
    with suppress(Exception):
        path = source[0] if isinstance(source, FileGroup) else local_path(source)
        if path and path.suffix.lower() in LIST_SUFFIXES:
            rows = read_csv_rows(path, _PEEKED_ROWS)
            return formats.choose_in_csv(rows, loader, path)[1].claim
        if _holds_tables(path) if path else _is_stored_table(source):
            replace(loader, label_reader=judge).load(source)
        elif (first := as_array(next(truths := peek_truths(source)))).ndim == 1:
            return matrices.claim_flags(
                np.array([first, *map(as_array, islice(truths, _PEEKED_ROWS))])
            )
    return judge.verdict


def _holds_tables(path: Path) -> bool:
    """Look only where tables usually lie, since a search of all class folders would be slow."""
    inner = (path / name for name in ("", "data", "default", *ANY_SPLIT_NAME))
    files = chain(
        [path], *(folder.glob(f"{d}*.parquet") for folder in inner for d in ("", "test/"))
    )
    return is_saved_folder(path) or any(file.suffix.lower() in TABLE_SUFFIXES for file in files)


def _is_stored_table(source: Any) -> bool:
    """Tell whether this is a Hugging Face Dataset without a transform, which would be slow."""
    part = next(iter(source.values())) if isinstance(source, Mapping) else source
    part = part.dataset if isinstance(part, DataLoader) else part
    return is_hugging_face(part) and getattr(part, "format", {}).get("type") != "custom"


def read(source: Any, loader: Loader) -> Dataset:
    with refusing_os_errors(source if isinstance(source, str) else "the data"):
        if (path := local_path(source)) and path.suffix.lower() in LIST_SUFFIXES and path.is_file():
            data = formats.from_csv(path, loader)
        else:
            data = replace(loader, label_reader=formats.MultiLabelReader()).load(source)
    if data.test.labels.ndim == 1:
        data = _one_hot(data)
    return replace(data, info=replace(data.info, task="multi-label"))


def _one_hot(data: Dataset) -> Dataset:
    name, classes = data.info.name, data.info.classes

    def convert(split: Split) -> Split:
        converted = copy.copy(split)
        vars(converted).pop("fingerprint", None)
        converted.labels = matrices.zeros(len(split), classes, name)
        converted.labels[np.arange(len(split)), split.labels] = 1
        return converted

    notes = [f"Each image of {name} has one class, so that label is present and all others absent."]
    train = data.train
    if train and not matrices.fits(len(train), classes):
        notes.append(f"The training split of {name} is left out, as it has too many labels.")
        train = None
    return replace(
        data,
        test=convert(data.test),
        train=convert(train) if train else None,
        notes=(*data.notes, *notes),
    )
