"""The entry point, which turns whatever the user named or passed into a `Dataset`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from harness.core.errors import InputError
from harness.data import paths
from harness.data.catalog import BY_NAME, find_named
from harness.data.formats.arrays import from_arrays
from harness.data.formats.folders import refuse_namesake
from harness.data.formats.npy import from_npy
from harness.data.formats.pytorch.data_loaders import unwrap_loader
from harness.data.formats.pytorch.datasets import from_torch
from harness.data.formats.tables.hugging_face import from_hugging_face, is_hugging_face
from harness.data.images.channels import convert_channels
from harness.data.named import UnavailableError, load_named
from harness.data.options import ReadingOptions
from harness.data.split_rows import refuse_split_column
from harness.data.splits import Dataset
from harness.data.text import printable


@dataclass(frozen=True)
class Loader(ReadingOptions):
    """A loader reads data sets under the user's options."""

    offline: bool = False

    def load(self, source: Any) -> Dataset:
        """Load a name, a path, data as `harness.evaluate` takes it, or MNIST for None."""
        if source is None:
            refuse_split_column("MNIST", self.split_column)
            data = self._load_default()
        elif isinstance(source, paths.FileGroup):
            with refusing_os_errors("--dataset"):
                data = paths.read_group(source, self)
        elif not isinstance(source, str):
            data = self._from_objects(source)
        elif named := find_named(source):
            refuse_split_column(source, self.split_column)
            refuse_namesake(source, Path())
            data = load_named(named, self.offline)
        else:
            with refusing_os_errors(source):
                data = paths.read_path(source, self)
        return self._apply_options(data)

    def _apply_options(self, data: Dataset) -> Dataset:
        return convert_channels(replace(data, stated_order=self.class_order), self.channels)

    def _load_default(self) -> Dataset:
        try:
            return load_named(BY_NAME["mnist"], self.offline)
        except UnavailableError as error:
            note = f"MNIST could not be had, so this run uses scikit-learn's digits. {error}"
            return replace(load_named(BY_NAME["digits"], self.offline), notes=(note,))

    def _from_objects(self, source: Any) -> Dataset:
        splits = dict(source) if isinstance(source, Mapping) else {"test": source}
        notes = []
        for key, part in splits.items():
            if isinstance(part, DataLoader):
                splits[key], loader_notes = unwrap_loader(part, str(key))
                notes += loader_notes
        parts = splits.values()
        if parts and all(map(is_hugging_face, parts)):
            return from_hugging_face(splits, isinstance(source, Mapping), self, notes)
        if "test" in splits and splits.keys() <= {"test", "train"}:
            refuse_split_column("the data", self.split_column)
            if all(map(is_pair, parts)):
                return self._from_pairs(splits)
            if all(map(is_torch_dataset, parts)):
                return from_torch("dataset", splits, self, notes)
        raise InputError(
            "Give the data as a name, a path, a tuple (images, labels), a torch or Hugging Face "
            "Dataset or a DataLoader, or as a dict with one kind of these under 'test' and 'train'."
        )

    def _from_pairs(self, splits: Mapping[str, tuple[Any, Any]]) -> Dataset:
        """Load (images, labels) pairs, which hold either arrays or the paths of .npy files."""
        if not all(isinstance(part, str | os.PathLike) for part in chain(*splits.values())):
            return from_arrays("arrays", splits, self)
        files = {k: (Path(x).expanduser(), Path(y).expanduser()) for k, (x, y) in splits.items()}
        with refusing_os_errors("the arrays"):
            return from_npy("arrays", files, self)


def data_sources(texts: Sequence[str]) -> list[str | paths.FileGroup]:
    """Return a source for each data set that --dataset names. Several files may make up one."""
    with refusing_os_errors("--dataset"):
        groups = paths.group_files(texts)
    return [group if isinstance(group, str) else paths.FileGroup(group) for group in groups]


def is_pair(part: Any) -> bool:
    return isinstance(part, tuple) and len(part) == 2 and not _holds_datasets(part)


def is_torch_dataset(part: Any) -> bool:
    is_indexed = hasattr(part, "__getitem__") and not hasattr(part, "shape")
    return is_indexed and not is_hugging_face(part) and not _holds_datasets(part)


def _holds_datasets(part: Any) -> bool:
    """Tell whether this is a sequence such as (train, test), which resembles (images, labels)."""
    first = part[0] if isinstance(part, list | tuple) and part else None
    return isinstance(first, DataLoader) or is_hugging_face(first)


@contextmanager
def refusing_os_errors(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file = printable(error.filename or source)
        raise InputError(f"Cannot read {file}: {error.strerror}. Check it.") from error
