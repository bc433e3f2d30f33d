"""Text files, as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from harness.core.errors import InputError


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
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    elif b"\0" in content[:2]:  # UTF-16 without a mark
        text = content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
