"""Opening the records of a run's models, each in the form that its task needs."""

from collections.abc import Iterator

from harness.records.completeness import gaps_in_worst_case
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest, ModelEntry
from harness.records.model_records import ModelRecords
from harness.records.unit_records import UnitRecords


def open_records(folder: RunFolder, manifest: Manifest, entry: ModelEntry) -> ModelRecords:
    kind = ModelRecords if manifest.scoring.has_one_class else UnitRecords
    return kind(
        folder,
        entry,
        manifest.dataset(entry.dataset, entry.threat),
        manifest.threats[entry.threat],
        gaps=gaps_in_worst_case(manifest, entry),
        units=manifest.eps_units,
        scoring=manifest.scoring,
    )


def open_all_records(folder: RunFolder) -> Iterator[ModelRecords]:
    """Open the records of every entry of a finished run."""
    manifest = folder.finished_manifest()
    return (open_records(folder, manifest, entry) for entry in manifest.entries)
