"""Reading and writing a run folder.

A record file is named KEY-CHECKSUM.parquet. The key hashes all that decides its rows, but for
their budgets, so a file is found again by the same work and never by other work.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from harness.core.errors import InputError
from harness.core.storage import (
    PARTIAL_SUFFIX,
    file_digest,
    require_format,
    write_bytes,
    write_json,
)
from harness.records.manifest import FORMAT, Manifest

_LOCK = ".lock"
_LEFTOVERS = (_LOCK, ".DS_Store", "Thumbs.db")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.records = self.path / "records"
        self.manifest_file = self.path / "run.json"

    def examples(self, stem: str) -> Path:
        return self.path / "examples" / f"{Path(stem).name}.npz"

    def adversarial(self, stem: str) -> Path:
        return self.path / "adversarial" / f"{Path(stem).name}.npz"

    def manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            raise InputError(f"{self.path} holds no run. Pass a folder that `evaluate` wrote.")
        try:
            values = json.loads(self.manifest_file.read_bytes())
            require_format(values["format"], FORMAT, self.manifest_file)
            return Manifest.from_json(values)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.manifest_file} is damaged. Restore it, or run again with another --out."
            ) from error

    def finished_manifest(self) -> Manifest:
        manifest = self.manifest()
        if not manifest.complete:
            raise InputError(f"The run in {self.path} has not finished. {self._how_to_resume()}")
        return manifest

    def earlier_manifest(self) -> Manifest | None:
        """The run that is here already, if any. Anything else that is here is refused."""
        if self.manifest_file.exists():
            return self.manifest()
        if self.path.exists() and (
            not self.path.is_dir()
            or any(
                f.name not in _LEFTOVERS and f.suffix != PARTIAL_SUFFIX for f in self.path.iterdir()
            )
        ):
            raise InputError(f"{self.path} holds other files. Give --out a new or empty folder.")
        return None

    def save_manifest(self, manifest: Manifest) -> None:
        write_json(self.manifest_file, asdict(manifest))

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or give another --out."
            ) from error
        with lock:
            for leftover in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            yield

    def stems_by_key(self) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for file in sorted(self.records.glob("*.parquet")):
            stems.setdefault(file.stem.partition("-")[0], []).append(file.stem)
        return stems

    def budgets_in(self, stem: str) -> set[float] | None:
        """The budgets that this record file covers, or None if it is damaged."""
        if not self._intact(stem):
            return None
        return set(pq.read_table(self._file(stem), columns=["eps"])["eps"].unique().to_pylist())

    def add(self, key: str, records: bytes, examples: bytes | None, images: bytes | None) -> str:
        """Store one work item. Its record file comes last, and marks it as done."""
        stem = f"{key}-{hashlib.sha256(records).hexdigest()[:16]}"
        for path, content in ((self.examples(stem), examples), (self.adversarial(stem), images)):
            if content:
                write_bytes(path, content)
        write_bytes(self._file(stem), records)
        return stem

    def set_aside(self, stems: Iterable[str]) -> None:
        """Move files that no longer belong to the run to superseded/. Nothing is deleted."""
        for stem in stems:
            for path in (self._file(stem), self.examples(stem), self.adversarial(stem)):
                if path.exists():
                    home = self.path / "superseded" / path.parent.name
                    home.mkdir(parents=True, exist_ok=True)
                    path.replace(home / path.name)

    def read(self, stems: Sequence[str]) -> pd.DataFrame:
        """The rows of these files, by budget and image, without the names that they share."""
        tables = []
        for stem in stems:
            if not self._intact(stem):
                raise InputError(
                    f"{self._file(stem)} is missing or damaged. {self._how_to_resume()}"
                )
            with pq.ParquetFile(self._file(stem)) as file:
                shared = ("dataset", "model", "attack", "eps_units")
                tables.append(file.read([n for n in file.schema_arrow.names if n not in shared]))
        table = pa.concat_tables(tables)
        order = np.lexsort((table["index"].to_numpy(), table["eps"].to_numpy()))
        records: pd.DataFrame = table.take(order).to_pandas(categories=["split"])
        return records

    def _file(self, stem: str) -> Path:
        return self.records / f"{Path(stem).name}.parquet"

    def _intact(self, stem: str) -> bool:
        file = self._file(stem)
        return file.is_file() and file_digest(file) == stem.partition("-")[2]

    def _how_to_resume(self) -> str:
        config = self.path / "config.toml"
        return f"Finish it with: python -m harness evaluate --config {config} --out {self.path}"
