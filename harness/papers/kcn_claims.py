"""The KCN paper's claims, judged from the records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.published import KCN_SIDES
from harness.analysis.results import Results, select
from harness.analysis.statistics import paired
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import Array

_AS_ACCURATE = 0.005
Interval = tuple[float, float, float]


@dataclass(frozen=True)
class Claim:
    dataset: str
    claim: str
    verdict: str
    advantages: tuple[Interval, ...]
    """KCN's advantage over CapsNet with its 95% interval, for each seed."""


def judge(advantages: Sequence[Interval], allowance: float = 0) -> str:
    """A claim holds or fails only if it does so with every seed."""
    if all(high < 0 for _, _, high in advantages):
        return "fails"
    return "holds" if all(low > -allowance for _, low, _ in advantages) else "too close to call"


def claims(dataset: str, seeds: Sequence[Results]) -> Iterator[Claim]:
    def claim(words: str, advantages: list[Interval], allowance: float = 0) -> Claim:
        return Claim(dataset, words, judge(advantages, allowance), tuple(advantages))

    yield claim("As accurate as CapsNet, or better", [*map(_accuracy, seeds)], _AS_ACCURATE)
    for attack, side in KCN_SIDES.items():
        yield claim(
            f"Degrades more slowly, {side}", [_slower(results, attack) for results in seeds]
        )
    for attack, side in KCN_SIDES.items():
        yield claim(
            f"Its l2 detects better, {side}", [_detects(results, attack) for results in seeds]
        )


def _pair(results: Results) -> list[ModelRecords]:
    models = {outcomes.entry.model: outcomes for outcomes in results.model_records}
    return [models["kcn"], models["capsnet"]]


def _accuracy(results: Results) -> Interval:
    gap = paired(*(is_correct(model.clean) for model in _pair(results)))
    return gap.difference, gap.low, gap.high


def _slower(results: Results, attack: str) -> Interval:
    """How much less accuracy KCN loses, averaged over the budgets above 0."""

    def lost(model: ModelRecords) -> Array:
        attacked = model.correct(attack)[[eps > 0 for eps in model.budgets]]
        return is_correct(model.clean) - attacked.mean(0)  # type: ignore[no-any-return]

    kcn, capsnet = map(lost, _pair(results))
    saved = capsnet - kcn
    return _around(float(saved.mean()), 1.96 * float(saved.std()) / math.sqrt(len(saved)))


def _detects(results: Results, attack: str) -> Interval:
    """The two AUCs are taken as independent, which widens the interval."""
    rows = select(results.detection, attack=attack, signal="l2", eps=None).set_index("model")
    areas, halves = rows["auc"], (rows["auc_high"] - rows["auc_low"]) / 2
    return _around(areas["kcn"] - areas["capsnet"], math.hypot(halves["kcn"], halves["capsnet"]))


def _around(value: float, half: float) -> Interval:
    return value, value - half, value + half
