"""Image folders: one subfolder a class, with or without train/ and test/ above them."""

from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import InputError, some
from harness.data.images import Listing

IMAGE_SUFFIXES = frozenset(
    [
        ".png",
        ".jpg",
        ".jpeg",
        ".jfif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".ppm",
        ".pgm",
        ".pbm",
        ".jp2",
    ]
)
SPLIT_NAMES = {
    "test": ("test", "testing", "val", "valid", "validation"),
    "train": ("train", "training"),
}
_UNREADABLE_IMAGES = (".heic", ".heif", ".dcm", ".svg", ".cr2", ".nef", ".dng", ".npy")


def list_folder(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """The (path, class) pairs of each split, and notes on what was left out."""
    children = {child.name.lower(): child for child in _visible(root) if child.is_dir()}
    folders = {
        split: found[0]
        for split, names in SPLIT_NAMES.items()
        if (found := [children[name] for name in names if name in children])
    }
    # A class may be called "train", as in CIFAR-100. A split holds folders, a class images.
    if not any(child.is_dir() for folder in folders.values() for child in _visible(folder)):
        is_split = children.keys() <= {name for names in SPLIT_NAMES.values() for name in names}
        folders = folders if folders and is_split else {"test": root}
    if "test" not in folders:
        raise InputError(
            f"{root} has {folders['train'].name}/ but no test/ or val/. Add one, or pass "
            f"{folders['train']} to evaluate on those images."
        )
    notes: list[str] = []
    return {split: _list_classes(folder, notes) for split, folder in folders.items()}, notes


def _list_classes(folder: Path, notes: list[str]) -> Listing:
    rows: list[tuple[Path, str]] = []
    skipped = []
    for child in _visible(folder):
        if not child.is_dir():
            skipped += [child] if child.suffix.lower() in IMAGE_SUFFIXES else []
            continue
        files = list(_files(child))
        images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        skipped += [file for file in files if file.suffix.lower() in _UNREADABLE_IMAGES]
        if not images:
            raise InputError(
                f"The class folder {child} holds no images (PNG, JPEG, WebP, TIFF, BMP or GIF). "
                "Add some, or remove it."
            )
        rows += [(image, child.name) for image in images]
    if not rows:
        raise InputError(
            f"{folder} has no class folders. Put each image in a folder named after its class, "
            "or pass a CSV list of path,label."
        )
    if skipped:
        notes.append(
            f"{len(skipped)} images in {folder.name} were left out, being outside a class folder "
            f"or in a format that cannot be read: {some(path.name for path in skipped)}."
        )
    return rows


def _visible(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "__")))


def _files(folder: Path) -> Iterator[Path]:
    for child in _visible(folder):
        yield from _files(child) if child.is_dir() else [child]
