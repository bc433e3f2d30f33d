"""Applies every rule to a run, or to a probe alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.findings.case import Case
from harness.analysis.findings.rules import RULES, Rule
from harness.analysis.next_steps import NextStep
from harness.records.completeness import Gap
from harness.records.manifest import Diagnosis, Manifest


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str
    command: str | None = None
    """The command to run next, which is also the end of the message."""


def make_finding(code: str, observation: str, step: NextStep | None = None) -> Finding:
    message = " ".join([observation, RULES[code].advice, *(step or ())])
    return Finding(code, RULES[code].severity, message, step.command if step else None)


def probe_findings(diagnosis: Diagnosis) -> Iterator[Finding]:
    for code, rule in RULES.items():
        if observation := rule.probe_check(diagnosis):
            yield make_finding(code, observation)


def model_findings(
    cases: Sequence[Case], manifest: Manifest
) -> Iterator[tuple[str | None, Finding]]:
    """Yield one model's findings, each with its threat, or with None if it holds under any."""
    for code, rule in RULES.items():
        for threat, observation, case in _observations(rule, cases):
            yield threat, make_finding(code, observation, rule.next_step(manifest, case.model))
            if rule.once:
                break


def gap_finding(gap: Gap) -> Finding:
    lost = "Its worst case is" if gap.attack and gap.spoils_worst_case else "Those results are"
    return make_finding("failed", f"{gap.message.rstrip('.')}. {lost} missing from this report.")


def _observations(rule: Rule, cases: Sequence[Case]) -> Iterator[tuple[str | None, str, Case]]:
    if rule.expected_of_smoothing and cases[0].model.entry.smoothing:
        return
    if rule.masking or rule.needs_attacker:
        cases = [case for case in cases if case.model.threat.adversarial]
    if cases and (observation := rule.probe_check(cases[0].model.entry.diagnosis)):
        yield None, observation, cases[0]
    for case in (case for case in cases if rule.any_task or case.model.scoring.has_one_class):
        threat = None if rule.clean_only else case.model.entry.threat
        yield from ((threat, observation, case) for observation in rule.run_check(case))
