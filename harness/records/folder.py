"""Reading and writing a run folder.

A record file is named KEY-CHECKSUM.parquet, and KEY-CHECKSUM is called its *stem*. The key is a
hash of everything that determines the rows except their budgets, so a repeated work item finds its
files again and a different work item never does.
"""

import hashlib
import io
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from harness.core.errors import InputError
from harness.core.storage import (
    PARTIAL_SUFFIX,
    atomic,
    digest,
    file_digest,
    require_format,
    supersede,
    write_bytes,
    write_json,
)
from harness.records.consistency import contradictions
from harness.records.hardening import CHECKPOINT_FILE, HARDENING_FILES, WEIGHTS_FILE
from harness.records.manifest import FORMAT, Manifest, Observed
from harness.records.migration import migrate
from harness.records.replay import ReplayData
from harness.records.schema import OBSERVED, Array

RecordFile: TypeAlias = Path | pa.Buffer
ROUNDS = "rounds"
"""The name under which `--time-limit` stores the state of its rounds, beside the replay data."""
_LOCK = ".lock"
_IGNORED_FILES = (_LOCK, ".DS_Store", "Thumbs.db")
_STEM = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_RERUN_MARKER = "unfinished-rerun"
_NAME_COLUMNS = ("dataset", "model", "attack", "threat", "eps_units")
"""The columns that have one value in all rows of a record file."""


class _DamagedManifestError(InputError):
    """The manifest cannot be read, but repeating the run's command writes it again."""


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.records = self.path / "records"
        self.manifest_file = self.path / "run.json"
        self.config_file = self.path / "config.toml"

    @property
    def paper_run(self) -> "RunFolder":
        """The subfolder in which the main job keeps its run of FGSM on all images."""
        return RunFolder(self.path / "paper")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder, and delete files that a crash left half written."""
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

    def start_afresh(self) -> None:
        """Set aside all stored work, for `--fresh`."""
        self.set_aside(self.stems())
        for path in list(self.path.glob("replay/*.npz")):
            supersede(path)
        self.drop_query_logs()

    # The manifest

    def manifest(self) -> Manifest:
        if not (self.manifest_file.is_file() or self.stems()):
            if any((self.path / name).exists() for name in HARDENING_FILES):
                raise InputError(f"harden has not finished in {self.path}. Repeat its command.")
            raise InputError(f"{self.path} holds no run. Pass a folder that `evaluate` wrote.")
        try:
            values = json.loads(self.manifest_file.read_bytes())
            require_format(values["format"], FORMAT, self.manifest_file)
            return Manifest.from_json(migrate(values))
        except InputError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _DamagedManifestError(
                f"{self.manifest_file} is missing or damaged. {self._how_to_resume()}"
            ) from error

    def finished_manifest(self) -> Manifest:
        """Return the manifest, and refuse a run that is unfinished or inconsistent."""
        manifest = self.manifest()
        if not manifest.complete:
            raise InputError(f"The run in {self.path} has not finished. {self._how_to_resume()}")
        # A later run that did not finish may have left records that the manifest does not list.
        stems = [] if self.outdated_warning() else self.stems()
        self.refuse_contradictions(contradictions(manifest, stems))
        return manifest

    def earlier_manifest(self) -> Manifest | None:
        """Return the manifest of a run that is already here, and refuse unrelated files."""
        if self.manifest_file.exists() or self.stems():
            try:
                return self.manifest()
            except _DamagedManifestError:
                if self.stems() or self.config_file.exists():
                    return None
        if self.path.exists() and not self._is_empty_folder():
            raise InputError(f"{self.path} holds other files. Give --out a new or empty folder.")
        return None

    def save_manifest(self, manifest: Manifest) -> None:
        write_json(self.manifest_file, manifest.as_json())
        if manifest.complete:
            for marker in self.path.glob(f"{_RERUN_MARKER}*"):
                marker.unlink(missing_ok=True)

    def refuse_contradictions(self, clauses: Iterable[str]) -> None:
        if listed := "; ".join(clauses):
            raise InputError(
                f"{self.manifest_file} does not match the records: {listed}. Restore it, or delete "
                "it and repeat the run's command, which keeps the records."
            )

    def mark_outdated(self) -> None:
        """Mark the start of a rerun. Until it ends, the results stay readable but pass no gate."""
        text = "A later run into this folder has not finished.\n"
        for folder in (self, self.paper_run):
            if folder.stems():
                (folder.path / _RERUN_MARKER).write_text(text)

    def outdated_warning(self) -> str:
        """Return a warning if a rerun did not finish, and an empty string otherwise."""
        if not any(self.path.glob(f"{_RERUN_MARKER}*")):
            return ""
        return (
            f"A later run into {self.path} was refused, has failed or has not finished, so these "
            "results are from before it. Repeat that run."
        )

    # The record files

    def stems(self) -> list[str]:
        files = sorted(self.records.glob("*.parquet"))
        return [file.stem for file in files if _STEM.fullmatch(file.stem)]

    def stems_by_key(self) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for stem in self.stems():
            stems.setdefault(stem.partition("-")[0], []).append(stem)
        return stems

    def add(
        self, key: str, records: bytes, examples: bytes | None, images: IO[bytes] | None
    ) -> str:
        """Store one work item and return its stem. The record file, written last, marks it done."""
        stem = stem_of(key, records)
        if examples:
            write_bytes(self.examples(stem), examples)
        if images:
            with images, atomic(self.adversarial(stem)) as scratch, scratch.open("wb") as file:
                shutil.copyfileobj(images, file)
        write_bytes(self._record_file(stem), records)
        return stem

    def set_aside(self, stems: Iterable[str]) -> None:
        """Move files that no longer belong to the run to superseded/. Nothing is deleted."""
        for stem in stems:
            for path in (self._record_file(stem), self.examples(stem), self.adversarial(stem)):
                supersede(path)

    def remove(self, stem: str) -> None:
        self._record_file(stem).unlink()

    def read(self, stems: Sequence[str], names: Mapping[str, str] | None = None) -> pd.DataFrame:
        """Return the rows of these files, sorted by budget and image, without the name columns."""
        tables = []
        for stem in stems:
            with pq.ParquetFile(self.checked_file(stem, names)) as file:
                columns = [name for name in file.schema_arrow.names if name not in _NAME_COLUMNS]
                tables.append(file.read(columns))
        table = pa.concat_tables(tables)
        order = np.lexsort((table["index"].to_numpy(), table["eps"].to_numpy()))
        records: pd.DataFrame = table.take(order).to_pandas(categories=["split"])
        return records

    def checked_file(self, stem: str, names: Mapping[str, str] | None = None) -> RecordFile:
        """Return the record file, and refuse it if it is damaged or a name column differs."""
        if not self._is_intact(stem):
            path = self._record_file(stem)
            raise InputError(f"{path} is missing or damaged. {self._how_to_resume()}")
        stored = self._names_in(stem)
        self.refuse_contradictions(
            f"a file that it lists under the {column} {name} belongs to {stored[column]}"
            for column, name in (names or {}).items()
            if column in stored and stored[column] != name
        )
        return self._source(stem)

    def has_names(self, stem: str, names: Mapping[str, str]) -> bool:
        """Return whether the record file is intact and its name columns have these values."""
        return self._is_intact(stem) and names.items() <= self._names_in(stem).items()

    def budgets_in(self, stem: str) -> set[float] | None:
        """Return the budgets that the record file covers, or None if it is damaged."""
        return self._distinct_values(stem, "eps") if self._is_intact(stem) else None

    def indices_in(self, stem: str) -> set[int]:
        return self._distinct_values(stem, "index")

    def observed(self, stem: str) -> Observed:
        metadata = pq.read_schema(self._source(stem)).metadata or {}
        return Observed(**json.loads(metadata.get(OBSERVED, "{}")))

    # The files beside the records

    def examples(self, stem: str) -> Path:
        return self.path / "examples" / f"{Path(stem).name}.npz"

    def adversarial(self, stem: str) -> Path:
        return self.path / "adversarial" / f"{Path(stem).name}.npz"

    def query_log(self, key: str) -> Path | None:
        """Return the file for a service's answers, or None if the folder keeps none."""
        return self.path / "queries" / f"{key}.log"

    def query_count(self, name: str) -> Path:
        return self.path / "queries" / f"{name}.json"

    def query_counts(self) -> list[Path]:
        return sorted(self.path.glob("queries/*.json"))

    def drop_query_logs(self) -> None:
        for path in self.path.glob("queries/*.log"):
            path.unlink()

    def file_names(self, dataset: str) -> "pd.Series[str] | None":
        """Return the file name of each evaluated image by its index, if the data came as files."""
        path = self._file_names_file(dataset)
        return pd.read_parquet(path).set_index("index")["file"] if path.is_file() else None

    def save_file_names(self, dataset: str, indices: Array, names: Sequence[str | None]) -> None:
        """Store the names apart from the records, because renaming a file changes no result."""
        table = pd.DataFrame({"index": indices, "file": names})
        write_bytes(self._file_names_file(dataset), table.to_parquet())

    def replay_data(self, name: str) -> ReplayData:
        """Return the stored replay data, which is empty if the file is missing or damaged."""
        try:
            with np.load(self._replay_file(name)) as file:
                return dict(file)
        except Exception:  # Without replay data the work is merely done again.
            return {}

    def save_replay_data(self, name: str, arrays: ReplayData) -> None:
        write_bytes(self._replay_file(name), to_npz(arrays))

    def round_ends(self) -> list[int]:
        """Return the numbers of images at which the rounds of a time limit have ended."""
        return [int(count) for count in self.replay_data(ROUNDS).get("cuts", ())]

    def _record_file(self, stem: str) -> Path:
        return self.records / f"{Path(stem).name}.parquet"

    def _source(self, stem: str) -> RecordFile:
        """Return what pyarrow reads the records from."""
        return self._record_file(stem)

    def _replay_file(self, name: str) -> Path:
        return self.path / "replay" / f"{name}.npz"

    def _file_names_file(self, dataset: str) -> Path:
        return self.path / "files" / f"{digest(dataset)}.parquet"

    def _distinct_values(self, stem: str, column: str) -> set[Any]:
        table = pq.read_table(self._source(stem), columns=[column])
        return set(table[column].unique().to_pylist())

    def _names_in(self, stem: str) -> dict[str, str]:
        with pq.ParquetFile(self._source(stem)) as file:
            (first_row,) = next(file.iter_batches(1, columns=_NAME_COLUMNS)).to_pylist()
        return dict(first_row)

    def _is_intact(self, stem: str) -> bool:
        file = self._record_file(stem)
        return file.is_file() and file_digest(file) == stem.partition("-")[2]

    def _is_empty_folder(self) -> bool:
        """Return whether the folder is empty, but for what `harden` writes before its attacks."""
        is_hardening = any((self.path / name).is_file() for name in (CHECKPOINT_FILE, WEIGHTS_FILE))
        own = (*_IGNORED_FILES, *((*HARDENING_FILES, "superseded") if is_hardening else ()))
        return self.path.is_dir() and all(
            file.name in own or file.suffix == PARTIAL_SUFFIX for file in self.path.iterdir()
        )

    def _how_to_resume(self) -> str:
        command = f"python -m harness evaluate --config {self.config_file} --out {self.path}"
        return f"Finish it with: {command}"


def stem_of(key: str, records: bytes) -> str:
    return f"{key}-{hashlib.sha256(records).hexdigest()[:16]}"


def to_npz(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()
