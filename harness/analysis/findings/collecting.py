"""Putting a run, or a probe alone, to every test in the table."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from harness.analysis.findings.case import Case
from harness.analysis.findings.table import RULES
from harness.records.completeness import Gap
from harness.records.manifest import Diagnosis
from harness.records.schema import OOD


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str


def finding(code: str, seen: str) -> Finding:
    return Finding(code, RULES[code].severity, f"{seen} {RULES[code].advice}")


def of_probe(diagnosis: Diagnosis) -> Iterator[Finding]:
    return (
        finding(code, seen) for code, rule in RULES.items() if (seen := rule.of_probe(diagnosis))
    )


def of_model(case: Case) -> Iterator[Finding]:
    for code, rule in RULES.items():
        seen = filter(None, chain([rule.of_probe(case.model.entry.diagnosis)], rule.of_run(case)))
        yield from (finding(code, each) for each in islice(seen, 1 if rule.once else None))


def of_gap(gap: Gap) -> Finding:
    lost = "Its worst case is" if gap.attack not in ("", OOD) else "Those results are"
    return finding("failed", f"{gap.message.rstrip('.')}. {lost} missing from this report.")
