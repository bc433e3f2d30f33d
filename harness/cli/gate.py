"""Pass or fail a run against minimum accuracies or a baseline run."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config.budgets import parse_budget
from harness.core.errors import InputError
from harness.core.registry import canonical_name

if TYPE_CHECKING:
    from harness.analysis.gate.checks import Check, Minimum


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run folder")

    def add(option: str, text: str, *, many: bool = False, **more: Any) -> None:
        """Add a flag that collects its values, so that repeating it drops no check."""
        kind: dict[str, Any] = {"nargs": "+", "action": "extend"} if many else {"action": "append"}
        parser.add_argument(option, help=text, default=[], **kind, **more)

    add("--min-clean", "the minimum clean accuracy, such as 0.95 or 95%%", metavar="A")
    add(
        "--min-accuracy",
        "the minimum robust accuracy, at budget EPS or at every budget; union=A is the minimum "
        "under all threats together",
        metavar="[THREAT:][EPS=]A",
        many=True,
    )
    add(
        "--min-certified",
        "the minimum certified accuracy, at budget EPS or at every budget",
        metavar="[THREAT:][EPS=]A",
        many=True,
    )
    add("--attack", "use the accuracy under this attack (default: worst-case)", metavar="NAME")
    add("--baseline", "fail if accuracy is significantly lower than in this run", metavar="RUN")
    add("--fail-on", "fail on findings of these kinds", choices=["masking", "warning"], many=True)
    add(
        "--models",
        "check only these models (default: all but the original of a hardened model)",
        metavar="NAME",
        many=True,
    )
    parser.add_argument("--junit", metavar="FILE", help="write the checks as JUnit XML")


def run(arguments: argparse.Namespace) -> int:
    from harness.analysis.gate.checks import Gate
    from harness.analysis.results import analyse
    from harness.records.folder import RunFolder

    minimums = [*arguments.min_clean, *arguments.min_accuracy, *arguments.min_certified]
    if not (minimums or arguments.baseline or arguments.fail_on):
        raise InputError(
            "Nothing to check. Give --min-clean, --min-accuracy, --min-certified, --baseline or "
            "--fail-on."
        )
    results = analyse(RunFolder(arguments.folder))
    ran = [attack for model in results.model_records for attack in model.scored_attacks]
    names = [*results.manifest.models, *ran]
    models = [_stored_spelling(name, names) for name in arguments.models]
    if (hardening := results.manifest.hardening) and not models:
        models = [name for name in results.manifest.models if name != hardening.model]
        print(f"{hardening.model} is not checked, as {hardening.hardened} replaces it.")
    checks = Gate(
        models=models,
        min_clean=[*map(_read_accuracy, arguments.min_clean)],
        min_accuracy=[
            _read_minimum(text, results.robustness["threat"]) for text in arguments.min_accuracy
        ],
        min_certified=[
            _read_minimum(text, results.manifest.threats) for text in arguments.min_certified
        ],
        attacks=[_stored_spelling(name, names) for name in arguments.attack],
        baselines=[*map(RunFolder, arguments.baseline)],
        fail_on=arguments.fail_on,
    ).checks(results)
    for check in checks:
        outcome = "pass" if check.passed else "FAIL"
        print(f"{outcome}  {check.model_name}: {check.name}: {check.detail}")
    if arguments.junit:
        _write_junit(checks, Path(arguments.junit))
    failed = sum(not check.passed for check in checks)
    print(f"The gate failed {failed} of {len(checks)} checks." if failed else "The gate passed.")
    return 1 if failed else 0


def _stored_spelling(name: str, stored: Iterable[str]) -> str:
    return {canonical_name(other): other for other in stored}.get(canonical_name(name), name)


def _read_minimum(text: str, threats: Iterable[str]) -> "Minimum":
    """Read `[THREAT:][EPS=]A`, or `THREAT=A` as in union=0.5."""
    from harness.analysis.gate.checks import Minimum

    name, colon, rest = text.rpartition(":")
    eps, equals, least = rest.rpartition("=")
    if not colon and eps[:1].isalpha():
        name, equals = eps, ""
    threat = _stored_spelling(name, threats) or None
    return Minimum(threat, parse_budget(eps) if equals else None, _read_accuracy(least))


def _read_accuracy(text: str) -> float:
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
        case = ElementTree.SubElement(
            suite, "testcase", classname=_for_xml(check.model_name), name=_for_xml(check.name)
        )
        if not check.passed:
            ElementTree.SubElement(case, "failure", message=_for_xml(check.detail))
    write_bytes(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _for_xml(text: str) -> str:
    """Spell out control characters, most of which XML cannot hold even when escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
