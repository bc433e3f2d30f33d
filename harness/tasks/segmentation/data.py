"""Images with masks, from folders, arrays or a torch Dataset."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.data.formats.arrays import as_array
from harness.data.formats.folders import images_under
from harness.data.formats.pairs import peek_truths, read_pairs
from harness.data.images.decoding import open_image
from harness.data.images.whole_images import WholeFiles, WholeImageSplit, assemble_whole
from harness.data.images.whole_items import WholeItems
from harness.data.labels.class_lists import read_class_ids
from harness.data.loader import Loader, refusing_os_errors
from harness.data.options import ReadingOptions
from harness.data.paths import local_path
from harness.data.split_names import choose_labelled_splits, role_of
from harness.data.split_rows import NO_COLUMN, refuse_split_column
from harness.data.splits import Dataset
from harness.tasks.inputs import Claim
from harness.tasks.segmentation import mask_folders, masks
from harness.tasks.segmentation.mask_folders import UNSPLIT, Folders

EXPECTED = "a folder with images/ and masks/, or arrays or a torch Dataset of images and masks"


def claim(source: Any) -> Claim:
    with suppress(Exception):
        root = local_path(source)
        if root and root.is_dir() and (splits := mask_folders.find_splits(root)):
            # A training split may be huge, so it is looked at only if there is no other.
            return _claim_folders(splits[min(splits, key=lambda n: role_of(n) == "train")], root)
        truth = as_array(next(peek_truths(source)))
        if truth.dtype.kind in "biuf" and sum(side > 1 for side in truth.shape) > 1:
            return Claim.YES
    return Claim.NO


def _claim_folders(folders: Folders, root: Path) -> Claim:
    """Tell masks from a class that is called "masks", whose files look like the other classes'."""
    mask_paths = images_under(folders.masks)
    with open_image(mask_paths[0]) as first:
        looks_like_mask = first.format != "JPEG" and len(first.getbands()) == 1
    try:
        mask_folders.pair_files(folders)
    except InputError:
        return Claim.MAYBE if looks_like_mask else Claim.NO
    beside = folders.masks.parent if folders.masks.parent == folders.images.parent else root
    if mask_folders.other_picture_folders(beside):
        return Claim.MAYBE if looks_like_mask else Claim.NO
    return Claim.YES


def read(source: Any, loader: Loader) -> Dataset:
    refuse_split_column("data for segmentation", loader.split_column)
    with refusing_os_errors("the data"):
        root = local_path(source)
        if root and root.is_dir() and (splits := mask_folders.find_splits(root)):
            return _from_folders(root, splits, loader)
        pairs = read_pairs(source, loader, EXPECTED)
    load = {
        key: partial(
            WholeItems,
            items,
            masks.from_array,
            masks.Masks(),
            pairs.name,
            may_be_random=key != "test",
        )
        for key, items in pairs.splits.items()
    }
    names = dict(enumerate(pairs.class_names or ()))
    return _assemble(
        pairs.name, load["test"](loader), load.get("train"), names, loader, pairs.notes
    )


def _from_folders(root: Path, splits: Mapping[str, Folders], options: ReadingOptions) -> Dataset:
    chosen, notes = {"test": UNSPLIT}, list[str]()
    if UNSPLIT not in splits:
        chosen, notes = choose_labelled_splits(splits, root, options.split_column == NO_COLUMN)
    name, folders = root.resolve().name, splits[chosen["test"]]
    names_file = mask_folders.find_names_file(root, folders.masks)
    names = read_class_ids(names_file) if names_file else {}
    test = _load_folders(folders, name, options)
    train = partial(_load_folders, splits[chosen["train"]], name) if "train" in chosen else None
    return _assemble(name, test, train, names, options, notes)


def _load_folders(folders: Folders, name: str, options: ReadingOptions) -> WholeImageSplit:
    with refusing_os_errors(name):
        files, notes = mask_folders.pair_files(folders)
    split = WholeFiles(files, masks.from_file, masks.Masks(), name, options)
    split.notes += notes
    return split


def _assemble(
    name: str,
    test: WholeImageSplit,
    load_train: Callable[[ReadingOptions], WholeImageSplit] | None,
    names: Mapping[int, str],
    options: ReadingOptions,
    notes: Sequence[str],
) -> Dataset:
    test.form, names, more = masks.interpret_values(
        test.stored_ids, names, options.ignore_value, name
    )
    return assemble_whole(name, "segmentation", test, load_train, names, options, [*notes, *more])
