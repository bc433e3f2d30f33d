"""Findings about a model's detectors."""

from collections.abc import Iterator

import pandas as pd

from harness.analysis.findings import Finding
from harness.analysis.units import Units
from harness.records.model_records import ModelRecords
from harness.records.schema import BASELINES, WORST_CASE


def from_detection(model: ModelRecords, rows: pd.DataFrame, units: Units) -> Iterator[Finding]:
    if rows.empty or not model.entry.signals:
        return
    adaptive = model.of_family("adaptive")
    pooled = rows[rows["eps"].isna() & ~rows["attack"].isin([*adaptive, *model.of_family("noise")])]
    means = pooled.groupby("signal")["auc"].mean()
    for signal in model.entry.signals:
        if (
            len(means)
            and means[signal] <= means[best := max(BASELINES, key=lambda b: means[b])] + 0.005
        ):
            yield Finding(
                "weak-detector",
                "info",
                f"The signal {signal} (mean AUC {means[signal]:.3f} over the attacks) does no "
                f"better than the baseline {best} ({means[best]:.3f}), which any classifier has "
                "for free. Do not count it as a defence on this evidence.",
            )
        if adaptive and signal in model.entry.diagnosis.flat_signals:
            yield Finding(
                "flat-signal",
                "warning",
                f"The signal {signal} has no gradient, so the adaptive attack could not aim at it "
                "and its figures flatter it. Compute it with differentiable operations.",
            )
        worst = rows[(rows["attack"] == WORST_CASE) & (rows["signal"] == signal)]
        beaten = worst[worst["wrong_and_unflagged"].astype(float) > 0.5]
        if adaptive and len(beaten):
            first = beaten.iloc[0]
            yield Finding(
                "detector-evaded",
                "info",
                f"At ε = {units.short(first['eps'])}, an attacker who knows the signal {signal} "
                f"gets {first['wrong_and_unflagged']:.1%} of images wrong and unflagged. Do not "
                "rely on it at that budget.",
            )
    if not adaptive:
        yield Finding(
            "detector-unchallenged",
            "info",
            "No attack aimed at the detector, so its figures hold only for an attacker who ignores "
            "it. --preset standard adds the adaptive attack.",
        )
