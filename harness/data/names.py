"""Class names, in the forms in which Datasets and models keep them."""

from collections.abc import Iterable, Mapping
from typing import Any

from harness.core.registry import canonical_name


def spelled_out(classes: Iterable[Any]) -> tuple[str, ...]:
    """One text a class, in the order of their labels. Synonyms are joined with commas."""
    if isinstance(classes, Mapping):
        if all(isinstance(label, int) for label in classes.values()):
            classes = sorted(classes, key=classes.__getitem__)
        elif all(str(label).isdecimal() for label in classes):
            classes = [classes[label] for label in sorted(classes, key=int)]
    return tuple(
        ", ".join(map(str, name)) if isinstance(name, list | tuple) else str(name)
        for name in classes
    )


def synonyms(name: str) -> set[str]:
    """The plain spellings in "tench, Tinca tinca"."""
    return {canonical_name(part) for part in name.split(",")} - {""}
