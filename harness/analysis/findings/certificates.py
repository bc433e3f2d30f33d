"""Checks of the certificates that `--certify` gave."""

from collections.abc import Iterator

import scipy

from harness.analysis.findings.case import Case
from harness.records.certificates import Certificates


def not_certified(case: Case) -> Iterator[str]:
    for method, cause in case.model.entry.uncertified.items():
        others = " and ".join(case.model.entry.certificates)
        rest = f" The certificates from {others} hold." if others else ""
        yield f"The model gets no certificate from {method}: {cause}.{rest}"


def conflict(case: Case) -> Iterator[str]:
    if not (case.model.entry.smoothing and case.model.entry.certificates):
        return
    counts = Certificates(case.model).conflicts.sum(1)
    if counts.any():
        yield (
            f"{case.at_budget(counts.argmax())} {counts.max():,} of {len(case.model.clean):,} "
            "images have a certificate from smoothing, and yet were judged wrong. They count as "
            "broken."
        )


def beyond_smoothing(case: Case) -> Iterator[str]:
    model, smoothing = case.model, case.model.entry.smoothing
    if not (smoothing and model.entry.certificates):
        return
    # This is the certified radius of Cohen et al. (2019) if every draw votes for the same class.
    radius = smoothing.sigma * scipy.stats.norm.ppf(smoothing.alpha ** (1 / smoothing.draws))
    radius /= max(case.units.std) if case.units.normalized else 1
    if beyond := [eps for eps in model.budgets if eps >= radius]:
        yield (
            f"Smoothing with sigma={smoothing.sigma:g} and {smoothing.draws:,} draws can certify "
            f"no budget over {case.units.short(round(max(radius, 0), 3))}, so it certifies nothing "
            f"at ε = {case.units.short(beyond[0])} or above."
        )
