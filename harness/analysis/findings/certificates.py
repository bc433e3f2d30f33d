"""Tests of what `--certify` gave."""

from collections.abc import Iterator

from scipy import stats

from harness.analysis.findings.case import Case
from harness.records.certificates import Certificates


def not_certified(case: Case) -> Iterator[str]:
    for method, cause in case.model.entry.uncertified.items():
        others = " and ".join(case.model.entry.certificates)
        yield (
            f"It gets no certificate from {method}: {cause}."
            + f" Those from {others} hold." * bool(others)
        )


def conflict(case: Case) -> Iterator[str]:
    if not (case.model.entry.smoothing and case.model.entry.certificates):
        return
    counts = Certificates(case.model).conflicts.sum(1)
    if counts.any():
        yield (
            f"{case.at(counts.argmax())} {counts.max():,} of {len(case.model.clean):,} images have "
            "a certificate from smoothing, and yet were judged wrong. They count as broken."
        )


def out_of_reach(case: Case) -> Iterator[str]:
    model, noise = case.model, case.model.entry.smoothing
    if not (noise and model.entry.certificates):
        return
    radius = noise.sigma * stats.norm.ppf(noise.alpha ** (1 / noise.draws))  # if all votes agree
    radius /= max(case.units.std) if case.units.normalized else 1
    if beyond := [eps for eps in model.budgets if eps >= radius]:
        yield (
            f"Smoothing with sigma={noise.sigma:g} and {noise.draws:,} draws can prove no budget "
            f"over {case.units.short(round(max(radius, 0), 3))}, so it proves nothing from "
            f"ε = {case.units.short(beyond[0])}."
        )
