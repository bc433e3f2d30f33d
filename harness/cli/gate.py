"""Pass or fail a run against minimum accuracies or a baseline run."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import InputError
from harness.core.registry import plain
from harness.run.budgets import parse_budget

if TYPE_CHECKING:
    from harness.analysis.gate import Check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="a run folder")
    add("--min-clean", metavar="A", help="the least clean accuracy, such as 0.95 or 95%%")
    add(
        "--min-accuracy",
        metavar="[EPS=]A",
        nargs="+",
        action="extend",
        help="the least accuracy at that budget, or at every one",
    )
    add(
        "--attack",
        default="worst-case",
        metavar="NAME",
        help="judge this attack (default: worst-case)",
    )
    add("--baseline", metavar="RUN", help="fail on a significant drop against this run")
    add("--fail-on", nargs="+", choices=["masking", "warning"], help="fail on such findings")
    add("--models", metavar="NAME", nargs="+", help="judge only these (default: all)")
    add("--junit", metavar="FILE", help="write the checks as JUnit XML")


def run(arguments: argparse.Namespace) -> int:
    from harness.analysis.gate import Gate
    from harness.analysis.results import analyse
    from harness.records.folder import RunFolder

    if not (
        arguments.min_clean or arguments.min_accuracy or arguments.baseline or arguments.fail_on
    ):
        raise InputError(
            "Nothing to check. Give --min-clean, --min-accuracy, --baseline or --fail-on."
        )
    minimums = [text.rpartition("=") for text in arguments.min_accuracy or []]
    results = analyse(RunFolder(arguments.folder))
    spelled = {plain(name): name for name in [*results.manifest.models, *results.manifest.attacks]}
    checks = Gate(
        models=[spelled.get(plain(name), name) for name in arguments.models or []],
        min_clean=_accuracy(arguments.min_clean) if arguments.min_clean else None,
        min_accuracy=[
            (parse_budget(eps) if eps else None, _accuracy(least)) for eps, _, least in minimums
        ],
        attack=spelled.get(plain(arguments.attack), arguments.attack),
        baseline=RunFolder(arguments.baseline) if arguments.baseline else None,
        fail_on=arguments.fail_on or [],
    ).checks(results)
    for check in checks:
        print(
            f"{'pass' if check.passed else 'FAIL'}  {check.subject}: {check.name}: {check.detail}"
        )
    if arguments.junit:
        _write_junit(checks, Path(arguments.junit))
    failed = sum(not check.passed for check in checks)
    print(f"The gate failed {failed} of {len(checks)} checks." if failed else "The gate passed.")
    return 1 if failed else 0


def _accuracy(text: str) -> float:
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text):
        value = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
        if value <= 1:
            return value
    raise InputError(f"'{text}' is no accuracy. Write a share such as 0.9, or 90%.")


def _write_junit(checks: list["Check"], path: Path) -> None:
    from xml.etree import ElementTree

    from harness.core.storage import write_bytes

    failures = sum(not check.passed for check in checks)
    counts = {"name": "advharness gate", "tests": str(len(checks)), "failures": str(failures)}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts)
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=check.subject, name=check.name)
        if not check.passed:
            ElementTree.SubElement(case, "failure", message=check.detail)
    write_bytes(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))
