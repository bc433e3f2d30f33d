"""The readers of the fields of `Settings`.

A reader takes a value from the command line, a config file or Python, and returns it in the one
form that a run stores. For a bad value it raises an `InputError`, or a plain `ValueError` whose
message completes "Give ...".
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal

from harness.config.budgets import parse_budgets
from harness.core.errors import InputError
from harness.core.options import convert

Reader = Callable[[Any], Any]
RANDOM_TARGET = "random"
_DURATION = r"(\d+(?:\.\d+)?)(s|min|m|h)"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600}
_INTERPOLATIONS = "nearest|bilinear|bicubic|lanczos|box|hamming"
"""These are the resampling filters of Pillow."""
_SMALLEST_CROP = 0.25
"""We take a smaller share for a mistake, since common evaluation crops keep 0.875 or more."""


def as_list(value: Any) -> list[Any]:
    """Return the items of a list, a tuple or an array. Any other value is a single item."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a name or a path")
    return str(value).strip()


def texts(value: Any) -> tuple[str, ...]:
    """Read one text or several, and drop repeats."""
    return tuple(dict.fromkeys(map(text, as_list(value))))


def names(value: Any) -> tuple[str, ...]:
    """Read names, where "kcn,capsnet" is two. A name that has options is not split at commas."""
    groups = [[item] if "=" in item else item.split(",") for item in texts(value)]
    return texts([name for group in groups for name in group if name.strip()])


def prompts(value: Any) -> tuple[str, ...]:
    given = texts(value)
    if any("{}" not in prompt for prompt in given):
        raise ValueError("a text with {} in place of the class name, such as 'a photo of a {}'")
    return given


def boolean(value: Any) -> bool:
    return bool(convert(value, bool))


def integer(least: int) -> Reader:
    """Return a reader of whole numbers from `least` up to the largest signed 32-bit integer."""

    def read(value: Any) -> int:
        with suppress(ValueError):
            number: int = convert(value, int)
            if least <= number < 2**31:
                return number
        raise ValueError(f"a whole number, {least} or more")

    return read


def share(value: Any) -> float:
    """Read "3%" or 0.03. A bare number from 1 up is refused, as it may be meant either way."""
    word = str(value).strip()
    with suppress(ValueError):
        number = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
        if 0 <= number < 1:
            return number
    raise ValueError("a share below 1, such as 3% or 0.03")


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> Any:
        word = str(value).strip().lower().replace("normalised", "normalized")
        return convert(word, Literal[choices])

    return read


def by_name(read: Reader) -> Reader:
    """Return a reader of `[NAME=]VALUE...` that checks each VALUE with `read`."""

    def read_all(value: Any) -> tuple[str, ...]:
        parts = [str(item).strip().rpartition("=") for item in _assignment_list(value)]
        return tuple(f"{name}{equals}{read(given)}" for name, equals, given in parts)

    return read_all


def files_by_name(value: Any) -> tuple[str, ...]:
    """Read `[NAME=]FILE...`. In a dict, a name may have a list of files."""
    if isinstance(value, Mapping):
        if not all(map(as_list, value.values())):
            raise ValueError("at least one file for each name")
        value = [f"{name}={file}" for name, files in value.items() for file in as_list(files)]
    return texts(value)


def keys_by_name(value: Any) -> tuple[str, ...]:
    """Read `[NAME=]KEY...`, where a key may also be an index."""
    return texts([str(item) if isinstance(item, int) else item for item in _assignment_list(value)])


def _assignment_list(value: Any) -> list[Any]:
    """Return the items of a `[NAME=]VALUE...` option, which Python callers may give as a dict."""
    if isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    return as_list(value)


def budgets(value: Any) -> tuple[float, ...]:
    return parse_budgets(as_list(value))


def threats(value: Any) -> tuple[str, ...]:
    """Read `NAME[:B,B]...`. The budgets are checked, but are kept as they were written."""
    items = [item for given in texts(value) for item in ([given] if ":" in given else names(given))]
    for item in items:
        name, colon, budget_list = item.partition(":")
        if re.fullmatch(r"[\d./,;]+", name):
            raise InputError(
                f"--threats has '{name}' in place of a threat. Write budgets after a colon and "
                "with no spaces, as in linf:0.1,0.3."
            )
        if not name or (colon and not budget_list.strip(" ,;")):
            raise ValueError("NAME or NAME:B,B, as in linf:0.1,0.3")
        if colon:
            parse_budgets([budget_list])
    return tuple(items)


def target(value: Any) -> str:
    if hasattr(value, "item"):
        value = value.item()
    word = str(value).strip()
    if isinstance(value, bool) or not isinstance(value, int | str) or not word:
        raise ValueError("the name or the number of a class, or random")
    return RANDOM_TARGET if word.lower() == RANDOM_TARGET else word


def certifiers(value: Any) -> bool | tuple[str, ...]:
    """Read the methods of `--certify`. True stands for the default methods, and False for none."""
    if isinstance(value, Mapping):
        raise ValueError("a list of names with their options, such as solver:seconds=600")
    words = [str(item).strip().lower() for item in as_list(value)]
    if words == ["true"]:
        return True
    return () if words == ["false"] else names(value)


def detectors(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(map(one_of("squeezing", "mahalanobis"), names(value)))))


def seconds(value: Any) -> float:
    """Read a time. Text must have a unit, since a bare 10 might be meant as minutes."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    word = f"{value:f}s" if type(value) in (int, float) else str(value).replace(" ", "").lower()
    parts = re.findall(_DURATION, word) if re.fullmatch(f"(?:{_DURATION})+", word) else []
    total = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    if not total:
        raise ValueError("a time with its unit, such as 90s, 10m or 1.5h")
    return total


def channel_count(value: Any) -> int:
    return int(one_of("1", "3")(value))


def resize_mode(value: Any) -> str:
    word = str(value).strip().lower()
    match = re.fullmatch(rf"(?:stretch|crop(?::(\d*\.?\d+))?)(?:,(?:{_INTERPOLATIONS}))?", word)
    if not match or not _SMALLEST_CROP <= float(match[1] or 1) <= 1:
        raise ValueError(
            f"stretch, crop, or crop:SHARE with a share from {_SMALLEST_CROP} to 1. "
            "Resize(256) and CenterCrop(224) are crop:0.875"
        )
    return word


def class_names(value: Any) -> tuple[str, ...]:
    """Read class names. Repeats are kept, because two of ImageNet's classes are called crane."""
    return tuple(text(str(item) if type(item) is int else item) for item in as_list(value))
