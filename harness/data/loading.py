"""From whatever the user named or passed to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.errors import InputError, suggest
from harness.data.arrays import from_arrays
from harness.data.catalog import CATALOG, find_named
from harness.data.channels import with_channels
from harness.data.csv_lists import list_csv
from harness.data.folders import list_folder, refuse_namesake
from harness.data.image_files import from_files
from harness.data.named import UnavailableError, load_named
from harness.data.npz import read_npz
from harness.data.options import ReadingOptions
from harness.data.splits import Dataset
from harness.data.text import printable, require_utf8
from harness.data.torch_datasets import from_torch


@dataclass(frozen=True)
class Loader(ReadingOptions):
    offline: bool = False

    def load(self, source: Any) -> Dataset:
        """`source` is a name, a path, (images, labels), a torch Dataset, or None for the default.

        A dict holds arrays or Datasets under "test" and "train".
        """
        if source is None:
            data = self._default()
        elif not isinstance(source, str):
            data = self._objects(source)
        elif named := find_named(source):
            refuse_namesake(source, Path())
            data = load_named(named, self.offline)
        else:
            try:
                data = self._path(source)
            except OSError as error:
                place = printable(error.filename or source)
                raise InputError(f"Cannot read {place}: {error.strerror}. Check it.") from error
        return with_channels(data, self.channels)

    def _default(self) -> Dataset:
        by_name = {named.info.name: named for named in CATALOG}
        try:
            return load_named(by_name["mnist"], self.offline)
        except UnavailableError as error:
            note = f"MNIST could not be had, so this run uses scikit-learn's digits. {error}"
            return replace(load_named(by_name["digits"], self.offline), notes=(note,))

    def _objects(self, source: Any) -> Dataset:
        splits = dict(source) if isinstance(source, Mapping) else {"test": source}
        if "test" in splits and splits.keys() <= {"test", "train"}:
            parts = splits.values()
            if all(isinstance(part, tuple) and len(part) == 2 for part in parts):
                return from_arrays("arrays", splits, self)
            if all(hasattr(part, "__getitem__") and not hasattr(part, "shape") for part in parts):
                return from_torch("dataset", splits, self)
        raise InputError(
            "Give the data as a name, a path, a tuple (images, labels), a torch Dataset, or a dict "
            "with one of those two under 'test' and 'train'. For a DataLoader, give its .dataset."
        )

    def _path(self, text: str) -> Dataset:
        path = Path(text).expanduser()
        require_utf8(path)
        if path.is_dir():
            require_utf8(name := path.resolve().name)
            listings, notes = list_folder(path)
            return from_files(name, listings, self, notes)
        if not path.exists():
            nearest = suggest(text, (named.info.name for named in CATALOG))
            raise InputError(f"'{text}' is no data set's name, file or folder. {nearest}")
        if path.suffix.lower() == ".npz":
            splits, class_names = read_npz(path)
            return from_arrays(path.stem, splits, self, class_names)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            listings, notes = list_csv(path, self)
            return from_files(path.stem, listings, self, notes)
        raise InputError(f"{path} is not an .npz file, a CSV list or an image folder. Pass one.")
