"""Scratch space for downloads, inside a data folder that other users and jobs may share."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".download-"
_LOCK = "live.lock"
_SILENCE_SECONDS = 600


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=_PREFIX, ignore_cleanup_errors=True) as top,
        FileLock(Path(top, _LOCK)),
    ):
        scratch = Path(top, "files")
        scratch.mkdir()
        yield scratch
        # File by file: each appears whole, and folders that exist keep their mode.
        for file in [path for path in scratch.rglob("*") if not path.is_dir()]:
            place = folder / file.relative_to(scratch)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, place)


def remove_dead_scratch(folder: Path) -> None:
    """Remove what killed downloads left. The system frees the lock of a process that dies."""
    for scratch in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # locked by a live download, or another user's to remove
            if (scratch / _LOCK).exists():
                with FileLock(scratch / _LOCK, timeout=0):
                    pass
            elif time.time() - _last_change(scratch) < _SILENCE_SECONDS:
                continue  # about to be locked, or in use by a release that takes no lock
            shutil.rmtree(scratch)


def _last_change(folder: Path) -> float:
    return max(path.stat().st_mtime for path in (folder, *folder.rglob("*")))
