"""Measures how many images `--certify` verifies on other people's models, and how long it takes."""

import argparse
import json
import tempfile
import time
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.comparison import ZOO_PLUGIN
from harness.analysis.results import analyse
from harness.cli.main import keep_freed_memory
from harness.config.settings import Settings
from harness.data.loader import Loader
from harness.loading.run_inputs import UserObjects
from harness.pipeline import collect_records
from harness.runtime.environment import isolated
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger


class Case(NamedTuple):
    model: str
    dataset: str
    images: int | str
    """A number selects the first test images, and a name selects a list in images.json."""
    threat: str
    solver_seconds: tuple[int, ...] = (10, 20, 60, 180, 600)
    """The solver's total time after each step."""


CASES = {
    "wk17a": Case("wk17a", "mnist", 500, "linf:0.1", (60,)),
    "eran-l2": Case("eran-convsmall", "mnist", 200, "l2:0.5", ()),
    "mnist-l2": Case("mnist-cnn-a-adv", "mnist", 200, "l2:0.5", ()),
    "cifar-l2": Case("cifar-cnn-a-mix", "cifar10", 100, "l2:0.08", ()),
    "eran": Case("eran-convsmall", "mnist", 200, "linf:0.12"),
    "cifar": Case("cifar-cnn-a-mix", "cifar10", "cifar10-sdp200", "linf:2/255"),
    "mnist": Case("mnist-cnn-a-adv", "mnist", "mnist-sdp200", "linf:0.3"),
    "breakable": Case(
        "mnist-cnn-a-adv", "mnist", "mnist-cnn-a-adv-breakable-by-mip", "linf:0.3", (60,)
    ),
}
HEADER = ["Model", "Threat", "Images", "Step", "Verified", "Unknown", "Broken", "Seconds"]


def run_case(case: Case, zoo: Path, most_seconds: float) -> list[list[object]]:
    """Return a row for each step. A step extends the last run, so it times only its own work."""
    test = Loader().load(case.dataset).test
    if isinstance(case.images, str):
        indices = np.array(json.loads((zoo / "images.json").read_bytes())[case.images])
    else:
        indices = np.arange(case.images)
    data = UserObjects({}, (test.read(indices), test.labels[indices]))
    rows = []
    steps = {"standard": None, "linear": "linear"}
    for total in (total for total in case.solver_seconds if total <= most_seconds):
        steps[f"solver {total}"] = f"solver:seconds={total}"
    with tempfile.TemporaryDirectory() as out:
        options: dict[str, Any] = {"plugin": zoo / ZOO_PLUGIN, "models": case.model, "out": out}
        options |= {"preset": "standard", "threats": case.threat, "no_detection": True}
        for step, certify in steps.items():
            settings = Settings.read(options | {"certify": certify})
            started = time.perf_counter()
            folder, _ = collect_records(settings, Journal(Messenger(quiet=True)), data)
            seconds = time.perf_counter() - started
            results = analyse(folder)
            robust = results.robustness["correct"].iloc[-1]
            verified = results.certified["certified"].iloc[-1] if certify else 0
            counts = [verified, robust - verified, len(indices) - robust]
            rows.append([case.model, case.threat, len(indices), step, *counts, f"{seconds:.1f}"])
            print(*rows[-1], flush=True)
    return rows


def draw_curves(rows: list[list[Any]], file: Path) -> None:
    """Draw the images that are verified against the solver's time, with what the attacks leave."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, *_), group in groupby(rows, key=lambda row: row[:3]):
        steps = [row for row in group if row[3] != "standard"]
        if len(steps) > 2 and steps[-1][4]:
            seconds = [0, *accumulate(float(row[7]) for row in steps[1:])]
            (line,) = axes.plot(seconds, [row[4] for row in steps], "o-", label=name)
            axes.plot(seconds, [row[4] + row[5] for row in steps], ":", color=line.get_color())
    axes.set_xscale("symlog", linthresh=10, linscale=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Seconds of the solver", ylabel="Images verified (dotted: not broken)")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certificates", description=__doc__)
    parser.add_argument("--zoo", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--seconds", type=float, default=600, help="the solver's most time")
    parser.add_argument("--curves", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    keep_freed_memory()
    rows = [
        row for name in options.only for row in run_case(CASES[name], options.zoo, options.seconds)
    ]
    print(tabulate(rows, HEADER, "github", disable_numparse=True))
    if options.curves:
        draw_curves(rows, options.curves)


if __name__ == "__main__":
    with isolated():
        main()
