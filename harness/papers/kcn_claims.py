"""The KCN paper's claims, judged from the records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.analysis.published import KCN_SIDES
from harness.analysis.statistics import paired
from harness.papers.kcn_experiments import WHITE_BOX, Experiment
from harness.papers.kcn_sound import SoundAttacks
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import WORST_CASE, Array
from harness.reports.document import Table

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


def claims(experiment: Experiment, sound: SoundAttacks | None = None) -> Iterator[Claim]:
    def claim(words: str, advantages: list[Interval], allowance: float = 0) -> Claim:
        return Claim(experiment.dataset, words, judge(advantages, allowance), tuple(advantages))

    clean = [_ahead(is_correct(a.clean), is_correct(b.clean)) for a, b in _pairs(experiment)]
    yield claim("As accurate as CapsNet, or better", clean, _AS_ACCURATE)
    attacks = {words: (experiment, side) for side, words in KCN_SIDES.items()}
    if sound:
        attacks["cross-entropy FGSM"] = sound.cross_entropy, WHITE_BOX
    for words, (each, side) in attacks.items():
        slower = [_slower(*pair, each.setup.attack(side)) for pair in _pairs(each)]
        yield claim(f"Degrades more slowly, {words}", slower)
    for words, (each, side) in attacks.items():
        yield claim(f"Its l2 detects better, {words}", list(_detects(each, side)))
    if sound:
        left = ([model.correct(WORST_CASE)[-1] for model in p] for p in _pairs(sound.standard))
        yield claim("More robust, standard attacks", [_ahead(*pair) for pair in left])


def claim_table(judged: Sequence[Claim]) -> Table:
    rows = []
    for claim in judged:
        values, lows, highs = zip(*claim.advantages, strict=True)
        advantage = f"{fmean(values):+.3f} ({min(lows):+.3f} to {max(highs):+.3f})"
        rows.append([claim.dataset, claim.claim, claim.verdict, advantage])
    caption = (
        "The paper's claims for KCN. Its advantage over CapsNet is in accuracy, in accuracy lost "
        "over the sweep, or in AUC; brackets span the 95% intervals of all seeds. A claim holds or "
        "fails only if it does with every seed. 'As accurate' fails if the interval lies below 0, "
        "and otherwise holds if it lies above -0.005."
    )
    return Table("claims", caption, ["Data", "Claim", "Verdict", "KCN's advantage"], rows, 3)


def _pairs(experiment: Experiment) -> Iterator[tuple[ModelRecords, ModelRecords]]:
    return zip(experiment.records("kcn"), experiment.records("capsnet"), strict=True)


def _ahead(kcn: Array, capsnet: Array) -> Interval:
    gap = paired(kcn, capsnet)
    return gap.difference, gap.low, gap.high


def _slower(kcn: ModelRecords, capsnet: ModelRecords, attack: str) -> Interval:
    """How much less accuracy KCN loses, averaged over the budgets above 0."""

    def lost(model: ModelRecords) -> Array:
        attacked = model.correct(attack)[[eps > 0 for eps in model.budgets]]
        return is_correct(model.clean) - attacked.mean(0)  # type: ignore[no-any-return]

    saved = lost(capsnet) - lost(kcn)
    return _around(float(saved.mean()), 1.96 * float(saved.std()) / math.sqrt(len(saved)))


def _detects(experiment: Experiment, side: str) -> Iterator[Interval]:
    """The two AUCs are taken as independent, which widens the interval."""

    def areas(model: str) -> Iterator[tuple[float, float]]:
        names = ("auc", "auc_low", "auc_high")
        columns = (experiment.detection(model, "l2", side, column=name) for name in names)
        return ((area, (high - low) / 2) for area, low, high in zip(*columns, strict=True))

    for (kcn, half), (capsnet, other_half) in zip(areas("kcn"), areas("capsnet"), strict=True):
        yield _around(kcn - capsnet, math.hypot(half, other_half))


def _around(value: float, half: float) -> Interval:
    return value, value - half, value + half
