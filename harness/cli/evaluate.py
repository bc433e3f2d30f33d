"""Train what is missing, attack, analyse and write the reports."""

import argparse
import time
from typing import TYPE_CHECKING

from harness.cli.options import add_config, add_settings, read_settings
from harness.cli.terminal import print_summary, print_table

if TYPE_CHECKING:
    from harness.planning.inputs import Inputs
    from harness.runtime.journal import Journal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its time")


def run(arguments: argparse.Namespace) -> int:
    settings, started = read_settings(arguments), time.time()  # the imports take seconds

    from harness import pipeline
    from harness.planning.inputs import read_inputs
    from harness.records.completeness import gaps
    from harness.runtime.environment import isolated
    from harness.runtime.journal import Journal
    from harness.runtime.progress import Messenger

    journal = Journal(Messenger(), arguments.debug, started=started)
    with isolated():
        if arguments.dry_run:
            inputs = read_inputs(settings, journal)
            pipeline.require_room(inputs, journal)
            _print_plan(inputs, journal)
            return 1 if journal.failures else 0
        results = pipeline.run(settings, journal)
    print_summary(results)
    return 1 if gaps(results.manifest) else 0


def _print_plan(inputs: "Inputs", journal: "Journal") -> None:
    from harness.engine.pilot import pilot
    from harness.planning.estimate import estimate
    from harness.runtime.progress import duration

    steps = estimate(inputs, journal, pilot)
    rows = [
        [
            step.dataset,
            step.model,
            step.work + ", if needed" * (not step.certain),
            duration(step.seconds),
        ]
        for step in steps
    ]
    print_table(["Data", "Model", "Work", "Time"], rows, labels=3)
    sure = duration(sum(step.seconds for step in steps if step.certain))
    basis = "a pilot on a few images"
    if rough := [step.model for step in steps if step.is_rough]:
        basis = f"a few timed passes of {', '.join(dict.fromkeys(rough))}, so it is rough"
    print(
        f"Estimate: about {sure} on {inputs.device}, from {basis}. The run skips any of it that "
        "is stored."
    )
    if further := sum(step.seconds for step in steps if not step.certain):
        print(f'The rows marked "if needed" would add {duration(further)}.')
    if limit := inputs.settings.time_limit:
        print(f"--time-limit ends the run after {duration(limit)}, not counting training.")
