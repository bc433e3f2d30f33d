"""From whatever the user named or passed to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.errors import InputError, suggest
from harness.data.arrays import from_arrays
from harness.data.catalog import CATALOG, find_named
from harness.data.csv_lists import list_csv
from harness.data.folders import list_folder
from harness.data.images import from_files
from harness.data.named import UnavailableError, load_named
from harness.data.npz import read_npz
from harness.data.splits import Dataset
from harness.data.torch_datasets import from_torch


@dataclass(frozen=True)
class Loader:
    offline: bool = False
    layout: str | None = None
    image_size: int | None = None
    channels: int | None = None
    white_level: int | None = None
    label_column: str | None = None
    class_order: str | None = None

    def load(self, source: Any) -> Dataset:
        """`source` is a name, a path, (images, labels), a torch Dataset, or None for the default.

        A dict holds arrays or Datasets under "test" and "train".
        """
        if source is None:
            return self._default()
        if isinstance(source, str):
            named = find_named(source)
            return load_named(named, self.offline) if named else self._path(source)
        splits = dict(source) if isinstance(source, Mapping) else {"test": source}
        if "test" in splits and splits.keys() <= {"test", "train"}:
            parts = splits.values()
            if all(isinstance(part, tuple) and len(part) == 2 for part in parts):
                return from_arrays("arrays", splits, self.layout)
            if all(hasattr(part, "__getitem__") and not hasattr(part, "shape") for part in parts):
                return from_torch("dataset", splits, self.layout)
        raise InputError(
            "Give the data as a name, a path, a tuple (images, labels), a torch Dataset, or a dict "
            "with one of those two under 'test' and 'train'."
        )

    def _default(self) -> Dataset:
        try:
            return self.load("mnist")
        except UnavailableError as error:
            note = f"MNIST could not be had, so this run uses scikit-learn's digits. {error}"
            return replace(self.load("digits"), notes=(note,))

    def _path(self, text: str) -> Dataset:
        path = Path(text).expanduser()
        if path.is_dir():
            listings, notes = list_folder(path)
            return from_files(path.resolve().name, listings, self.image_size, notes)
        if not path.exists():
            nearest = suggest(text, (named.info.name for named in CATALOG))
            raise InputError(f"'{text}' is no data set's name, file or folder. {nearest}")
        if path.suffix.lower() == ".npz":
            splits, class_names = read_npz(path)
            return from_arrays(path.stem, splits, self.layout, class_names)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return from_files(path.stem, list_csv(path), self.image_size)
        raise InputError(f"{path} is not an .npz file, a CSV list or an image folder. Pass one.")
