"""Attack models on a data set, and write a report on their robustness.

examples:
  advharness evaluate --models cnn --dataset digits --quick
  advharness evaluate --models timm:resnet18 --weights best.pt \\
      --dataset photos/ --eps 4/255 8/255 --time-limit 10m
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli.imports import uncollected_imports
from harness.cli.options import add_grouped_settings, read_settings
from harness.cli.terminal import print_summary, print_table

if TYPE_CHECKING:
    from harness.analysis.results import Results
    from harness.config.settings import Settings
    from harness.planning.estimate import Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common = add_grouped_settings(parser)
    common.add_argument(
        "--dry-run", action="store_true", help="only print the plan and an estimate of its time"
    )


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    started = time.time()  # The imports below take seconds, which count towards --time-limit.

    with uncollected_imports():
        from harness import pipeline
        from harness.runtime.environment import isolated
        from harness.runtime.journal import Journal
        from harness.runtime.progress import Messenger

    journal = Journal(Messenger(), arguments.debug, started=started)
    with isolated():
        if arguments.dry_run:
            inputs, estimates = pipeline.dry_run(settings, journal)
            _print_plan(estimates, str(inputs.device), settings)
            return 1 if journal.failures else 0
        results = pipeline.run(settings, journal)
    return finish(results)


def finish(results: "Results") -> int:
    """Print the verdict, and return the exit status."""
    from harness.records.completeness import gaps
    from harness.records.folder import RunFolder

    print_summary(results)
    if outdated := RunFolder(results.path).outdated_warning():
        print(outdated)
    return 1 if outdated or gaps(results.manifest) else 0


def note_refusal(words: Sequence[str]) -> None:
    """Mark the run folder of a refused command as outdated, so that no gate passes on it.

    The command line or its config file may be what was refused, so both are read leniently.
    """
    if not words or words[0] not in ("evaluate", "harden"):
        return
    from harness.config.files import read_out_folder
    from harness.records.folder import RunFolder

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?")
    parser.add_argument("--config", nargs="?")
    parser.add_argument("--dry-run", nargs="?", const=True)
    arguments, _ = parser.parse_known_args(words[1:])
    out = arguments.out
    if not out and arguments.config:
        out = read_out_folder(Path(arguments.config).expanduser())
    if out and not arguments.dry_run:
        RunFolder(out).mark_outdated()


def _print_plan(estimates: Sequence["Estimate"], device: str, settings: "Settings") -> None:
    from harness.runtime.progress import duration

    rows = [
        [
            step.dataset,
            step.model,
            step.work if step.certain else f"{step.work}, if needed",
            duration(step.seconds),
        ]
        for step in estimates
    ]
    print_table(["Data", "Model", "Work", "Time"], rows, labels=3)
    certain = duration(sum(step.seconds for step in estimates if step.certain))
    basis = "a pilot on a few images"
    if rough := [step.model for step in estimates if step.is_rough]:
        basis = f"a few timed passes of {', '.join(dict.fromkeys(rough))}, so it is rough"
    print(
        f"Estimate: about {certain} on {device}, from {basis}. The run skips any of it that is "
        "stored."
    )
    if further := sum(step.seconds for step in estimates if not step.certain):
        print(f'The rows marked "if needed" would add {duration(further)}.')
    if limit := settings.time_limit:
        print(f"--time-limit ends the run after {duration(limit)}, not counting training.")
