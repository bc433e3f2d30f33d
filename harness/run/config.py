"""Config files: the options of `evaluate` in TOML."""

import json
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.storage import require_format
from harness.data.catalog import find_named
from harness.data.limits import MAX_CONFIG_BYTES
from harness.data.text import read_text
from harness.run.settings import Settings, flag

FORMAT = 1
_ALIASES = {"model": "models", "datasets": "dataset", "attack": "attacks", "plugins": "plugin"}
_TOKEN = re.compile(
    r"""(?P<kept>\#.*|'[^'\n]*')|(?P<string>"(?:\\"(?=[^\n]*"[\s,\]}]*$)|[^"\n])*")"""
    r"""|(?P<fraction>\b[\d.]+ */ *[\d.]+)|(?P<boolean>\b(?i:true|false)\b)""",
    re.MULTILINE,
)


def read_config(path: Path) -> dict[str, Any]:
    """The checked options in this file. Its paths are relative to the file."""
    text = read_text(path, MAX_CONFIG_BYTES)
    if '"' not in text:  # word processors curl every quotation mark
        text = text.translate(str.maketrans("“”", '""'))
    try:
        table = tomllib.loads(_TOKEN.sub(_as_toml, text.replace("\xa0", " ")))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write lines such as models = ["kcn", "capsnet"].'
        ) from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if (name := _ALIASES.get(name, name)) in values:
            raise InputError(f"{path} sets '{name}' twice. Remove one.")
        values[name] = value
    require_format(values.pop("format", FORMAT), FORMAT, path)
    return anchor(Settings.read(values, f"{path}: ").given(), path.parent)


def _as_toml(token: re.Match[str]) -> str:
    """Mend what people write and TOML forbids or misreads: 8/255, True and "C:\\data\\new"."""
    text = token[0]
    if token.lastgroup == "fraction":
        return f'"{text}"'
    if token.lastgroup == "string" and "\\" in re.sub(r'\\[\\"](?!$)|\\\\', "", text):
        return json.dumps(text[1:-1], ensure_ascii=False)
    return text.lower() if token.lastgroup == "boolean" else text


def anchor(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The options with every path that exists under `folder` made absolute."""

    def locate(text: str) -> str:
        for written in (text, text.replace("\\", "/")):
            if (path := folder / Path(written).expanduser()).exists():
                return str(path.absolute())
        return text

    def assignment(text: str) -> str:
        cuts = [(text[: at + 1], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
        return next((name + locate(file) for name, file in cuts if locate(file) != file), text)

    def model(text: str) -> str:
        return locate(text) if text.lower().endswith(".pt2") else text

    def data(text: str) -> str:
        return text if find_named(text) else locate(text)

    def plugin(text: str) -> str:
        return locate(text) if text.lower().endswith(".py") else text

    def out(text: str) -> str:
        return str((folder / Path(text.replace("\\", "/")).expanduser()).absolute())

    rules = {"models": model, "surrogate": model, "dataset": data, "ood": data, "out": out}
    rules |= {"plugin": plugin, "weights": assignment}
    anchored = dict(values)
    for name in rules.keys() & values.keys():
        value = values[name]
        anchored[name] = (
            rules[name](value) if isinstance(value, str) else [*map(rules[name], value)]
        )
    return anchored


def as_config(values: Mapping[str, Any]) -> str:
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]
    return "\n".join([f"format = {FORMAT}", *lines, ""])


def as_command(values: Mapping[str, Any]) -> str:
    words = ["python", "-m", "harness", "evaluate"]
    for name, value in values.items():
        words.append(flag(name))
        if value is not True:
            words += map(str, value if isinstance(value, list | tuple) else [value])
    return shlex.join(words)
