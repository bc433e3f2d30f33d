"""Arrays, lists and torch Datasets as sequences of (image, truth), whatever the truth is."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, Subset

from harness.core.errors import InputError
from harness.data.formats import npy, npz
from harness.data.formats.arrays import as_array, require_one_label_each
from harness.data.formats.pytorch import randomness
from harness.data.formats.pytorch.data_loaders import unwrap_loader
from harness.data.formats.pytorch.datasets import is_stream
from harness.data.formats.pytorch.items import as_pair
from harness.data.formats.stored_files import read_head
from harness.data.labels.names import read_name_array
from harness.data.loader import is_pair, is_torch_dataset
from harness.data.options import ReadingOptions
from harness.data.paths import FileGroup, existing_path, local_path
from harness.data.split_rows import refuse_training_file
from harness.data.splits import LazyArray

_PEEKED_ITEMS = 32
"""A quick look reads at most this many items of a torch Dataset. We chose the number."""


@dataclass(frozen=True)
class Pairs:
    name: str
    splits: dict[str, Any]
    """The items under "test" and perhaps "train" are read by index."""
    class_names: Sequence[str] | None = None
    notes: list[str] = field(default_factory=list)


class _Zipped:
    def __init__(self, images: Any, truths: Any, name: str) -> None:
        self.parts = (images, truths)
        shapes = [
            getattr(p, "shape", [len(p)] if isinstance(p, Sequence) else ()) for p in self.parts
        ]
        require_one_label_each(tuple(shapes[0]), tuple(shapes[1]), name)
        self._count: int = shapes[0][0] if shapes[0] else 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        return tuple(
            p[row : row + 1][0] if isinstance(p, LazyArray) else p[row] for p in self.parts
        )


def read_pairs(source: Any, options: ReadingOptions, expected: str) -> Pairs:
    """Read arrays or Python objects. `expected` completes "Give …" for any other source."""
    if isinstance(source, str) and source.lower().endswith(".npz"):
        read_head(path := existing_path(source))
        arrays, names = npz.read_npz(path)
        if "train" not in arrays:
            refuse_training_file(path, options.split_column)
        return Pairs(path.stem, {k: _Zipped(*pair, source) for k, pair in arrays.items()}, names)
    files, names_file = _npy_files(source)
    if files:
        refuse_training_file(first := files["test"][0], options.split_column)
        lazy = {k: [npy.NpyFile(path).lazy() for path in pair] for k, pair in files.items()}
        names = read_name_array(npy.NpyFile(names_file).whole(), names_file) if names_file else None
        splits = {k: _Zipped(x, y, " with ".join(map(str, files[k]))) for k, (x, y) in lazy.items()}
        return Pairs(first.parent.name if isinstance(source, str) else first.stem, splits, names)
    if isinstance(source, str | FileGroup):
        what = source if isinstance(source, str) else source[0]
        raise InputError(f"{what} is not data for this task. Give {expected}.")
    return _from_objects(source, expected)


def _from_objects(source: Any, expected: str) -> Pairs:
    splits = dict(source) if isinstance(source, Mapping) else {"test": source}
    if "test" not in splits or not splits.keys() <= {"test", "train"}:
        raise InputError("Give a dict of data the keys 'test' and perhaps 'train', and no others.")
    name, notes = "arrays" if is_pair(splits["test"]) else "dataset", []
    for key, part in splits.items():
        if isinstance(part, DataLoader):
            part, loader_notes = unwrap_loader(part, key, _only_regroups(part))
            notes += loader_notes
        if is_pair(part):
            part = _Zipped(part[0], part[1], f"{name}: the {key} split")
        if not (is_torch_dataset(part) and hasattr(part, "__len__")) or is_stream(part):
            raise InputError(f"A {type(part).__name__} is not data for this task. Give {expected}.")
        if not len(part):
            raise InputError(f"The {key} split of {name} is empty. Give it at least one image.")
        splits[key] = part
    names = getattr(inner_dataset(splits["test"]), "classes", None)
    are_names = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
    return Pairs(name, splits, names if are_names else None, notes)


def inner_dataset(items: Any) -> Any:
    return inner_dataset(items.dataset) if type(items) is Subset else items


def image_and_truth(item: Any, name: str = "A Dataset") -> tuple[Any, Any]:
    """Split an item. A dict may hold boxes, or a mask in place of a label."""
    if isinstance(item, Mapping) and "boxes" in item and "labels" in item:
        return as_pair(item, name)[0], item
    if isinstance(item, Mapping) and "mask" in item:
        return as_pair({**item, "target": item.get("target", item["mask"])}, name)
    return as_pair(item, name)


def peek_truths(source: Any) -> Iterator[Any]:
    """Yield the truths of the first test images, or none if the source is of another kind."""
    # Whatever goes wrong here is reported by the reader that is then chosen.
    with suppress(Exception):
        part: Any = source["test"] if isinstance(source, Mapping) else source
        part = cast(Any, part.dataset) if isinstance(part, DataLoader) else part
        if isinstance(source, str) and source.lower().endswith(".npz"):
            yield from npz.peek_labels(existing_path(source))
        elif files := _npy_files(source)[0]:
            file = npy.NpyFile(files["test"][1])
            yield from file.lazy()[:1] if len(file.shape) > 2 else file.whole()
        elif is_pair(part):
            yield from part[1].to_numpy() if hasattr(part[1], "to_numpy") else part[1]
        elif not isinstance(part, str | FileGroup) and is_torch_dataset(part):
            generators = randomness.generators_of(part)
            for index in range(min(len(part), _PEEKED_ITEMS)):
                with randomness.seeded(generators, index):
                    truth = image_and_truth(part[index])[1]
                yield truth


def _npy_files(source: Any) -> tuple[dict[str, npy.Pair], Path | None]:
    """Return each split's .npy files and the file of class names, if the source has them."""
    if isinstance(source, FileGroup):
        if source[0].suffix.lower() != ".npy":
            return {}, None
        pairs, names_file = npy.named_pairs(source)
        return pairs or {"test": (source[0], source[1])}, names_file
    if isinstance(source, str):
        folder = local_path(source)
        return npy.named_pairs(sorted(folder.glob("[!.]*.npy")) if folder else [])
    parts = source if isinstance(source, Mapping) else {"test": source}
    if "test" in parts and all(
        is_pair(p) and isinstance(p[0], str | os.PathLike) for p in parts.values()
    ):
        return {
            k: (Path(x).expanduser(), Path(y).expanduser()) for k, (x, y) in parts.items()
        }, None
    return {}, None


def _only_regroups(loader: DataLoader[Any]) -> bool:
    """Tell whether a `collate_fn` hands on an item unchanged, as those for detectors do."""
    with suppress(Exception), randomness.seeded(randomness.generators_of(loader.dataset), 0):
        item = loader.dataset[0]
        batch = loader.collate_fn([item])
        return batch[0] is item or (
            batch[1][0] is item[1] and np.array_equal(as_array(batch[0][0]), as_array(item[0]))
        )
    return False
