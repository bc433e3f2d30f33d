"""Finding a folder of images with a folder of masks beside it, and pairing their files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.core.errors import InputError, short_list
from harness.data.formats.folders import holds_images, images_under, visible
from harness.data.labels.names import header_key
from harness.data.split_names import ANY_SPLIT_NAME, role_of
from harness.data.text import printable

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imgdir")
_MASK_FOLDERS = (
    *("masks", "mask", "segmentations", "segmentation", "labels", "label", "annotations"),
    *("anndir", "gt", "groundtruth"),
)
"""The names are in order of preference, and spelled as `header_key` gives them."""
_MASK_SUFFIX = re.compile(r"[-_. ](masks?|seg|segmentation|labels?|labelids|gt|anno?)$", re.I)
_NAMES_FILES = (
    *("maskclasses", "id2label", "classes", "classnames", "labels", "labelnames", "names"),
)
UNSPLIT = ""


class Folders(NamedTuple):
    images: Path
    masks: Path


def find_splits(root: Path) -> dict[str, Folders]:
    """Return the folders of each split that has masks. Data without splits is under `UNSPLIT`."""
    if top := _side_by_side(root):
        inner = {n: Folders(top.images / n, top.masks / n) for n in _split_names(top.images)}
        labelled = {name: pair for name, pair in inner.items() if holds_images(pair.masks)}
        # The masks of all splits may share one folder.
        return (
            labelled
            or {n: Folders(f.images, top.masks) for n, f in inner.items()}
            or {UNSPLIT: top}
        )
    return {name: pair for name in _split_names(root) if (pair := _side_by_side(root / name))}


def other_picture_folders(root: Path) -> list[Path]:
    """Return the subfolders with pictures whose names suggest classes."""
    known = (*_IMAGE_FOLDERS, *_MASK_FOLDERS)
    return [f for f in visible(root) if header_key(f.name) not in known and holds_images(f)]


def pair_files(folders: Folders) -> tuple[list[tuple[Path, Path]], list[str]]:
    """Return each image that has a mask with that mask, and notes on the files left out."""
    images = _by_stem(images_under(folders.images), folders.images)
    masks = _by_stem(images_under(folders.masks), folders.masks)
    pairs: dict[Path, Path] = {}
    unused = []
    for stem, mask in masks.items():
        image = images.get(stem) or images.get(_MASK_SUFFIX.sub("", stem))
        if image is None:
            unused.append(mask)
        elif pairs.setdefault(image, mask) != mask:
            raise InputError(f"{image} has two masks, {pairs[image]} and {mask}. Remove one.")
    if not pairs:
        raise InputError(
            f"No mask in {folders.masks} is named after an image in {folders.images}. Name the "
            "mask of photo.jpg photo.png or photo_mask.png."
        )
    unmasked = [image for image in images.values() if image not in pairs]
    notes = [
        f"{len(files):,} of the {len(all_):,} files in {printable(folder)} have no {lacking} and "
        f"are left out: {short_list((printable(file.name) for file in files), 3)}."
        for files, all_, folder, lacking in (
            (unmasked, images, folders.images, "mask"),
            (unused, masks, folders.masks, "image"),
        )
        if files
    ]
    return [*pairs.items()], notes


def find_names_file(root: Path, masks: Path) -> Path | None:
    """Return the file of class names that lies nearest to the masks."""
    for folder in (masks, *masks.parents):
        texts = (f for f in visible(folder) if f.suffix.lower() in (".json", ".txt", ".csv"))
        files = {header_key(file.stem): file for file in texts}
        if found := next((files[name] for name in _NAMES_FILES if name in files), None):
            return found
        if folder == root:
            break
    # A split's own folder may have been passed.
    is_split = root.resolve().name.lower() in ANY_SPLIT_NAME
    above = root.resolve().parent
    return find_names_file(above, above) if is_split and masks != root else None


def _side_by_side(parent: Path) -> Folders | None:
    children = {header_key(child.name): child for child in visible(parent) if child.is_dir()}
    images, masks = (
        next((children[n] for n in names if n in children and holds_images(children[n])), None)
        for names in (_IMAGE_FOLDERS, _MASK_FOLDERS)
    )
    return Folders(images, masks) if images and masks else None


def _split_names(folder: Path) -> list[str]:
    return [child.name for child in visible(folder) if role_of(child.name) and child.is_dir()]


def _by_stem(files: Sequence[Path], folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        stem = str(file.relative_to(folder).with_suffix(""))
        if found.setdefault(stem, file) != file:
            raise InputError(
                f"{found[stem]} and {file.name} differ only in their suffix, so images and masks "
                "cannot be paired. Rename or remove one."
            )
    return found
