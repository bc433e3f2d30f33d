"""Reading text files, and writing file names as text."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import chardet

from harness.core.errors import InputError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""Excel and Notepad save these. Given all encodings, chardet misreads short Windows-1252 files."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
"""Text holds none of ASCII's control characters, apart from tabs and line and page breaks."""


def read_text(path: Path, most_bytes: int) -> str:
    """Return the text of a file, with line feeds for line endings."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(
                f"{path} is larger than the limit of {most_bytes // 2**20} MiB for this kind of "
                "file. Check that it is the right one."
            )
        content = path.read_bytes()
        detected = chardet.detect(content, max_bytes=most_bytes, include_encodings=_ENCODINGS)
        text = re.sub(r"\r\n?", "\n", content.decode(detected["encoding"] or "utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (in "
            "Excel, as 'CSV UTF-8')."
        ) from error
    if control := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(
            f"{path}, line {line}: there is the control character {control[0]!r}, so the file is "
            "damaged or is not a text file. Remove the character, or save it as plain text."
        )
    return text


def printable(name: object) -> str:
    """Return a file name with any bytes that are not UTF-8 escaped, as in caf\\xe9."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def short_names(files: Sequence[object]) -> list[str]:
    """Return the files' paths, relative to the deepest folder that holds them all."""
    paths = [Path(str(file)).parts for file in files]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    return [printable(Path(*parts[shared:]).as_posix()) for parts in paths]


def require_utf8(name: object) -> None:
    """Refuse a file name that is not UTF-8, because the run's files could not record it."""
    if printable(name) != str(name):
        raise InputError(
            f"The name {printable(name)} is not in UTF-8, but perhaps in Latin-1, so it cannot be "
            "written in a report. Rename the file or folder."
        )
