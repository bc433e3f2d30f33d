"""Choosing the reader for the files or the folder that the user named."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.core.errors import InputError, short_list, suggest
from harness.data.catalog import CATALOG, find_named
from harness.data.formats import npy
from harness.data.formats.arrays import from_arrays
from harness.data.formats.csv.lists import list_csv
from harness.data.formats.csv.rows import LIST_SUFFIXES
from harness.data.formats.folders import holds_images, list_folder
from harness.data.formats.npz import read_npz
from harness.data.formats.stored_files import read_head
from harness.data.formats.tables import shards
from harness.data.formats.tables.arrow import from_saved_folder, is_saved_folder
from harness.data.formats.tables.shards import PARQUET_SUFFIXES, TABLE_SUFFIXES, from_shards
from harness.data.images.image_files import from_folders, from_image_files
from harness.data.options import ReadingOptions
from harness.data.split_rows import refuse_split_column, refuse_training_file
from harness.data.splits import Dataset
from harness.data.text import printable, require_utf8


class FileGroup(list[Path]):
    """Files that make up one data set, such as X.npy and Y.npy, or the shards of a table."""


def group_files(texts: Sequence[str]) -> list[str | list[Path]]:
    """Return one entry for each data set, in which its .npy files or its shards are grouped."""
    tables = [Path(text) for text in texts if Path(text).suffix.lower() in TABLE_SUFFIXES]
    table_keys = shards.dataset_keys(tables)
    # All .npy files go under the key None, and are paired up afterwards.
    groups: dict[Path | str | None, list[str]] = {}
    for text in texts:
        key = table_keys.get(Path(text), None if Path(text).suffix.lower() == ".npy" else text)
        groups.setdefault(key, []).append(text)
    sources: list[str | list[Path]] = []
    for key, group in groups.items():
        if len(group) == 1:
            sources += group
        else:
            paths = [*map(existing_path, group)]
            sources += npy.pair_up(paths) if key is None else [sorted(set(paths))]
    return sources


def read_group(paths: Sequence[Path], options: ReadingOptions) -> Dataset:
    """Read one of the lists of files that `group_files` returns."""
    if paths[0].suffix.lower() == ".npy":
        return npy.read_files(paths, options)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return from_shards(shards.dataset_name(paths), root, paths, options)


def read_path(text: str, options: ReadingOptions) -> Dataset:
    path = existing_path(text)
    if path.is_dir():
        return _read_folder(path, options)
    suffix = path.suffix.lower()
    if suffix in LIST_SUFFIXES:
        if path.is_file() and path.stat().st_size:
            read_head(path)  # A git-LFS pointer or a web page is refused as such.
        files, labels, notes = list_csv(path, options)
        return from_image_files(path.stem, files, labels, options, notes)
    if suffix == ".npz":
        read_head(path)
        refuse_split_column(path, options.split_column)
        splits, class_names = read_npz(path)
        if "train" not in splits:
            refuse_training_file(path, options.split_column)
        return from_arrays(path.stem, splits, options, class_names)
    if suffix == ".npy":
        return read_group(npy.pair_up([path])[0], options)
    if suffix in TABLE_SUFFIXES:
        return read_group([path], options)
    raise InputError(
        f"{path} is not an .npz, .npy, Parquet or Arrow file, a CSV list or a folder. Pass one."
    )


def local_path(source: object) -> Path | None:
    """Return the file or folder that a source names. A built-in data set's name comes first."""
    if not isinstance(source, str) or find_named(source):
        return None
    return existing_path(source)


def existing_path(text: str) -> Path:
    path = Path(text).expanduser()
    require_utf8(path)
    if not path.exists():
        nearest = suggest(text, (named.info.name for named in CATALOG))
        raise InputError(f"'{text}' is no data set's name, file or folder. {nearest}")
    return path


def _read_folder(root: Path, options: ReadingOptions) -> Dataset:
    name = root.resolve().name
    require_utf8(name)
    if is_saved_folder(root):
        return from_saved_folder(name, root, options)
    # Class folders come first, since arrays and tables are often saved beside them.
    try:
        listings, classes, notes = list_folder(root)
    except InputError:
        if data := _read_arrays_or_tables(root, name, options):
            return data
        raise
    # A lone folder of images is not a class if a table beside it gives their labels.
    is_one_class = len({label for _, label in listings["test"]}) == 1
    if is_one_class and (data := _read_arrays_or_tables(root, name, options)):
        return data
    refuse_split_column(root, options.split_column)
    suffixes = (".npy", *PARQUET_SUFFIXES)
    if unread := sorted(path.name for path in root.iterdir() if path.suffix.lower() in suffixes):
        notes.append(
            f"{root} is read as class folders, without {short_list(map(printable, unread))}. To "
            "evaluate on such files, pass their paths."
        )
    return from_folders(name, listings, classes, options, notes)


def _read_arrays_or_tables(root: Path, name: str, options: ReadingOptions) -> Dataset | None:
    arrays = sorted(path for path in root.glob("[!.]*") if path.suffix.lower() == ".npy")
    pairs, names_file = npy.named_pairs(arrays)
    if pairs:
        used = {names_file, *(path for pair in pairs.values() for path in pair)}
        unused = short_list(printable(path.name) for path in arrays if path not in used)
        note = f"{root} is evaluated on {pairs['test'][0].name}, and {unused} are not read."
        return npy.from_npy(name, pairs, options, names_file, [note] if unused else [])
    tables = shards.find_parquet(root)
    has_splits = any(shards.is_named_by_split(path, root) for path in tables)
    if not has_splits and holds_images(root):
        return None
    if tables:
        return from_shards(name, root, tables, options)
    if arrays:
        raise InputError(
            f"{root} holds {short_list(printable(path.name) for path in arrays)}. Name the files "
            "x_test.npy and y_test.npy, or pass two of them, as in --dataset images.npy labels.npy."
        )
    return None
