"""Train what is missing, attack, analyse and write the reports."""

import argparse
from typing import TYPE_CHECKING

from harness.cli.options import add_config, add_settings, read_settings
from harness.cli.terminal import print_summary, print_table

if TYPE_CHECKING:
    from harness.planning.setup import Setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its time")


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)

    from harness import pipeline
    from harness.planning.setup import Setup
    from harness.records.completeness import gaps
    from harness.runtime.environment import isolated
    from harness.runtime.progress import Messenger

    with isolated():
        if arguments.dry_run:
            setup = Setup(settings, Messenger(), debug=arguments.debug)
            _print_plan(setup)
            return 1 if setup.failures else 0
        results = pipeline.run(settings, Messenger(), debug=arguments.debug)
    print_summary(results)
    return 1 if gaps(results.manifest) else 0


def _print_plan(setup: "Setup") -> None:
    from harness.planning.estimate import estimate
    from harness.runtime.progress import duration

    setup.build_models()
    steps = list(estimate(setup))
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
    least = duration(sum(step.seconds for step in steps if step.certain))
    most = duration(sum(step.seconds for step in steps))
    span = least if least == most else f"{least} to {most}"
    print(
        f"Estimate: about {span} on {setup.device}, from a few timed passes. "
        "Attacks on a fragile model end sooner, and stored work is skipped."
    )
