"""Both reproductions consist of ordinary runs, and of tables that compare them with a paper."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from harness.analysis.results import Results, analyse
from harness.config.settings import Settings
from harness.core.errors import ModelError
from harness.core.storage import write_json
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import UserObjects
from harness.models.capsules.network import CapsuleNetwork
from harness.pipeline import collect_records
from harness.planning.plan import Plan
from harness.records.completeness import gaps
from harness.reports.document import Table, Text
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger


def mean_and_std(seeds: Sequence[float], digits: int, scale: float = 1, sign: str = "") -> str:
    """Format the mean over seeds, with the standard deviation if there are several."""
    spread = f" ± {scale * stdev(seeds):.{digits}f}" if len(seeds) > 1 else ""
    return f"{scale * fmean(seeds):{sign}.{digits}f}{spread}"


def percent(seeds: Sequence[float], sign: str = "") -> str:
    return mean_and_std(seeds, 1, scale=100, sign=sign)


@dataclass(frozen=True)
class Cell:
    """A cell of a paper's table holds the published figure, and our figure for each seed."""

    dataset: str
    model: str
    measure: str
    ours: tuple[float, ...]
    published: float
    attack: str | None = None

    @property
    def difference(self) -> float:
        return fmean(self.ours) - self.published

    def as_text(self) -> list[str]:
        """Format our figure, the published one and their difference."""
        scale, digits, published_digits = (100, 2, 1) if self.measure == "accuracy" else (1, 4, 4)
        return [
            mean_and_std(self.ours, digits, scale),
            f"{scale * self.published:.{published_digits}f}",
            f"{scale * self.difference:+.{digits}f}",
        ]


@dataclass(frozen=True)
class Design:
    """A design says what one experiment runs, for each seed of its data set."""

    dataset: str
    label: str
    """The label tells the run folders of one data set and seed apart."""
    changes: Mapping[str, Any]
    """These are the experiment's changes to the study's settings."""


@dataclass(frozen=True)
class Run:
    """A finished run keeps its plan, so that figures can use the loaded models."""

    results: Results
    plan: Plan

    @property
    def loaded_models(self) -> list[LoadedModel]:
        return list(self.plan.groups[0].loaded_models)

    def capsule_networks(self) -> list[tuple[LoadedModel, CapsuleNetwork]]:
        pairs = [(loaded, loaded.built.adapter) for loaded in self.loaded_models]
        return [(loaded, net) for loaded, net in pairs if isinstance(net, CapsuleNetwork)]


@dataclass
class Study:
    """A study makes the runs of one reproduction, each in a subfolder of `folder`."""

    settings: Settings
    folder: Path
    seeds: Mapping[str, int]
    """This maps each data set to its number of seeds."""
    debug: bool
    runs: dict[str, Results] = field(default_factory=dict)

    def settings_of(self, name: str, changes: Mapping[str, Any]) -> Settings:
        """Return the settings of the run with this name."""
        settings = replace(self.settings, out=str(self.folder / name), **changes)
        if not (settings.preset or settings.attacks):
            settings = replace(settings, preset="paper")
        return settings

    def each_seed(self, design: Design) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name of each seed's run, and its changes to the settings."""
        for seed in range(self.settings.seed, self.settings.seed + self.seeds[design.dataset]):
            name = f"{design.dataset}-seed{seed}-{design.label}".rstrip("-")
            yield name, {**design.changes, "seed": seed}

    def run(self, name: str, objects: UserObjects | None = None, **changes: Any) -> Run:
        """Make an ordinary run with these `changes` to the settings, or resume it."""
        settings = self.settings_of(name, changes)
        folder, plan = collect_records(settings, Journal(Messenger(), self.debug), objects)
        results = self.runs[name] = analyse(folder)
        if missing := gaps(results.manifest):
            raise ModelError(f"The reproduction is incomplete. {missing[0].message}")
        write_json(results.path / "results.json", results.as_json())
        return Run(results, plan)

    def run_seeds(self, design: Design) -> tuple[Run, list[Results]]:
        """Return the first seed's run, and the results of all seeds. Other models are not kept."""
        runs = (self.run(name, **changes) for name, changes in self.each_seed(design))
        first = next(runs)
        return first, [first.results, *(run.results for run in runs)]

    def notices(self) -> list[Text]:
        if not self.settings.quick:
            return []
        return [Text("Do not quote these figures.", "notice", "This is a quick run.")]


def cell_table(
    name: str, caption: str, header: Sequence[str], rows: Iterable[tuple[list[str], Cell]]
) -> Table:
    """Make a table from pairs of a row's labels and its cell. `header` names the labels."""
    lines = [[*labels, *cell.as_text()] for labels, cell in rows]
    return Table(name, caption, [*header, "Ours", "Published", "Difference"], lines, len(header))


def effort_table(runs: Mapping[str, Sequence[Results]]) -> Table:
    rows = []
    for name, seeds in runs.items():
        data = seeds[0].manifest.datasets[0]
        for entries in zip(*(results.manifest.entries for results in seeds), strict=True):
            minutes = fmean(sum(epoch["seconds"] for epoch in e.history) / 60 for e in entries)
            counts = (data.train_images, data.evaluated, len(entries), len(entries[0].history))
            rows.append([name, entries[0].model, *(f"{n:,}" for n in counts), f"{minutes:.1f}"])
    caption = "Training effort. Training images include the validation split."
    columns = ["Training images", "Test images", "Seeds", "Epochs", "Minutes a seed"]
    return Table("effort", caption, ["Data", "Model", *columns], rows, 2)
