"""Text files, as editors and spreadsheets save them."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import chardet

from harness.core.errors import InputError

# With more candidates, a short Windows-1252 file would be taken for another code page.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_END_MARKS = "\x1a\0"


def read_text(path: Path, most_bytes: int) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with every line ending as a line feed."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(
                f"{path} is larger than the limit of {most_bytes // 2**20} MiB for this kind of "
                "file. Check that it is the right one."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    encoding = chardet.detect(
        content.rstrip(_END_MARKS.encode()), max_bytes=most_bytes, include_encodings=_ENCODINGS
    )["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not a text file. Save it as plain text in UTF-8.")
    text = content.decode(encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip(_END_MARKS)


def printable(name: object) -> str:
    """A file's name with any bytes that are not UTF-8 spelled out, as in caf\\xe9."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def short_names(files: Sequence[object]) -> list[str]:
    """Their paths from the deepest folder that holds them all."""
    parts = [Path(str(file)).parts for file in files]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    return [printable(Path(*each[shared:]).as_posix()) for each in parts]


def require_utf8(name: object) -> None:
    """Refuse a name that a run would have to write down, but cannot."""
    if printable(name) != str(name):
        raise InputError(
            f"The name {printable(name)} is not in UTF-8, but perhaps in Latin-1, so it cannot be "
            "written in a report. Rename the file or folder."
        )
