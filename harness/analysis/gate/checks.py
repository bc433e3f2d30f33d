"""The checks of a gate. A result that is missing, or too weak to fail, is never a pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.analysis.comparison import (
    RecordsByThreat,
    differences,
    pair_by_threat,
    release_caveat,
    require_comparable,
    unequal_attacks_caveat,
    why_not_alike,
    why_not_paired,
)
from harness.analysis.findings.rules import MASKING
from harness.analysis.gate.evidence import why_meaningless, why_too_few_images, why_too_weak
from harness.analysis.results import Results, select
from harness.analysis.statistics import SIGNIFICANCE
from harness.analysis.tables.accuracy import Row
from harness.analysis.units import describe_setting, format_eps
from harness.core.errors import short_list, suggest
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.opening import open_all_records
from harness.records.schema import CLEAN, UNION, WORST_CASE

_ABSENT = "the run has no such result"
_DROP = (
    "{second_accuracy:.2%} of {n:,} {unit}s, and the baseline has {first_accuracy:.2%} "
    "(p = {p:.2g})"
)
_Outcome = tuple[str, bool, str]
"""The `name`, `passed` and `detail` of a `Check`."""
_Key = dict[str, Any]
"""The `model`, the `dataset` and any `seed` that select one model's rows of a table."""


@dataclass(frozen=True)
class Check:
    model_name: str
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Minimum:
    """The lowest accuracy allowed under a threat at a budget. None matches any threat or budget."""

    threat: str | None
    eps: float | None
    accuracy: float

    def covers(self, threat: str, eps: float) -> bool:
        if self.threat not in (None, threat):
            return False
        return eps != 0 if self.eps is None else math.isclose(eps, self.eps, rel_tol=1e-6)


@dataclass(frozen=True)
class Gate:
    """The conditions that a run must meet. The fields are the options of the `gate` command."""

    models: Sequence[str] = ()
    min_clean: Sequence[float] = ()
    min_accuracy: Sequence[Minimum] = ()
    min_certified: Sequence[Minimum] = ()
    attacks: Sequence[str] = ()
    """The attacks to judge in place of the worst case."""
    baselines: Sequence[RunFolder] = ()
    fail_on: Sequence[str] = ()

    def checks(self, results: Results) -> list[Check]:
        manifest, checks = results.manifest, []
        for gap in gaps(manifest):
            model = manifest.without_seed(gap.model)
            if self._covers(model) or model not in manifest.models:
                checks.append(Check(gap.model, "finished", False, gap.message))
        if outdated := RunFolder(results.path).outdated_warning():
            checks.append(Check(str(results.path), "up to date", False, outdated))
        for dataset in manifest.distinct_datasets:
            for model in self.models or manifest.models:
                checks += self._check_model(results, model, dataset.name)
        for baseline in self.baselines:
            checks += self._check_baseline(baseline, results)
        return checks

    @property
    def _judged_attacks(self) -> Sequence[str]:
        return self.attacks or [WORST_CASE]

    def _covers(self, model: str) -> bool:
        return not self.models or model in self.models

    def _objection(self, models: RecordsByThreat, manifest: Manifest) -> str:
        """Return why these records can pass no check of robustness, or ""."""
        # A user who names an attack accepts its strength.
        too_weak = "" if self.attacks else why_too_weak(models, manifest)
        return too_weak or why_too_few_images(models) or why_meaningless(models)

    def _check_model(self, results: Results, model: str, dataset: str) -> Iterator[Check]:
        """Check one model on one data set. Each of its seeds must pass."""
        key: _Key = {"model": model, "dataset": dataset}
        clean, name = select(results.clean, **key), f"{model} on {dataset}"
        if clean.empty:
            yield Check(name, "present", False, _ABSENT)
        for seed in clean.get("seed", [None] * len(clean)):
            seed_key = key if seed is None else key | {"seed": seed}
            title = name if seed is None else f"{name}, seed {seed}"
            for check in (self._check_accuracy, self._check_certified, self._check_findings):
                yield from (Check(title, *outcome) for outcome in check(results, seed_key))

    def _check_accuracy(self, results: Results, key: _Key) -> Iterator[_Outcome]:
        manifest, models = results.manifest, _records(results, key)
        for least in self.min_clean:
            (clean,) = select(results.clean, **key).to_dict("records")
            yield _at_least(
                f"clean {manifest.scoring.measure}",
                clean,
                least,
                why_too_few_images(models),
                manifest,
            )
        for attack in self._judged_attacks:
            rows = select(results.robustness, **key, attack=attack).to_dict("records")
            if not rows and self.attacks and not self.min_accuracy:
                yield attack, False, _ABSENT
            for minimum in self.min_accuracy:
                matches = [row for row in rows if minimum.covers(row["threat"], row["eps"])]
                for row in matches:
                    name = f"{attack} (cumulative)" if row["cumulative"] else attack
                    if isinstance(row.get("target"), str):
                        name += f" aimed at {row['target']}"
                    setting = describe_setting(manifest, row["dataset"], row["threat"], row["eps"])
                    objection = self._objection(_under(row["threat"], models), manifest)
                    yield _at_least(f"{name} {setting}", row, minimum.accuracy, objection, manifest)
                if not matches:
                    known, detail = set(results.robustness["threat"]), _why_absent(minimum, models)
                    if minimum.threat and known and minimum.threat not in known:
                        detail += f". {suggest(minimum.threat, known)}"
                    yield attack + _describe_unmatched(minimum, manifest, key), False, detail

    def _check_certified(self, results: Results, key: _Key) -> Iterator[_Outcome]:
        """Check certified accuracy. A threat that has no certificates fails."""
        manifest = results.manifest
        # The last method's row replaces the earlier ones, whose certificates it includes.
        rows = select(results.certified, **key).to_dict("records")
        certified = {(row["threat"], row["eps"]): row for row in rows}
        models = _records(results, key)
        objection = why_too_few_images(models) or why_meaningless(models)
        settings = [
            (dataset.threat, eps)
            for dataset in manifest.datasets
            if dataset.name == key["dataset"] and manifest.threats[dataset.threat].adversarial
            for eps in dataset.budgets
        ]
        for minimum in self.min_certified:
            matches = [setting for setting in settings if minimum.covers(*setting)]
            for match in matches:
                name = f"certified {describe_setting(manifest, key['dataset'], *match)}"
                if match in certified:
                    yield _at_least(name, certified[match], minimum.accuracy, objection, manifest)
                else:
                    yield name, False, "the run has no certificate there. See --certify"
            if not matches:
                name = f"certified{_describe_unmatched(minimum, manifest, key)}"
                yield name, False, _why_absent(minimum, models)

    def _check_findings(self, results: Results, key: _Key) -> Iterator[_Outcome]:
        rows, models = select(results.findings, **key), _records(results, key)
        for kind in self.fail_on:
            if kind == "masking":
                hits = rows[rows["code"].isin(MASKING)]
                objection = self._objection(models, results.manifest)
            else:
                hits, objection = rows[rows["severity"] != "info"], ""
            none_found = _qualify(f"none found in {len(models[0].clean):,} images", objection)
            detail = " ".join(hits["message"]) or none_found
            yield f"no {kind} finding", hits.empty and not objection, detail

    def _check_baseline(self, baseline: RunFolder, results: Results) -> Iterator[Check]:
        require_comparable(baseline, RunFolder(results.path))
        old_run, new_run = baseline.manifest(), results.manifest
        caveat = release_caveat(old_run, new_run)
        # If each run has one model, it is the same model, perhaps under a new checkpoint's name.
        is_single = len(new_run.models) == len(old_run.models) == 1

        def identity(run: Manifest, model: ModelRecords) -> object:
            name = model.entry.seed - run.seed if is_single else model.entry.model
            return name, model.dataset.hash

        current, matched = group_by_model(results.model_records), []
        for olds in group_by_model(open_all_records(baseline)):
            old, title = olds[0], _title(olds[0])
            if not (is_single or self._covers(old_run.without_seed(old.entry.model))):
                continue
            same = [
                news for news in current if identity(new_run, news[0]) == identity(old_run, old)
            ]
            if same:
                matched.append(same[0][0].names)
                outcomes = self._check_drops(olds, same[0], new_run, caveat)
                yield from (Check(title, *outcome) for outcome in outcomes)
            else:
                yield Check(title, "present", False, "the baseline has it, and this run does not")
        for new, *_ in current:
            if new.names not in matched and self._covers(new_run.without_seed(new.entry.model)):
                yield Check(_title(new), "in the baseline", False, "the baseline has no such model")

    def _check_drops(
        self, olds: RecordsByThreat, news: RecordsByThreat, manifest: Manifest, caveat: str
    ) -> Iterator[_Outcome]:
        rows = [r for r in differences(olds, news) if r["attack"] in (CLEAN, *self._judged_attacks)]
        yield from self._check_all_compared(olds, news, manifest, rows)
        pairs = pair_by_threat(olds, news)
        unequal = {old.entry.threat: unequal_attacks_caveat(old, new) for old, new in pairs}
        for row in rows:
            # Without Bonferroni's correction, a sweep of many budgets would fail by chance.
            level = SIGNIFICANCE / len(rows)
            dropped = row["difference"] < 0 and row["p"] < level
            name, detail = (
                f"no drop: {row['attack']}",
                _DROP.format(**row, unit=manifest.scoring.unit),
            )
            causes = " ".join(filter(None, [caveat, unequal.get(row["threat"])]))
            if dropped and causes:
                detail += f". {causes}"
            if row["attack"] == CLEAN:
                objection = why_too_few_images(news)
            else:
                setting = describe_setting(
                    manifest, news[0].dataset.name, row["threat"], row["eps"]
                )
                name += f" {setting}"
                objection = self._objection(_under(row["threat"], news), manifest)
            # McNemar's p is 2 / 2ⁿ if all n images are lost.
            if 2 * 0.5 ** len(news[0].clean) >= level:
                objection = "not even the loss of every image would be significant. Use more images"
            yield name, not (dropped or objection), _qualify(detail, objection)

    def _check_all_compared(
        self, olds: RecordsByThreat, news: RecordsByThreat, manifest: Manifest, rows: list[Row]
    ) -> Iterator[_Outcome]:
        """Fail each judged attack that `rows` lacks under a threat that should have it."""
        compared = {(row["attack"], row["threat"]) for row in rows}
        pairs = pair_by_threat(olds, news)
        for attack in self._judged_attacks:
            expected = [pair for pair in pairs if any(attack in m.scored_attacks for m in pair)]
            # A run that asked for no attack is judged on its clean accuracy alone.
            if attack == WORST_CASE and manifest.attacks:
                expected = pairs
            elif self.attacks and not expected:
                expected = pairs[:1]
            for old, new in expected:
                if (attack, old.entry.threat) not in compared:
                    reason = why_not_alike(old, new) or why_not_paired(old, new, attack)
                    name = f"{attack} under {old.entry.threat}" if len(pairs) > 1 else attack
                    yield name, False, reason or "one of the runs has no such result"


def _at_least(
    name: str, row: dict[Any, Any], least: float, objection: str, manifest: Manifest
) -> _Outcome:
    counted = f"{row['n']:,} {manifest.scoring.unit}s"
    detail = f"{row['accuracy']:.2%} of {counted}, and the minimum is {least:.2%}"
    if row["accuracy"] >= least:
        return name, not objection, _qualify(detail, objection)
    return name, False, detail


def _qualify(detail: str, objection: str) -> str:
    return f"{detail}, but {objection}" if objection else detail


def _title(model: ModelRecords) -> str:
    return f"{model.entry.model} on {model.dataset.name}"


def _records(results: Results, key: _Key) -> RecordsByThreat:
    return [
        model
        for model in results.model_records
        if results.manifest.without_seed(model.entry.model) == key["model"]
        and model.entry.dataset == key["dataset"]
        and model.entry.seed == key.get("seed", model.entry.seed)
    ]


def _under(threat: str, models: RecordsByThreat) -> RecordsByThreat:
    """Return the records under a threat, a group of threats, or the union."""
    return [m for m in models if threat in (m.entry.threat, m.threat.group, UNION)]


def _why_absent(minimum: Minimum, models: RecordsByThreat) -> str:
    """Return why a minimum matches no result, with the run's budgets if it names another one."""
    chosen = [m for m in models if minimum.threat in (None, m.entry.threat, m.threat.group)]
    budgets = [format_eps(eps) for eps in sorted({eps for m in chosen for eps in m.budgets})]
    if minimum.eps is None or not budgets or format_eps(minimum.eps) in budgets:
        return _ABSENT
    return (
        f"the run lacks this budget, and has only {short_list(budgets, 12)}. Give a budget that "
        "it has, or evaluate again with this one"
    )


def _describe_unmatched(minimum: Minimum, manifest: Manifest, key: _Key) -> str:
    """Describe the threat and budget of a minimum that matches no result of the run."""
    if manifest.norm and minimum.eps is not None and minimum.threat in (None, manifest.norm):
        return f" {describe_setting(manifest, key['dataset'], manifest.norm, minimum.eps)}"
    under = f" under {minimum.threat}" if minimum.threat else ""
    return under if minimum.eps is None else f"{under} at ε = {format_eps(minimum.eps)}"
