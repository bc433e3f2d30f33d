"""Running one paper's reproduction into a folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.analysis.results import Results, strict
from harness.config.settings import Settings
from harness.core.errors import InputError, suggest
from harness.core.storage import require_format, write_json
from harness.data.catalog import find_named
from harness.data.loading import Loader
from harness.papers import fashion, kcn
from harness.papers.study import Study
from harness.records.folder import RunFolder
from harness.reports.document import Document
from harness.reports.writing import write_document

FORMAT = 1
_PAPERS = {"kcn": (kcn.DATASETS, kcn.reproduce), "fashion": (fashion.DATASETS, fashion.reproduce)}


def reproduce(
    paper: str, settings: Settings, seeds: Mapping[str, int], *, debug: bool = False
) -> tuple[Document, Path]:
    """`seeds` maps a data set to its number of seeds; the empty name stands for the others."""
    known, run = _PAPERS[paper]

    def spelled(text: str) -> str:
        named = find_named(text)
        if named is None or named.info.name not in known:
            raise InputError(f"That paper does not use '{text}'. {suggest(text, known)}")
        return named.info.name

    counts = {spelled(name): count for name, count in seeds.items() if name}
    datasets = {
        name: counts.get(name, seeds.get("", 1)) for name in map(spelled, settings.dataset or known)
    }
    for name in datasets:  # a missing data set must not come to light hours in
        Loader(settings.downloads_off).load(name)
    folder = Path(settings.out or f"runs/reproduce-{paper}{'-quick' * settings.quick}").expanduser()
    _claim(folder, paper)
    study = Study(settings, folder, datasets, debug)
    document, tables = run(study)
    runs = {name: _summary(results) for name, results in study.runs.items()}
    write_json(
        folder / "results.json", strict({"format": FORMAT, "paper": paper, **tables, "runs": runs})
    )
    write_document(document, folder)
    return document, folder


def _claim(folder: Path, paper: str) -> None:
    marker = folder / "results.json"
    try:
        earlier = json.loads(marker.read_bytes())
    except (OSError, ValueError):
        earlier = {}
    if isinstance(earlier, dict) and earlier.get("paper") == paper:
        require_format(earlier.get("format"), FORMAT, marker)
    elif RunFolder(folder).earlier_manifest() is None:
        write_json(marker, {"format": FORMAT, "paper": paper})
    else:
        raise InputError(f"{folder} holds a different run. Give --out another folder.")


def _summary(results: Results) -> dict[str, Any]:
    """A run's `results.json`, with the rows for single budgets left to that file."""
    values = results.as_json()
    values["detection"] = [row for row in values["detection"] if row["eps"] is None]
    values["robustness"] = [
        row
        for row in values["robustness"]
        if row["eps"] == results.headline_budgets[row["dataset"]]
    ]
    return {name: value for name, value in values.items() if name != "classes"}
