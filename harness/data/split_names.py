"""Recognising splits by name. The role of a name is "test", "train" or None."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.labels.names import header_key

SPLIT_NAMES = {
    "test": (
        *("test", "testing", "testset", "holdout", "heldout"),
        *("val", "valid", "validation", "eval", "evaluation"),
    ),
    "train": ("train", "training", "trainset", "trainval"),
}
"""The usual names for each role are listed in order of preference."""
ANY_SPLIT_NAME = frozenset(name for names in SPLIT_NAMES.values() for name in names)


def words_in(name: str) -> list[str]:
    """Return the words of a name in lower case, such as "public" and "test" for `PublicTest2`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def role_of(name: str) -> str | None:
    """Return a name's role. A name with both roles counts as "train", since it includes that."""
    words = {*words_in(name), header_key(name)}
    return next((role for role in ("train", "test") if words & {*SPLIT_NAMES[role]}), None)


def role_of_file(path: Path) -> str | None:
    """Return the role of a file's name, or else of the folder train/ or test/ that holds it."""
    folder = path.absolute().parent.name.lower()
    return role_of(path.stem) or (folder if folder in ("train", "test") else None)


def best_names(names: Collection[str], role: str) -> list[str]:
    """Return the names that fit a role best: `test` beats `val`, which beats `cifar_test`."""
    fitting = [name for name in names if role_of(name) == role]
    exact = ([name for name in fitting if header_key(name) == word] for word in SPLIT_NAMES[role])
    partly = ([name for name in fitting if word in words_in(name)] for word in SPLIT_NAMES[role])
    return next(filter(None, (*exact, *partly)), [])


def choose_labelled_splits(
    names: Collection[str], source: object, may_be_training: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the names that serve as "test" and "train", of those splits that have labels."""
    test, train = (best_names(names, role) for role in ("test", "train"))
    if not test and len(train) == 1 and may_be_training:
        return {"test": train[0]}, []
    if len(test) != 1:
        raise InputError(
            f"{source} has no one labelled split named test or val, but {short_list(names)}. "
            + (
                "Keep only one of them."
                if test
                else "Add one. If the model has not seen the "
                "training images, give --split-column none."
            )
        )
    chosen = {"test": test[0]} | ({"train": train[0]} if train else {})
    unused = short_list(name for name in names if name not in chosen.values())
    note = f"{source} is evaluated on its split '{test[0]}', and not on {unused}."
    return chosen, [note] if unused else []


def choose_splits(
    names: Collection[str], source: str, how_to_pass: Callable[[str], str]
) -> tuple[dict[str, str], list[str]]:
    """Return the names that serve as "test" and "train", and a note on the unused ones.

    `how_to_pass` gives what the user would write to evaluate on one named split alone.
    """
    if len(names) == 1:  # A column may still divide the rows of this one split.
        return {"test": next(iter(names))}, []
    best = {split: best_names(names, split) for split in SPLIT_NAMES}
    chosen = {split: found[0] for split, found in best.items() if len(found) == 1}
    if "test" not in chosen:
        first = min(names, key=lambda name: (role_of(name) == "train", name), default=None)
        fix = f"To evaluate on one, pass it alone: {how_to_pass(first)}" if first else "Add it"
        raise InputError(
            f"{source} has no one split named test or validation, but "
            f"{short_list(names) or 'nothing'}. {fix}."
        )
    unused = [name for name in names if name not in chosen.values()]
    if not unused:
        return chosen, []
    return chosen, [
        f"{source} is evaluated on its split '{chosen['test']}', and not on {short_list(unused)}. "
        f"To evaluate on another, pass it alone: {how_to_pass(unused[0])}."
    ]
