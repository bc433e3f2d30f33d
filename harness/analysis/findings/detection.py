"""Checks of a model's detectors."""

from collections.abc import Iterator

from harness.analysis.findings.case import Case
from harness.core.traits import Kind
from harness.records.schema import BASELINES, WORST_CASE

EVADED_SHARE = 0.5
"""A detector counts as evaded if most images are wrong and unflagged."""
_AUC_TOLERANCE = 0.005
"""Our choice of how far a signal's AUC must exceed a baseline's to count as better."""


def weak_detector(case: Case) -> Iterator[str]:
    rows, left_out = case.detection, case.model.attacks_of_kind(Kind.ADAPTIVE, Kind.NOISE)
    for signal in _scored_signals(case):
        pooled = rows[rows["eps"].isna() & ~rows["attack"].isin(left_out)]
        if pooled.empty:
            return
        means = pooled.groupby("signal")["auc"].mean()
        best = max(BASELINES, key=lambda baseline: means[baseline])
        if means[signal] <= means[best] + _AUC_TOLERANCE:
            yield (
                f"The signal {signal} (mean AUC {means[signal]:.3f} over the attacks) is not "
                f"clearly better than the baseline {best} ({means[best]:.3f}), which any "
                "classifier has for free."
            )


def flat_signal(case: Case) -> Iterator[str]:
    for signal in [] if case.model.tried_all else _challenged_signals(case):
        if signal in case.model.entry.diagnosis.flat_signals:
            yield (
                f"The signal {signal} has no gradient, so the adaptive attack could not optimise "
                "against it, and the detector looks better than it is."
            )


def detector_evaded(case: Case) -> Iterator[str]:
    rows = case.detection
    for signal in _challenged_signals(case):
        worst = rows[(rows["attack"] == WORST_CASE) & (rows["signal"] == signal)]
        beaten = worst[worst["wrong_and_unflagged"].astype(float) > EVADED_SHARE]
        for first in beaten.head(1).to_dict("records"):
            yield (
                f"At ε = {case.units.short(first['eps'])}, an attacker who knows the signal "
                f"{signal} gets {first['wrong_and_unflagged']:.1%} of {first['n_scored']:,.0f} "
                "images wrong and unflagged."
            )


def detector_unchallenged(case: Case) -> Iterator[str]:
    if _scored_signals(case) and not _challenged_signals(case):
        yield (
            "No adaptive attack was run against the detector, so its figures hold only for an "
            "attacker who ignores it."
        )


def _scored_signals(case: Case) -> list[str]:
    return [] if case.detection.empty else case.model.entry.signals


def _challenged_signals(case: Case) -> list[str]:
    return _scored_signals(case) if case.model.attacks_of_kind(Kind.ADAPTIVE) else []
