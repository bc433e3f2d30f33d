"""The texts by which a zero-shot model knows its classes, made from prompts and class names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from harness import DatasetInfo, InputError
from harness.toolkit import import_extra

DEFAULT_PROMPT = "a photo of a {}"
"""This is the default of the CLIP paper (https://arxiv.org/abs/2103.00020), less its full stop."""

_WORDNET_ID = re.compile(r"\An\d{8}(?!\d)")
_NUMBER = re.compile(r"[\d\s.,+-]*")
_DATA_SETS_OF_DIGITS = ("mnist", "svhn", "digits")
"""In these built-in data sets, a class's number is what its images show."""


@dataclass(frozen=True)
class ClassTexts:
    """Each class is described by every prompt, with the words for the class in place of `{}`."""

    prompts: tuple[str, ...]
    words: tuple[str, ...]
    """The words for each class, such as "golf ball"."""
    names: tuple[str, ...]
    """The name of each class, to which the data's classes are matched."""
    notes: tuple[str, ...]

    def by_prompt(self) -> list[list[str]]:
        # `str.format` would fail on any other braces in a prompt.
        return [[prompt.replace("{}", words) for words in self.words] for prompt in self.prompts]

    def describe(self) -> str:
        which = "prompt" if len(self.prompts) == 1 else "mean embedding of the prompts"
        quoted = ", ".join(f"“{prompt}”" for prompt in self.prompts)
        return f"classified zero-shot by the {which} {quoted}"


def class_texts(
    title: str, dataset: DatasetInfo, prompts: Sequence[str], given_names: Sequence[str] | None
) -> ClassTexts:
    """Return the texts for the classes of `--classes`, or else for those of the data."""
    names = tuple(given_names or dataset.class_names)
    are_digits = dataset.name in _DATA_SETS_OF_DIGITS and names == tuple("0123456789")
    if _are_numbers(names) and not are_digits:
        raise InputError(
            f"{title} classifies by the names of the classes, and those of {dataset.name} are only "
            "numbers. Name them in words, in the order of their numbers, as in --classes cat dog."
        )
    if len(names) < 2:
        raise InputError(
            f"{title} needs classes to choose among, and {dataset.name} has only {names[0]}. List "
            "that one and its rivals with --classes."
        )
    if wordless := [name for name in names if not _synonyms(name)]:
        raise InputError(
            f"{title} classifies by the names of the classes, and no words are known for "
            f"'{wordless[0]}'. Name the classes in words with --classes."
        )
    words = tuple(_synonyms(name)[0] for name in names)
    notes = []
    if not prompts:
        notes.append(f"classifies zero-shot by the prompt “{DEFAULT_PROMPT}”. --prompt changes it.")
    if not given_names:
        pairs = zip(words, names, strict=True)
        names = tuple(f"{w}, {name}" if _WORDNET_ID.fullmatch(name) else name for w, name in pairs)
    elif renamed := _renamed(names, dataset.class_names):
        # The data's name becomes a synonym, by which its class is matched to this output.
        names = tuple(f"{n}, {renamed[i]}" if i in renamed else n for i, n in enumerate(names))
        first = min(renamed)
        notes.append(
            f"takes --classes in the order of the data's classes, so that {renamed[first]} is "
            f"called “{words[first]}”."
        )
    return ClassTexts(tuple(prompts) or (DEFAULT_PROMPT,), words, names, tuple(notes))


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, names))


def _synonyms(name: str) -> list[str]:
    """Return the synonyms in a name as plain words, or none for an unknown WordNet id."""
    if _WORDNET_ID.fullmatch(name):
        try:
            name = _wordnet().label_name_to_description(name)
        except KeyError:
            return []
    elif _WORDNET_ID.match(name):  # Words may follow an id, as in n02085620-Chihuahua.
        name = _WORDNET_ID.sub("", name).lstrip("-")
    parts = (" ".join(part.replace("_", " ").split()) for part in name.split(","))
    return [part for part in parts if part]


@cache
def _wordnet() -> Any:
    return import_extra("timm.data", "timm").ImageNetInfo()


def _renamed(given: Sequence[str], of_data: Sequence[str]) -> dict[int, str]:
    """Return by position the data's names that `given` replaces with other words.

    Position counts only if there is one name for each class, and none is out of its place.
    """
    if len(given) != len(of_data) or _are_numbers(of_data):
        return {}

    def spellings(names: Sequence[str]) -> list[set[str]]:
        written = ([*name.split(","), *_synonyms(name)] for name in names)
        return [{re.sub(r"[\W_]", "", part).casefold() for part in parts} for parts in written]

    new, old = spellings(given), spellings(of_data)
    changed = [index for index in range(len(given)) if not new[index] & old[index]]
    all_old = set().union(*old)
    is_reordered = any(new[index] & all_old for index in changed)
    return {} if is_reordered else {index: of_data[index] for index in changed}
