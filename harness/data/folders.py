"""Image folders: one subfolder a class, with or without train/ and test/ above them."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.text import printable, require_utf8

Listing = list[tuple[Path, str]]
"""The path and the label of each image."""
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".jp2"),
)
SPLIT_NAMES = {
    "test": ("test", "testing", "val", "valid", "validation"),
    "train": ("train", "training"),
}
ANY_SPLIT_NAME = frozenset(name for names in SPLIT_NAMES.values() for name in names)
_UNREADABLE_IMAGES = (".heic", ".heif", ".dcm", ".svg", ".cr2", ".nef", ".dng", ".npy")
DEPTHS = ("*", "*/*", "*/*/*", "*/*/*/*")
HIDDEN = (".", "__")


def list_folder(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """The (path, class) pairs of each split, and notes on what was left out."""
    children = {child.name.lower(): child for child in _visible(root) if child.is_dir()}
    folders = {
        split: found[0]
        for split, names in SPLIT_NAMES.items()
        if (found := [children[name] for name in names if name in children])
    }
    # A class may be called "train", as in CIFAR-100. A split holds folders, a class images.
    if not any(map(_holds_folders, folders.values())):
        is_split = children.keys() <= ANY_SPLIT_NAME
        folders = folders if folders and is_split else {"test": root}
    if "test" not in folders:
        raise InputError(
            f"{root} has {folders['train'].name}/ but no test/ or val/. Add one, or pass "
            f"{folders['train']} to evaluate on those images."
        )
    notes: list[str] = []
    unused = [printable(c.name) + "/" for c in children.values() if c not in folders.values()]
    if folders["test"] != root and unused:
        notes.append(
            f"{root} is evaluated on {folders['test'].name}/, and not on {short_list(unused)}. To "
            "evaluate on another folder, pass its path."
        )
    listings = {
        split: _list_classes(folder, notes, keep_copies=split == "train")
        for split, folder in folders.items()
    }
    return listings, notes


def refuse_namesake(name: str, folder: Path) -> None:
    """Refuse the name of a built-in data set where `folder` has an image folder of that name."""
    # Other folders are no rivals: torchvision, for one, downloads into a folder called MNIST.
    if holds_images(folder / name):
        raise InputError(
            f"'{name}' is both a built-in data set and the folder {folder / name}. For the "
            f"folder, write './{name}'. For the built-in one, rename or move the folder."
        )


def holds_images(folder: Path) -> bool:
    return any(_is_image(path) for depth in DEPTHS for path in folder.glob(depth))


def _list_classes(folder: Path, notes: list[str], keep_copies: bool) -> Listing:
    walk = _Walk(folder)
    rows: Listing = []
    skipped = [child for child in _visible(folder) if _is_image(child) and not child.is_dir()]
    for child in walk.classes:
        require_utf8(child)
        files = list(walk.files(child))
        images = [file for file in files if _is_image(file)]
        skipped += [file for file in files if file.suffix.lower() in _UNREADABLE_IMAGES]
        if not images:
            raise InputError(
                f"The class folder {child} holds no images (PNG, JPEG, WebP, TIFF, BMP or GIF). "
                "Add some, or remove it."
            )
        # Links to a training image are a way to give it more weight.
        rows += [(image, child.name) for image in (images if keep_copies else walk.once(images))]
    if not rows:
        raise InputError(
            f"{folder} has no class folders. Put each image in a folder named after its class, "
            "or pass a CSV list of path,label."
        )
    if skipped:
        notes.append(
            f"{len(skipped)} images in {folder.name} were left out, being outside a class folder "
            f"or in a format that cannot be read: {short_list(printable(p.name) for p in skipped)}."
        )
    if links := [printable(link.relative_to(folder)) for link in walk.repeats]:
        notes.append(
            f"These links in {folder.name} were not followed, since they lead back to images "
            f"that are read already: {short_list(links)}."
        )
    return rows


class _Walk:
    """Lists the files of one split. Links are followed, but never to a folder twice."""

    def __init__(self, split: Path) -> None:
        self.repeats: list[Path] = []
        self._above = {place.resolve() for place in (split, *split.absolute().parents)}
        self._above |= set(split.resolve().parents)
        self._entered: set[Path] = set()
        folders = [child for child in _visible(split) if child.is_dir()]
        # A folder comes before a link to it, whatever their names.
        self.classes = sorted(filter(self._enter, sorted(folders, key=Path.is_symlink)))

    def files(self, folder: Path) -> Iterator[Path]:
        for child in _visible(folder):
            if not child.is_dir():
                yield child
            elif self._enter(child):
                yield from self.files(child)

    def once(self, files: list[Path]) -> list[Path]:
        """Without the links that lead to another of these files."""
        links = {file for file in files if file.is_symlink()}
        if not links:
            return files
        originals = {file.resolve() for file in files if file not in links}
        copies = {link for link in links if Path(os.path.realpath(link)) in originals}
        self.repeats += sorted(copies)
        return [file for file in files if file not in copies]

    def _enter(self, folder: Path) -> bool:
        real = folder.resolve()
        is_repeat = real in self._entered or real in self._above
        if is_repeat or (folder.is_symlink() and self._is_reached_without_links(real)):
            self.repeats.append(folder)
            return False
        self._entered.add(real)
        return True

    def _is_reached_without_links(self, real: Path) -> bool:
        return any(
            not any(part.startswith(HIDDEN) for part in real.relative_to(parent).parts)
            for parent in self._entered.intersection(real.parents)
        )


def _holds_folders(folder: Path) -> bool:
    """Apart from links back to itself or above."""
    inner = (child.resolve() for child in _visible(folder) if child.is_dir())
    return not all(map(folder.resolve().is_relative_to, inner))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _visible(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith(HIDDEN))
