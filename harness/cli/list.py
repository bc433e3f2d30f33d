"""Show what is registered, a line each."""

import argparse
import sys

from harness.cli.options import add_settings
from harness.core.errors import InputError, suggest
from harness.core.registry import ATTACKS, MODELS, THREATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind", nargs="?", metavar="models|attacks|threats|datasets", help="default: all"
    )
    add_settings(parser, ["plugin"])


def run(arguments: argparse.Namespace) -> int:
    from harness.data.catalog import CATALOG
    from harness.runtime.plugins import load_plugins

    for problem in load_plugins(arguments.plugin or []):
        print(problem, file=sys.stderr)
    kinds = {
        "models": {entry.name: entry.summary for entry in MODELS.entries.values()},
        "attacks": {entry.name: entry.summary for entry in ATTACKS.entries.values()},
        "threats": {entry.name: entry.summary for entry in THREATS.entries.values()},
        "datasets": {named.info.name: named.summary for named in CATALOG},
    }
    if arguments.kind not in (None, *kinds):
        raise InputError(f"Cannot list '{arguments.kind}'. {suggest(arguments.kind, kinds)}")
    for kind, summaries in kinds.items():
        if arguments.kind is None:
            print(f"{kind}:")
        if arguments.kind in (None, kind):
            for name, summary in summaries.items():
                print(f"{'' if arguments.kind else '  '}{name:<18} {summary}".rstrip())
    return 0
