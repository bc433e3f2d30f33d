"""Reading `--mean` and `--std`: one value or one for each channel, for all models or by name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from harness.core.errors import InputError


def read_channel_values(option: str, value: Any) -> tuple[str, ...]:
    """Texts of the form `[NAME=]V,V,V`. Values that follow a `NAME=` are that model's too."""
    groups: list[tuple[str, list[float]]] = [("", [])]
    for item in _items(value):
        name, equals, numbers = item.rpartition("=")
        if equals:
            groups.append((name.strip(), []))
        words = re.findall(r"[^\s,;()\[\]]+", re.sub(r"\s*/\s*", "/", numbers))
        groups[-1][1].extend(_number(option, word) for word in words)
    if empty := [name for name, numbers in groups if name and not numbers]:
        raise InputError(f"{option} has no value for {empty[0]}. Write {empty[0]}=0.5.")
    return tuple(
        f"{name}=" * bool(name) + ",".join(f"{number:.7g}" for number in numbers)
        for name, numbers in groups
        if numbers
    )


def channel_values(text: str | None) -> tuple[float, ...] | None:
    return tuple(map(float, text.split(","))) if text else None


def _items(value: Any) -> Iterator[str]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        yield from (f"{name}={','.join(_items(each))}" for name, each in value.items())
    elif isinstance(value, list | tuple):
        yield from (item for each in value for item in _items(each))
    else:
        yield str(value)


def _number(option: str, word: str) -> float:
    top, slash, bottom = word.partition("/")
    try:
        number = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = -1
    if not 0 <= number < float("inf"):
        raise InputError(
            f"{option} has '{word}'. Give numbers from 0 to 1, such as 0.485 or 125/255, with "
            "NAME= before them if they are for one model of several."
        )
    if number > 1:
        raise InputError(
            f"{option} has {word}, but images lie in [0, 1]. For a value on the scale of 0 to "
            f"255, write {number:g}/255."
        )
    if option == "--std" and number < 1e-9:
        raise InputError(f"--std has {word}, and images are divided by it. Give a value above 0.")
    return number
