"""Which of a data set's named splits are used, and which Parquet files hold them."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.folders import DEPTHS, HIDDEN, SPLIT_NAMES
from harness.data.text import printable

PARQUET_SUFFIXES = (".parquet", ".pq")
_SHARD = re.compile(r"-(\d+)-of-(\d+).*")
_NUMBERING = re.compile(rf"{_SHARD.pattern}|^part[-_.]\d.*|(^|[-_.])\d+$")


def choose_splits(
    names: Collection[str], source: str, how_to_pass: Callable[[str], str]
) -> tuple[dict[str, str], list[str]]:
    """The names that serve as "test" and "train", and notes on the others."""
    chosen: dict[str, str] = {}
    for split, usual in SPLIT_NAMES.items():
        free = [name for name in names if name not in chosen.values()]
        exact = ([name for name in free if name.lower() == word] for word in usual)
        partly = ([name for name in free if word in _words(name)] for word in usual)
        if len(found := next(filter(None, (*exact, *partly)), [])) == 1:
            chosen[split] = found[0]
    if len(names) == 1 and not chosen:
        chosen["test"] = next(iter(names))
    if "test" not in chosen:
        fix = f"To evaluate on one, pass it alone: {how_to_pass(min(names))}" if names else "Add it"
        raise InputError(
            f"{source} has no one split named test or validation, but "
            f"{short_list(names) or 'nothing'}. {fix}."
        )
    unused = [name for name in names if name not in chosen.values()]
    return chosen, [
        f"{source} is evaluated on its split '{chosen['test']}', and not on {short_list(unused)}. "
        f"To evaluate on another, pass it alone: {how_to_pass(name)}."
        for name in unused[:1]
    ]


def is_named_by_split(path: Path, root: Path) -> bool:
    words = _words(_place(path, root)[1])
    return any(word in words for usual in SPLIT_NAMES.values() for word in usual)


def find_parquet(root: Path) -> list[Path]:
    """Also in data/, a configuration's folder and a split's folder, as on the Hub."""
    found = (path for depth in DEPTHS for path in root.glob(depth))
    return sorted(
        path
        for path in found
        if path.suffix.lower() in PARQUET_SUFFIXES
        and not any(part.startswith(HIDDEN) for part in path.relative_to(root).parts)
        and not path.is_dir()
    )


def shards_by_split(root: Path, paths: Sequence[Path]) -> tuple[dict[str, list[Path]], list[str]]:
    places = {path: _place(path, root) for path in paths}
    if len(homes := sorted({home for home, _ in places.values()})) > 1:
        raise InputError(
            f"{root} has Parquet files in several folders: {short_list(map(printable, homes))}. "
            "Pass one of those, or its files."
        )
    groups: dict[str, list[Path]] = {}
    for path in sorted(paths, key=_in_number_order):
        groups.setdefault(places[path][1], []).append(path)
    chosen, notes = choose_splits(groups, str(root), lambda name: _pattern(groups[name]))
    splits = {split: groups[name] for split, name in chosen.items()}
    if gap := _gap(splits["test"]):
        raise InputError(f"{gap}. Fetch the split again, or pass the files that you want.")
    return splits, [note for files in splits.values() for note in notes_on_shards(files)] + notes


def shard_set(path: Path) -> Path:
    """The same for all shards of one split, such as data/test-00000-of-00002.parquet."""
    return path.with_name(_SHARD.sub(r"-of-\2", path.name))


def split_name(path: Path) -> str:
    return _SHARD.sub("", path.stem) or path.stem


def notes_on_shards(paths: Sequence[Path]) -> list[str]:
    if gap := _gap(paths):
        return [f"{gap}, and just these are read."]
    is_plain = len(paths) == 1 or _SHARD.search(paths[0].name)
    return [] if is_plain else [f"The {len(paths)} files {_pattern(paths)} are read as one split."]


def _gap(paths: Sequence[Path]) -> str | None:
    found = [(int(m[1]), int(m[2])) for path in paths if (m := _SHARD.search(path.name))]
    totals, numbers = {total for _, total in found}, {number for number, _ in found}
    if not found or totals == {len(numbers)} == {len(paths)}:
        return None
    names = short_list((printable(path.name) for path in paths), 3)
    return f"The shards {names} in {paths[0].parent} are not one full set of {max(totals)}"


def _place(path: Path, root: Path) -> tuple[Path, str]:
    """The folder that holds all splits, and the name of this file's split."""
    name, folder = _NUMBERING.sub("", path.stem), path.parent
    in_own_folder = any(folder.name.lower() in usual for usual in SPLIT_NAMES.values())
    if folder != root and (not name or (in_own_folder and name in ("data", folder.name))):
        return folder.parent, printable(folder.name)
    return folder, printable(name)


def _pattern(paths: Sequence[Path]) -> str:
    first = paths[0]
    name = _NUMBERING.sub(lambda end: end[0][:1].strip("0123456789") + "*", first.stem)
    return printable(first.with_stem(name) if len(paths) > 1 else first)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _in_number_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))
