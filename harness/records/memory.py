"""A run folder that exists only in memory, for a run that must leave no trace."""

import os
from collections.abc import Iterable
from typing import IO

import pyarrow as pa

from harness.records.folder import RecordFile, RunFolder, stem_of
from harness.records.replay import ReplayData


class MemoryFolder(RunFolder):
    """It holds the records of one pass through a plan, and no manifest, images or query logs."""

    def __init__(self) -> None:
        # Nothing can be created under this path, so a stray write fails and leaves no file.
        super().__init__(os.devnull)
        self._records: dict[str, bytes] = {}
        self._replays: dict[str, ReplayData] = {}

    def stems(self) -> list[str]:
        return sorted(self._records)

    def add(
        self, key: str, records: bytes, examples: bytes | None, images: IO[bytes] | None
    ) -> str:
        stem = stem_of(key, records)
        self._records[stem] = records
        return stem

    def set_aside(self, stems: Iterable[str]) -> None:
        for stem in stems:
            self._records.pop(stem, None)

    def remove(self, stem: str) -> None:
        del self._records[stem]

    def query_log(self, key: str) -> None:
        return None

    def replay_data(self, name: str) -> ReplayData:
        return dict(self._replays.get(name, {}))

    def save_replay_data(self, name: str, arrays: ReplayData) -> None:
        self._replays[name] = arrays

    def _source(self, stem: str) -> RecordFile:
        return pa.py_buffer(self._records[stem])

    def _is_intact(self, stem: str) -> bool:
        return stem in self._records
