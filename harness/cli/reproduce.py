"""Reproduce a paper, and show the results beside the published ones."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from harness.cli.options import RUN_OPTIONS, add_settings, read_settings
from harness.cli.terminal import console, print_table
from harness.config.settings import Settings
from harness.core.registry import ATTACKS, MODELS, THREATS

if TYPE_CHECKING:
    from harness.planning.estimate import Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paper",
        nargs="?",
        choices=["kcn", "fashion"],
        default="kcn",
        help="Kernelized Capsule Networks (default), or capsule networks on Fashion-MNIST",
    )
    parser.add_argument(
        "--as-published",
        action="store_true",
        help="follow the KCN paper's recipe and attack, and test where its advantage comes from",
    )
    parser.add_argument(
        "--seeds",
        dest="repeats",  # Here each seed is a run of its own, so `Settings.seeds` stays unset.
        metavar="[DATASET=]N",
        nargs="+",
        action="extend",
        default=[],
        help="repeat training with N seeds, on every data set or on that one",
    )
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        nargs="+",
        action="extend",
        help="some of the paper's data sets (default: all)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only list the runs, with an estimate of their time"
    )
    add_settings(parser, [*RUN_OPTIONS, "samples", "out", "workers", "scheduler"])


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    repeats = (text.rpartition("=") for text in Settings.read({"seeds": arguments.repeats}).seeds)
    seeds = {dataset: int(count) for dataset, _, count in repeats}

    from harness.papers.reproduce import Reproduction
    from harness.reports.document import Table, Text
    from harness.runtime.environment import isolated

    # An installed plugin must not take the place of a model or an attack of the paper.
    with isolated(), MODELS.unshadowed(), ATTACKS.unshadowed(), THREATS.unshadowed():
        reproduction = Reproduction(
            arguments.paper,
            settings,
            seeds,
            as_published=arguments.as_published,
            debug=arguments.debug,
        )
        if arguments.dry_run:
            _print_runs(reproduction.estimate())
            return 0
        document = reproduction.run()
    for block in document.sections[0].blocks:
        console().print(
            f"{block.lead} {block.text}".strip() if isinstance(block, Text) else block.caption
        )
        if isinstance(block, Table):
            print_table(block.header, block.rows, block.labels)
    print(f"Report: {reproduction.folder / 'report.html'}")
    return 0


def _print_runs(runs: Mapping[str, Sequence["Estimate"]]) -> None:
    from harness.runtime.progress import duration

    def seconds(steps: Iterable["Estimate"]) -> float:
        return sum(step.seconds for step in steps if step.certain)

    rows = []
    for name, steps in runs.items():
        training = [step for step in steps if step.is_training]
        others = [step for step in steps if not step.is_training]
        models = ", ".join(
            f"{step.model} ({step.work.removeprefix('train ')})" for step in training
        )
        training_time = duration(seconds(training)) if training else ""
        rows.append([name, models, training_time, duration(seconds(others))])
    print_table(["Run", "Trains", "Training", "Evaluation"], rows, labels=2)
    print(
        f"Estimate: roughly {duration(sum(map(seconds, runs.values())))}. Stored work is skipped. "
        "Attacks that a run may add are not in this estimate. Nothing was written."
    )
