"""Reads and writes config files, which hold the options of a command in TOML."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from harness.config.migration import FORMAT, migrate
from harness.config.patterns import has_matches
from harness.config.readers import as_list
from harness.config.saved_folders import is_saved_model
from harness.config.settings import Settings, flag
from harness.core.errors import InputError
from harness.core.storage import require_format
from harness.data.catalog import find_named
from harness.data.formats.folders import refuse_namesake
from harness.data.limits import MAX_CONFIG_BYTES
from harness.data.text import read_text, require_utf8

_ALIASES = {"model": "models", "datasets": "dataset", "attack": "attacks", "plugins": "plugin"}
_PATH_OPTIONS = (
    "models",
    "surrogate",
    "dataset",
    "ood",
    "out",
    "plugin",
    "weights",
    "classes",
    "hardened",
)
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w*")
_MAX_DOTS = 4000
"""tomllib's memory grows with the square of the dots in a key. We chose a bound that keeps it
under 100 MB, and that leaves room for the most budgets that a run may have."""


def read_config(path: Path, kind: type[Settings] = Settings) -> dict[str, Any]:
    """Return the checked options in a config file, whose paths are relative to the file."""
    return _read_options(read_text(path, MAX_CONFIG_BYTES), path, kind)


def read_out_folder(path: Path) -> str | None:
    """Return the `out` of a config file, even if the file's other lines are faulty."""
    with suppress(InputError):
        for line in read_text(path, MAX_CONFIG_BYTES).splitlines():
            if line.partition("=")[0].strip().lower() == "out":
                return _read_options(line, path, Settings).get("out")
    return None


def _read_options(text: str, path: Path, kind: type[Settings]) -> dict[str, Any]:
    too_deep = InputError(
        f"{path} is nested too deeply, or has over {_MAX_DOTS:,} dots. An option is one value or "
        'a list, such as models = ["kcn", "capsnet"].'
    )
    if text.count(".") > _MAX_DOTS:
        raise too_deep
    try:
        values = _parse_toml(text, path)
        file_format = values.pop("format", FORMAT)
        require_format(file_format, FORMAT, path)
        settings = kind.read(migrate(values, file_format), f"{path}: ")
    except RecursionError as error:
        raise too_deep from error
    return make_paths_absolute(settings.given(), path.parent)


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Return the file's values under the names of the fields of `Settings`."""
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        # The line is quoted by `repr`, which shows invisible characters such as a no-break space.
        number = re.search(r"at line (\d+)", str(error))
        line = " in " + repr(text.split("\n")[int(number[1]) - 1][:200]) if number else ""
        raise InputError(
            f"{path} is not valid TOML: {error}{line}. Use plain spaces and straight quotes, "
            'quote fractions as in eps = ["8/255"], write true and false in lower case, and write '
            "paths with /."
        ) from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        name = _ALIASES.get(name, name)
        if name in values:
            raise InputError(f"{path} sets '{name}' twice. Remove one.")
        if name in _PATH_OPTIONS:
            _refuse_escapes(value, key, path)
        values[name] = value
    return values


def _refuse_escapes(value: Any, key: str, path: Path) -> None:
    r"""Refuse a Windows path such as "runs\new", in which TOML reads `\n` as a line break."""
    for item in value.values() if isinstance(value, dict) else as_list(value):
        if isinstance(item, str) and re.search("[\b\t\n\f\r]", item):
            raise InputError(
                f"{path}: {key} has {json.dumps(item, ensure_ascii=False)}, but in double quotes "
                "a backslash starts an escape. Write the path with /, or in single quotes."
            )


def make_paths_absolute(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the options with `out`, and every path that exists under `folder`, made absolute."""

    def absolute(option: str, text: str) -> str:
        if option == "out":
            return str((folder / Path(text.replace("\\", "/")).expanduser()).absolute())
        if option == "weights":
            return _locate_weights(text, folder)
        if option in ("dataset", "ood") and find_named(text):
            refuse_namesake(text, folder)
            return text
        if option in ("models", "surrogate"):
            return _locate_model(text, folder)
        is_module = option == "plugin" and not text.lower().endswith(".py")
        is_class_name = option == "classes" and len(values["classes"]) > 1
        return text if is_module or is_class_name else _locate(text, folder)

    anchored = dict(values)
    for option in values.keys() & _PATH_OPTIONS:
        texts = [absolute(option, text) for text in as_list(values[option])]
        anchored[option] = texts[0] if isinstance(values[option], str) else texts
    return anchored


def _locate(text: str, folder: Path, is_there: Callable[[Path], bool] = Path.exists) -> str:
    """Return the absolute path if `text` names something under `folder`, and otherwise `text`."""
    for written in (text, text.replace("\\", "/")):
        with suppress(OSError, RuntimeError):  # The text may be too long, or an unknown ~user.
            path = folder / Path(written).expanduser()
            if is_there(path):
                require_utf8(path.absolute())
                return str(path.absolute())
    return text


def _locate_weights(text: str, folder: Path) -> str:
    """Locate the file or pattern in `[NAME=]FILE`, where both parts may contain `=`."""
    starts = [0, *(match.end() for match in re.finditer("=", text))]
    for is_there, start in product((Path.exists, has_matches), starts):
        file = _locate(text[start:], folder, is_there)
        if file != text[start:]:
            return text[:start] + file
    return text


def _locate_model(text: str, folder: Path) -> str:
    """Locate a model's file or folder. A plain word may be a plugin's name, so it is left alone."""
    is_file = _FILE_NAME.fullmatch(text) and os.path.isfile(_locate(text, folder))  # noqa: PTH113
    is_folder = "/" in text.replace("\\", "/") and is_saved_model(_locate(text, folder))
    return _locate(text, folder) if is_file or is_folder else text


def as_config(values: Mapping[str, Any]) -> str:
    """Return the options as TOML, which writes strings, numbers and lists as JSON does."""
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]
    return "\n".join([f"format = {FORMAT}", *lines, ""])


def as_command(values: Mapping[str, Any], command: Sequence[str] = ("evaluate",)) -> str:
    words = ["python", "-m", "harness", *command]
    for name, value in values.items():
        words.append(flag(name))
        if value is not True:
            words += map(str, as_list(value))
    return shlex.join(words)
