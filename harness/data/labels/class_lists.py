"""Reading lists of class names: --classes for a model's outputs, and a data set's own list."""

import ast
import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.data.formats.stored_files import read_head
from harness.data.labels import imagenet
from harness.data.labels.names import header_key, normalise_names
from harness.data.limits import MAX_CLASSES, MAX_DESCRIPTION_BYTES
from harness.data.text import read_text

_FILE_NAME = re.compile(r".*\.(txt|json|csv|tsv|names|ya?ml)", re.IGNORECASE)
_INDEXED = (
    re.compile(r"\"?(?P<index>\d{1,9})(\.0)?\"?(\s*[,;:|]\s*|[.)]?\s+)(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*\S)\s*[,;:|\t]\s*\"?(?P<index>\d{1,9})\"?"),
)
"""These patterns match a line with an index before the name, and with one after it."""
_MARKUP = ("# ", "```", "sep=")
_HEADERS = ("class", "classes", "classname", "classnames", "label", "labels", "name", "names")
_NESTING_KEYS = ("id2label", "classtoidx", "label2id", *_HEADERS)
"""A JSON object may hold the names under one of these keys, as a config.json does."""


def read_classes(texts: Sequence[str]) -> tuple[str, ...]:
    """Return the class names. `texts` holds the names, one comma-separated list, or a path."""
    path = Path(os.path.expanduser(texts[0]))  # noqa: PTH111 (Path raises on an unknown user.)
    source, names = "--classes", texts
    if len(texts) == 1:
        if os.path.isfile(path):  # noqa: PTH113 (Path raises on long names.)
            source = f"--classes {path}"
            names = _from_file(path, source)
        elif "," not in texts[0] or _FILE_NAME.fullmatch(texts[0]):
            raise InputError(
                f"--classes: there is no file {texts[0]}. Give the path of a list of the model's "
                "classes, or all their names, as in --classes cat dog."
            )
        else:
            names = _split_line(texts[0].strip("[]"), ",")
    names = normalise_names(map(_unquote, names))
    if len(names) < 2 or not all(names):
        raise InputError(
            f"{source} has {'a blank name' if len(names) > 1 else 'fewer than two names'}. Name "
            "each class of the model, in the order of its outputs."
        )
    return names


def read_class_ids(path: Path) -> dict[int, str]:
    """Return the name of each class id in a file. Unlike a model's outputs, ids may have gaps."""
    source, lines = str(path), _read_lines(path)
    pairs: Sequence[tuple[Any, Any]] = ()
    if not _is_literal(lines, path):
        lines = [line.rstrip(",;").strip() for line in lines]
        pairs = (
            () if any(map(_has_extra_column, lines)) else next(_indexed_lines(lines), ((), 0))[0]
        )
    elif isinstance(value := _unnest(_parse_literal("\n".join(lines), source)), Mapping):
        is_reversed = all(type(index) is int for index in value.values())
        pairs = [(v, k) if is_reversed else (k, v) for k, v in value.items()]
    return names_by_id(pairs or [*enumerate(_from_file(path, source))], source)


def names_by_id(pairs: Sequence[tuple[Any, Any]], source: str) -> dict[int, str]:
    """Check pairs of a class id and a name."""
    names: dict[int, str] = {}
    for index, name in pairs:
        if not re.fullmatch(r"[0-9]{1,9}", str(index)) or int(index) >= MAX_CLASSES:
            raise InputError(
                f"{source} has the class id {index!r}. Give whole numbers from 0 to "
                f"{MAX_CLASSES - 1}."
            )
        if not _is_name(name) or name == "":
            raise InputError(f"{source}: class {index} has no name. Give it one, in quotes.")
        if int(index) in names:
            raise InputError(f"{source} has the class id {index} twice. Give each id one name.")
        names[int(index)] = _unquote(unicodedata.normalize("NFKC", normalise_names([name])[0]))
    if not names:
        raise InputError(f"{source} names no classes. Add their names.")
    return names


def _read_lines(path: Path) -> list[str]:
    if path.stat().st_size:
        read_head(path)
    content = read_text(path, MAX_DESCRIPTION_BYTES)
    lines = (line.strip("\u200b\ufeff \t") for line in content.split("\n"))
    return [line for line in lines if line.strip(",; ") and not line.startswith(_MARKUP)]


def _is_literal(lines: Sequence[str], path: Path) -> bool:
    opening = re.match(r"\{|\[\s*[\"'\d\[{\]]", "\n".join(lines[:2]))
    return bool(opening) or path.suffix.lower() == ".json"


def _from_file(path: Path, source: str) -> Sequence[str]:
    kept = _read_lines(path)
    text = "\n".join(kept)
    if _is_literal(kept, path):
        return _from_literal(_parse_literal(text, source), source)
    if len(kept) == 1:
        return _split_line(text, max(",;\t", key=text.count))
    return _from_lines([line.rstrip(",;").strip() for line in kept], source)


def _parse_literal(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # A dict that Python printed has other quotation marks, and bare numbers for keys.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
        raise InputError(
            f"{source} is not valid JSON ({error}). Correct it, or list one name a line."
        ) from error


def _unnest(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    inner = {header_key(str(k)): v for k, v in value.items() if isinstance(v, list | dict)}
    return next((inner[key] for key in _NESTING_KEYS if key in inner), value)


def _from_literal(value: Any, source: str) -> Sequence[str]:
    if isinstance(value := _unnest(value), Mapping):
        # Whole numbers among the values are outputs, as in class_to_idx, even under numbered keys.
        forms = [[*value.items()], [(index, name) for name, index in value.items()]]
        if all(type(index) is int for index in value.values()):
            forms.reverse()
        orders = (names for form in forms if (names := _order_by_index(form)) is not None)
        if (value := next(orders, None)) is None:
            raise _numbering_error(source)
    if not isinstance(value, list | tuple) or not all(map(_is_name, value)):
        raise InputError(
            f"{source} is no list of names. Give a JSON list, an object from each output's "
            "number to its name or the reverse, or one name a line."
        )
    return normalise_names(value)


def _from_lines(lines: Sequence[str], source: str) -> Sequence[str]:
    if line := next(filter(_has_extra_column, lines), None):
        raise InputError(
            f"{source} has more than two columns in the line '{line[:80]}', so the class "
            "name is unclear. Keep only the number and the name, and put a name that has a comma "
            "in double quotation marks."
        )
    for pairs, titles in _indexed_lines(lines):
        if (names := _order_by_index(pairs)) is not None:
            return names
        if [int(index) for index, _ in pairs] == [*range(1, len(pairs) + 1)]:
            return [name for _, name in pairs]
        if titles or re.search(r"[,;:|\t]", lines[0]):
            raise _numbering_error(source)
    if lines and header_key(lines[0]) in _HEADERS:
        lines = lines[1:]
    return [re.sub(rf"^({imagenet.ID.pattern})\s+", r"\1, ", line) for line in lines]


def _indexed_lines(lines: Sequence[str]) -> Iterator[tuple[list[tuple[str, str]], int]]:
    """Yield each way to read the lines as (index, name), with the number of titles above them."""
    for pattern in _INDEXED:
        matches = [pattern.fullmatch(line) for line in lines]
        pairs = [(match["index"], match["name"]) for match in matches if match]
        first = next((position for position, match in enumerate(matches) if match), 0)
        # Only titles may precede the indexed lines, and nothing else may follow them.
        if len(pairs) <= max(1, first - 1) or not all(matches[first:]):
            continue
        # In "1 euro" and "2 euro", the number is part of the name.
        if len({name for _, name in pairs}) >= 0.9 * len(pairs):
            yield pairs, first


def _has_extra_column(line: str) -> bool:
    """Tell whether a line has an index and two other fields. Synonyms may follow an ImageNet id."""
    splits = (re.findall(rf'(?:"[^"]*"|[^{delimiter}])+', line) for delimiter in ",;|\t")
    return not imagenet.ID.search(line) and any(
        len(fields) > 2 and any(re.fullmatch(r'[ "]*\d+(\.0)?[ "]*', field) for field in fields)
        for fields in splits
    )


def _order_by_index(pairs: Iterable[tuple[Any, Any]]) -> list[Any] | None:
    """Return the names of (index, name) pairs in order, if the indices are 0, 1, 2, …."""
    numbered = [(str(index).lstrip("0") or "0", name) for index, name in pairs]
    names = dict(numbered)
    wanted = [*map(str, range(len(numbered)))]
    return [names[index] for index in wanted] if names.keys() == set(wanted) else None


def _numbering_error(source: str) -> InputError:
    return InputError(
        f"{source} does not number its classes 0, 1, 2, … with each number once, so the "
        "order of the outputs is unknown. Number them so, or list one name a line in that order."
    )


def _is_name(value: Any) -> bool:
    synonyms = value if isinstance(value, list | tuple) else [value]
    return all(type(name) in (str, int) for name in synonyms)


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.replace("\n", delimiter).rstrip(delimiter + " ")
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _unquote(name: str) -> str:
    """Remove quotation marks, and the comma that a shell leaves in `--classes cat, dog`."""
    name = name.strip().rstrip(",")
    return name[1:-1] if len(name) > 1 and name[0] + name[-1] in ("''", '""', "“”") else name
