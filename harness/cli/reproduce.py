"""Run a paper's whole protocol, and set our figures beside the published ones."""

import argparse

from harness.cli.options import RUN_OPTIONS, add_settings, read_settings
from harness.cli.terminal import console, print_table
from harness.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paper", nargs="?", choices=["kcn", "fashion"], default="kcn", help="default: kcn"
    )
    parser.add_argument(
        "--as-published",
        action="store_true",
        help="follow the KCN paper's recipe and attack, and test where its advantage comes from",
    )
    parser.add_argument(
        "--seeds",
        dest="repeats",  # each seed is a run of its own here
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
    add_settings(parser, [*RUN_OPTIONS, "samples", "out", "workers", "scheduler"])


def run(arguments: argparse.Namespace) -> int:
    settings, seeds = read_settings(arguments), {}
    for dataset, _, count in (text.rpartition("=") for text in arguments.repeats):
        if not count.isdecimal() or not int(count):
            raise InputError(f"--seeds is '{count}'. Give a whole number, 1 or more.")
        seeds[dataset] = int(count)

    from harness.papers.reproduce import reproduce
    from harness.reports.document import Table, Text
    from harness.runtime.environment import isolated

    with isolated():
        document, folder = reproduce(
            arguments.paper,
            settings,
            seeds,
            as_published=arguments.as_published,
            debug=arguments.debug,
        )
    for block in document.sections[0].blocks:
        console().print(
            f"{block.lead} {block.text}".strip() if isinstance(block, Text) else block.caption
        )
        if isinstance(block, Table):
            print_table(block.header, block.rows, block.labels)
    print(f"Report: {folder / 'report.html'}")
    return 0
