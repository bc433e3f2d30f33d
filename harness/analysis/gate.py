"""Passing or failing a run. A result that is missing is never a pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.comparison import (
    differences,
    release_caveat,
    require_comparable,
    unequal_attacks,
    why_not_alike,
    why_not_paired,
)
from harness.analysis.findings.table import MASKING
from harness.analysis.results import Results, select
from harness.analysis.units import Units
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.model_records import each_model
from harness.records.schema import CLEAN, WORST_CASE

_SIGNIFICANCE = 0.05
_ABSENT = "the run has no such result"


@dataclass(frozen=True)
class Check:
    subject: str
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Gate:
    models: Sequence[str] = ()
    min_clean: Sequence[float] = ()
    min_accuracy: Sequence[tuple[float | None, float]] = ()
    """Pairs of a budget (None for every one) and the least accuracy there."""
    attacks: Sequence[str] = ()
    """Those to judge in place of the worst case."""
    baselines: Sequence[RunFolder] = ()
    fail_on: Sequence[str] = ()

    def checks(self, results: Results) -> list[Check]:
        checks = [
            Check(gap.model, "finished", False, gap.message)
            for gap in gaps(results.manifest)
            if self._covers(gap.model) or gap.model not in results.manifest.models
        ]
        if outdated := RunFolder(results.path).outdated():
            checks.append(Check(str(results.path), "up to date", False, outdated))
        for dataset in results.manifest.datasets:
            units = Units.of(results.manifest, dataset)
            for model in self.models or results.manifest.models:
                subject, names = (
                    f"{model} on {dataset.name}",
                    {"model": model, "dataset": dataset.name},
                )
                if select(results.clean, **names).empty:
                    checks.append(Check(subject, "present", False, _ABSENT))
                    continue
                found = [*self._minimums(results, names, units), *self._findings(results, names)]
                checks += [Check(subject, *check) for check in found]
        return checks + [c for old in self.baselines for c in self._against(old, results)]

    @property
    def _judged(self) -> Sequence[str]:
        return self.attacks or [WORST_CASE]

    def _covers(self, model: str) -> bool:
        return not self.models or model in self.models

    def _minimums(
        self, results: Results, names: dict[str, str], units: Units
    ) -> Iterator[tuple[str, bool, str]]:
        def at_least(name: str, accuracy: float, least: float) -> tuple[str, bool, str]:
            return name, accuracy >= least, f"{accuracy:.2%}, and the minimum is {least:.2%}"

        for least in self.min_clean:
            accuracy = select(results.clean, **names)["accuracy"].item()
            yield at_least("clean accuracy", float(accuracy), least)
        for attack in self._judged:
            rows = select(results.robustness, **names, attack=attack)
            if rows.empty and self.attacks and not self.min_accuracy:
                yield attack, False, _ABSENT
            for wanted, least in self.min_accuracy:
                matches = [
                    (eps, accuracy)
                    for eps, accuracy in zip(rows["eps"], rows["accuracy"], strict=True)
                    if (eps > 0 if wanted is None else math.isclose(eps, wanted, rel_tol=1e-6))
                ]
                row = f"{attack} (cumulative)" if rows["cumulative"].any() else attack
                for eps, accuracy in matches:
                    yield at_least(f"{row} at ε = {units.short(eps)}", accuracy, least)
                if not matches:
                    where = "" if wanted is None else f" at ε = {units.short(wanted)}"
                    yield f"{attack}{where}", False, _ABSENT

    def _findings(self, results: Results, names: dict[str, str]) -> Iterator[tuple[str, bool, str]]:
        rows = select(results.findings, **names)
        for kind in self.fail_on:
            hits = rows[
                rows["code"].isin(MASKING) if kind == "masking" else rows["severity"] != "info"
            ]
            yield f"no {kind} finding", hits.empty, " ".join(hits["message"]) or "none found"

    def _against(self, baseline: RunFolder, results: Results) -> Iterator[Check]:
        require_comparable(baseline, RunFolder(results.path))
        caveat = release_caveat(baseline.manifest(), results.manifest)
        before = list(each_model(baseline))
        # One model on each side is the same model under a new name, such as a checkpoint's.
        renamed = len(results.manifest.models) == len(baseline.manifest().models) == 1
        matched = []
        for old in before:
            subject = f"{old.entry.model} on {old.dataset.name}"
            same = [new for new in results.model_records if new.dataset.hash == old.dataset.hash]
            same = [new for new in same if renamed or new.entry.model == old.entry.model]
            if not (renamed or self._covers(old.entry.model)):
                continue
            if not same:
                yield Check(subject, "present", False, "the baseline has it, and this run does not")
                continue
            matched.append(same[0].names)
            rows = [r for r in differences(old, same[0]) if r["attack"] in (CLEAN, *self._judged)]
            # Runs that asked for no attack are judged on their clean figures.
            asked = self._judged if results.manifest.attacks else self.attacks
            for attack in (name for name in asked if all(row["attack"] != name for row in rows)):
                reason = why_not_alike(old, same[0]) or why_not_paired(old, same[0], attack)
                yield Check(subject, attack, False, reason or "one of the runs has no such result")
            units = Units.of(results.manifest, old.dataset)
            for row in rows:
                # Bonferroni's correction, or a sweep of many budgets would fail by chance.
                dropped = row["difference"] < 0 and row["p"] < _SIGNIFICANCE / len(rows)
                where = (
                    CLEAN
                    if row["attack"] == CLEAN
                    else f"{row['attack']} at ε = {units.short(row['eps'])}"
                )
                detail = "{second_accuracy:.2%} against {first_accuracy:.2%}, p = {p:.2g}".format(
                    **row
                )
                if dropped:
                    causes = " ".join(filter(None, [caveat, unequal_attacks(old, same[0])]))
                    detail += f". {causes}" if causes else ""
                yield Check(subject, f"no drop: {where}", not dropped, detail)
        for new in results.model_records:
            if new.names not in matched and self._covers(new.entry.model):
                subject = f"{new.entry.model} on {new.dataset.name}"
                yield Check(subject, "in the baseline", False, "the baseline has no such model")
