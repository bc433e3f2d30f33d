"""A column in which each cell lists an image's labels, as text or as a list."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.core.errors import InputError
from harness.data.formats.csv.lists import NO_LABEL, SPREADSHEET_ERROR
from harness.data.labels.names import as_text
from harness.data.labels.reading import find_stray_word
from harness.data.limits import MAX_CLASSES
from harness.data.splits import Labels
from harness.tasks.inputs import Claim
from harness.tasks.multi_label import matrices

_BRACKETED = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'")
_NUMBER = re.compile(r"[-+]?\d{1,9}(\.0*)?")
_SPACE, _SEMICOLON = r"\s+", r"[;|\n]"


def read_lists(
    cells: Mapping[str, Sequence[Any]],
    names: Sequence[str] | None,
    source: str,
    where: matrices.Where,
) -> Labels:
    """Read each split's cells. `names` is what their numbers stand for, if that is known."""
    all_cells = [cell for part in cells.values() for cell in part]
    separator = _find_separator(all_cells)
    lists = {split: [_split(cell, separator) for cell in part] for split, part in cells.items()}
    places = [(split, row) for split, part in lists.items() for row in range(len(part))]
    if not names and _are_vectors([lists[split][row] for split, row in places]):
        raw = {split: np.array(part, np.float64) for split, part in lists.items()}
        return matrices.from_flags(raw, None, source, where)
    entries = [(split, row, word) for split, row in places for word in lists[split][row]]
    if not any(split == "test" for split, _, _ in entries):
        raise InputError(f"No test image of {source} has a label. Check --label-column.")
    words = [word for _, _, word in entries]
    are_numbers = all(map(_NUMBER.fullmatch, words))
    if (stray := _find_mistake(words, are_numbers, len(names or ()) or MAX_CLASSES)) is not None:
        raise InputError(
            f"{where(*entries[stray][:2])}: '{words[stray]}' is no label. Give only names or "
            "only class numbers from 0, and leave the cell empty if there are none."
        )
    if are_numbers:
        columns = {word: int(float(word)) for word in words}
        class_names = tuple(names or map(str, range(max(columns.values()) + 1)))
    else:
        spellings = {word.casefold(): word for word in reversed(words)}
        class_names = tuple(sorted(spellings.values()))
        order = {name.casefold(): column for column, name in enumerate(class_names)}
        columns = {word: order[word.casefold()] for word in words}
    by_split = {s: matrices.zeros(len(part), len(class_names), source) for s, part in lists.items()}
    for split, row, word in entries:
        by_split[split][row, columns[word]] = 1
    note = (
        f"In {source}, spaces {'separate labels' if separator else 'are part of a label'}. To "
        "settle that, write a cell's labels with semicolons, or as ['cat', 'hot dog']."
    )
    is_open = separator in (_SPACE, None) and any(" " in text for text in _plain_texts(all_cells))
    notes = (note,) if is_open and not are_numbers else ()
    return Labels(by_split, class_names, bool(names) or not are_numbers, notes)


def claim_lists(cells: Sequence[Any]) -> Claim:
    """Judge a column, in which "red, shirt" or "golden retriever" may well be one class."""
    separator = _find_separator(cells)
    lists = [[word.casefold() for word in _split(cell, separator)] for cell in cells]
    if _are_vectors(lists):
        return matrices.claim_flags(np.array(lists, np.float64))
    is_list = (isinstance(cell, list) or _BRACKETED.fullmatch(str(cell)) for cell in cells if cell)
    if any(lists) and all(is_list):
        return Claim.MAYBE if {*map(len, lists)} == {1} else Claim.YES
    if max(map(len, lists)) < 2:
        return Claim.NO
    if separator in (_SPACE, ",") and not _are_combined(lists):
        return Claim.NO
    is_clear = separator != _SPACE and _are_combined(lists) and _also_stand_alone(lists)
    return Claim.YES if is_clear else Claim.MAYBE


def _plain_texts(cells: Iterable[Any]) -> set[str]:
    return {cell for cell in cells if isinstance(cell, str) and not _BRACKETED.fullmatch(cell)}


def _find_separator(cells: Sequence[Any]) -> str | None:
    """Return the pattern between labels. Spaces count only if the words behave as labels do."""
    texts = _plain_texts(cells)
    if any(re.search(_SEMICOLON, text) for text in texts):
        # Beside semicolons, a comma may join synonyms, as in "tench, Tinca tinca; person".
        parts = [_split(word, ",") for text in texts for word in _split(text, _SEMICOLON)]
        return f"{_SEMICOLON}|," if _also_stand_alone(parts) else _SEMICOLON
    if any("," in text for text in texts):
        return ","
    lists = [text.split() for text in texts]
    are_numbers = all(_NUMBER.fullmatch(word) for words in lists for word in words)
    return _SPACE if are_numbers or _are_combined(lists) or _also_stand_alone(lists) else None


def _are_combined(lists: Iterable[Sequence[str]]) -> bool:
    """Tell whether at least half of the words occur in several different lists."""
    counts = Counter(word for words in {*map(frozenset, lists)} for word in words)
    return 2 * sum(count > 1 for count in counts.values()) >= len(counts)


def _also_stand_alone(lists: Sequence[Sequence[str]]) -> bool:
    alone = {words[0] for words in lists if len(words) == 1}
    return any(alone.intersection(words) for words in lists if len(words) > 1)


def _split(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, list):
        return [as_text(int(item) if isinstance(item, bool) else item) for item in cell]
    text = "" if cell is None else str(cell).strip()
    if _BRACKETED.fullmatch(text):
        inner = text[1:-1]
        quoted = [double or single for double, single in _QUOTED.findall(inner)]
        words = quoted or re.split(r"[,;|]" if re.search(r"[,;|]", inner) else _SPACE, inner)
    else:
        words = re.split(separator, text) if separator else [text]
    return [word for word in map(as_text, words) if word]


def _are_vectors(lists: Sequence[Sequence[str]]) -> bool:
    """Tell whether the lists hold a 0 or a 1 for every label, and not the numbers of labels."""
    words = {word for words in lists for word in words}
    are_flags = all(_NUMBER.fullmatch(word) and abs(float(word)) <= 1 for word in words)
    return are_flags and len({*map(len, lists)}) == 1 and len(lists[0]) > 1


def _find_mistake(words: Sequence[str], are_numbers: bool, limit: int) -> int | None:
    for index, word in enumerate(words):
        is_missing = word.lower() in NO_LABEL or SPREADSHEET_ERROR.fullmatch(word)
        is_fraction = re.fullmatch(r"-?\d*\.\d*[1-9]\d*", word)
        if is_missing or is_fraction or (are_numbers and not 0 <= float(word) < limit):
            return index
    return None if are_numbers else find_stray_word(words)
