"""Image folders, which have a subfolder for each class, perhaps inside train/ and test/."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.split_names import ANY_SPLIT_NAME, best_names, role_of
from harness.data.text import printable, require_utf8

Listing = list[tuple[Path, str]]
"""A listing holds the path and the class of each image."""
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".jp2"),
)
_CLUTTER = ("thumbs.db", "desktop.ini", "readme")
_UNREADABLE_IMAGES = (".heic", ".heif", ".dcm", ".svg", ".cr2", ".nef", ".dng", ".npy")
SEARCH_PATTERNS = ("*", "*/*", "*/*/*", "*/*/*/*")
"""A folder is searched four levels deep. We chose that to cover the usual layouts quickly."""
HIDDEN_PREFIXES = (".", "__")


def list_folder(root: Path) -> tuple[dict[str, Listing], list[str], list[str]]:
    """Return the listing of each split, the names of all class folders, and notes."""
    children = [child for child in visible(root) if child.is_dir()]
    named = [child for child in children if role_of(child.name)]
    # A class may be called "train", as in CIFAR-100. Unlike a split, it holds no folders.
    usual = [child for child in named if child.name.lower() in ANY_SPLIT_NAME]
    roles = {role_of(child.name) for child in named if _holds_folders(child)}
    # Longer names, such as seg_train/ and seg_test/, count as splits only if both roles are there.
    is_paired = len(roles) == 2 and 2 * len(named) >= len(children)
    notes: list[str] = []
    folders = {"test": root}
    if is_paired or any(map(_holds_folders, usual)) or (usual and usual == children):
        folders = _choose_split_folders(root, {child.name: child for child in named}, notes)
        if unused := [printable(c.name) + "/" for c in children if c not in folders.values()]:
            notes.append(
                f"{root} is evaluated on {folders['test'].name}/, and not on "
                f"{short_list(unused)}. To evaluate on another folder, pass its path."
            )
    walks = {split: _Walk(folder) for split, folder in folders.items()}
    listings = {
        split: _list_classes(folders[split], walk, notes, keep_copies=split == "train")
        for split, walk in walks.items()
    }
    return listings, sorted({c.name for walk in walks.values() for c in walk.classes}), notes


def _choose_split_folders(root: Path, named: dict[str, Path], notes: list[str]) -> dict[str, Path]:
    classes = {name: {c.name for c in visible(path) if c.is_dir()} for name, path in named.items()}
    train = best_names(named, "train")[:1]

    def is_unlabelled(name: str) -> bool:
        """Tell whether a split has no class folders, or shares none with another split."""
        others = named if len(classes[name]) == 1 else train
        is_foreign = (len(classes[o]) > 1 and classes[o].isdisjoint(classes[name]) for o in others)
        return not classes[name] or any(is_foreign)

    unlabelled = [name for name in named if role_of(name) == "test" and is_unlabelled(name)]
    test = best_names([name for name in named if name not in unlabelled], "test")
    locations = short_list(
        printable(Path(name, min(classes[name], default=""))) + "/" for name in unlabelled
    )
    if unlabelled and not test:
        raise InputError(
            f"{root} has no labelled test images: those in {locations} are in no class folders of "
            "the data set. Put each image in the folder of its class, add a labelled val/, or "
            "pass a CSV list of path,label."
        )
    if not test:
        raise InputError(
            f"{root} has {train[0]}/ but no test/ or val/. Add one. If the model has not seen "
            f"those images, pass {named[train[0]]}."
        )
    if len(test) > 1:
        raise InputError(f"{root} has several test folders: {short_list(test)}. Pass one.")
    if unlabelled:
        notes.append(f"The images in {locations} of {root} have no labels.")
    return {"test": named[test[0]]} | ({"train": named[train[0]]} if train else {})


def is_image_path(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def refuse_namesake(name: str, folder: Path) -> None:
    """Refuse the name of a built-in data set if `folder` has an image folder of that name."""
    # A folder without images is harmless. For example, torchvision downloads into MNIST/.
    if holds_images(folder / name):
        raise InputError(
            f"'{name}' is both a built-in data set and the folder {folder / name}. For the "
            f"folder, write './{name}'. For the built-in one, rename or move the folder."
        )


def images_under(folder: Path) -> list[Path]:
    """Return the image files in a folder and its subfolders."""
    walk = _Walk(folder)
    files = [child for child in visible(folder) if not child.is_dir()]
    return [*filter(_is_image, chain(files, *map(walk.files, walk.classes)))]


def holds_images(folder: Path) -> bool:
    return any(_is_image(path) for depth in SEARCH_PATTERNS for path in folder.glob(depth))


def _list_classes(folder: Path, walk: "_Walk", notes: list[str], keep_copies: bool) -> Listing:
    rows: Listing = []
    skipped = [child for child in visible(folder) if _is_image(child) and not child.is_dir()]
    for child in walk.classes:
        require_utf8(child)
        files = list(walk.files(child))
        images = [file for file in files if _is_image(file)]
        skipped += [file for file in files if file.suffix.lower() in _UNREADABLE_IMAGES]
        # An empty folder still counts as a class, but a folder of other files may not be one.
        if not images and not all(file.name.lower().startswith(_CLUTTER) for file in files):
            raise InputError(
                f"The class folder {child} holds no images (PNG, JPEG, WebP, TIFF, BMP or GIF). "
                "Add some, or remove it."
            )
        # Links to a training image are a way to give it more weight.
        kept = images if keep_copies else walk.without_copies(images)
        rows += [(image, child.name) for image in kept]
    if not rows:
        raise InputError(
            f"{folder} has no class folders with images. Put each image in a folder named after "
            "its class, or pass a CSV list of path,label."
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
    """A walk lists the files of one split. It follows links, but enters no folder twice."""

    def __init__(self, split: Path) -> None:
        self.repeats: list[Path] = []
        self._above = {folder.resolve() for folder in (split, *split.absolute().parents)}
        self._above |= set(split.resolve().parents)
        self._entered: set[Path] = set()
        folders = [child for child in visible(split) if child.is_dir()]
        # A folder comes before a link to it, whatever their names.
        self.classes = sorted(filter(self._enter, sorted(folders, key=Path.is_symlink)))

    def files(self, folder: Path) -> Iterator[Path]:
        for child in visible(folder):
            if not child.is_dir():
                yield child
            elif self._enter(child):
                yield from self.files(child)

    def without_copies(self, files: list[Path]) -> list[Path]:
        """Return the files, without the links that lead to another of them."""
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
            not any(part.startswith(HIDDEN_PREFIXES) for part in real.relative_to(parent).parts)
            for parent in self._entered.intersection(real.parents)
        )


def _holds_folders(folder: Path) -> bool:
    """Tell whether a folder has subfolders, other than links to itself or its parents."""
    inner = (child.resolve() for child in visible(folder) if child.is_dir())
    return not all(map(folder.resolve().is_relative_to, inner))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def visible(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith(HIDDEN_PREFIXES))
