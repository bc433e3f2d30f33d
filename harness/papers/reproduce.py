"""A reproduction writes its runs, its report and its results.json into one folder."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.results import Results, to_strict_json
from harness.config.files import as_command
from harness.config.settings import Settings
from harness.core.errors import InputError, ModelError, suggest
from harness.core.storage import require_format, write_json
from harness.data.catalog import find_named
from harness.data.loader import Loader
from harness.engine.manifest_entries import EXECUTION_OPTIONS
from harness.papers import fashion, kcn
from harness.papers.study import Design, Study
from harness.pipeline import dry_run
from harness.planning.estimate import Estimate
from harness.records.folder import RunFolder
from harness.reports.document import Document, Section, Text
from harness.reports.render.writing import write_document
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger

FORMAT = 1
"""This is the version of a reproduction's results.json. A later version is refused."""

_TUNED, _AS_PUBLISHED = "tuned", "as-published"


@dataclass(frozen=True)
class _Protocol:
    datasets: Sequence[str]
    designs: Callable[[Study], Iterable[Design]]
    run: Callable[[Study], tuple[Document, dict[str, Any]]]


_PROTOCOLS = {
    ("kcn", _TUNED): _Protocol(kcn.DATASETS, kcn.designs, kcn.reproduce),
    ("kcn", _AS_PUBLISHED): _Protocol(
        kcn.DATASETS, kcn.designs_as_published, kcn.reproduce_as_published
    ),
    ("fashion", _TUNED): _Protocol(fashion.DATASETS, fashion.designs, fashion.reproduce),
}


class Reproduction:
    """One paper's experiments, which can be run or only estimated.

    The constructor checks the arguments, the data and the folder, and writes nothing.
    `seeds` maps a data set to its number of seeds, and the empty name sets it for all others.
    """

    def __init__(
        self,
        paper: str,
        settings: Settings,
        seeds: Mapping[str, int],
        *,
        as_published: bool = False,
        debug: bool = False,
    ) -> None:
        protocol = _AS_PUBLISHED if as_published else _TUNED
        if (paper, protocol) not in _PROTOCOLS:
            raise InputError(
                f"--as-published is for the KCN paper alone. Leave it out for {paper}."
            )
        self._protocol = _PROTOCOLS[paper, protocol]
        counts = _seeds_by_dataset(self._protocol.datasets, settings, seeds)
        for name in counts:  # A missing data set must be reported before hours of training.
            Loader(settings.downloads_off).load(name)
        default = f"runs/reproduce-{paper}"
        default += "-as-published" if as_published else ""
        default += "-quick" if settings.quick else ""
        self.folder = Path(settings.out or default).expanduser()
        self._header = {"format": FORMAT, "paper": paper, "protocol": protocol}
        self._is_new = not _holds_this_reproduction(self.folder, self._header)
        self._study = Study(settings, self.folder, counts, debug)
        self._command = _command(paper, as_published, seeds, settings)

    def run(self) -> Document:
        """Make or resume the runs, and write the report, which is also returned."""
        if self._is_new:  # The header keeps other runs out of the folder from now on.
            write_json(self.folder / "results.json", self._header)
        document, tables = self._protocol.run(self._study)
        document.sections.append(Section("Command", [Text(self._command, "code")]))
        runs = {name: _summary(results) for name, results in self._study.runs.items()}
        contents = {**self._header, "command": self._command, **tables, "runs": runs}
        write_json(self.folder / "results.json", to_strict_json(contents))
        write_document(document, self.folder)
        return document

    def estimate(self) -> dict[str, list[Estimate]]:
        """Return the estimated steps of each run. A model is trained in the first that uses it."""
        study, trained = self._study, set()
        runs: dict[str, list[Estimate]] = {}
        for design in self._protocol.designs(study):
            for name, changes in study.each_seed(design):
                journal = Journal(Messenger(), study.debug)
                _, steps = dry_run(study.settings_of(name, changes), journal)
                if journal.failures:
                    raise ModelError(f"{name} cannot run. {journal.failures[0]['message']}")
                runs[name] = []
                for step in steps:
                    weights = step.dataset, step.model, changes["seed"]
                    if not (step.is_training and weights in trained):
                        runs[name].append(step)
                    if step.is_training:
                        trained.add(weights)
        return runs


def _seeds_by_dataset(
    known: Sequence[str], settings: Settings, seeds: Mapping[str, int]
) -> dict[str, int]:
    def canonical_name(text: str) -> str:
        named = find_named(text)
        if named is None or named.info.name not in known:
            raise InputError(f"That paper does not use '{text}'. {suggest(text, known)}")
        return named.info.name

    counts = {canonical_name(name): count for name, count in seeds.items() if name}
    names = [*map(canonical_name, settings.dataset or known)]
    if unused := [name for name in counts if name not in names]:
        raise InputError(f"--seeds names {unused[0]}, which --dataset leaves out. Add it there.")
    return {name: counts.get(name, seeds.get("", 1)) for name in names}


def _holds_this_reproduction(folder: Path, header: dict[str, Any]) -> bool:
    """Return whether the reproduction was begun here. Refuse a folder that holds another run."""
    marker = folder / "results.json"
    try:
        earlier = json.loads(marker.read_bytes())
    except (OSError, ValueError):
        earlier = {}
    if isinstance(earlier, dict) and earlier.get("paper") == header["paper"]:
        require_format(earlier.get("format"), FORMAT, marker)
        if (protocol := earlier.get("protocol", _TUNED)) != header["protocol"]:
            raise InputError(f"{folder} holds the {protocol} protocol. Give --out another folder.")
        return True
    if RunFolder(folder).earlier_manifest() is not None:
        raise InputError(f"{folder} holds a different run. Give --out another folder.")
    return False


def _command(paper: str, as_published: bool, seeds: Mapping[str, int], settings: Settings) -> str:
    options: dict[str, Any] = {"as_published": True} if as_published else {}
    if seeds:
        options["seeds"] = [f"{name}={count}".lstrip("=") for name, count in seeds.items()]
    options |= {
        name: value for name, value in settings.given().items() if name not in EXECUTION_OPTIONS
    }
    return as_command(options, ("reproduce", paper))


def _summary(results: Results) -> dict[str, Any]:
    """Return a run's results.json without its rows for each budget and for each class."""
    values = results.as_json()
    values["detection"] = [row for row in values["detection"] if row["eps"] is None]
    values["robustness"] = [
        row
        for row in values["robustness"]
        if row["eps"] == results.headline_budgets[row["dataset"], row["threat"]]
    ]
    return {name: value for name, value in values.items() if name != "classes"}
