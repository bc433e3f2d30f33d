"""Intervals and tests."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special, stats

from harness.records.schema import Array

SIGNIFICANCE = 0.05
_Z = float(stats.norm.ppf(0.975))
_CALIBRATION_BINS = 15


def wilson(correct: float, count: int) -> tuple[float, float]:
    """The 95% Wilson interval of a proportion."""
    if not count:
        return 0.0, 1.0
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return (centre - half if correct else 0.0), (centre + half if correct < count else 1.0)


@dataclass(frozen=True)
class Paired:
    """How much more often the first is right than the second, on the same images."""

    difference: float
    low: float
    high: float
    only_first: int
    only_second: int
    p: float


def paired(first: Array, second: Array) -> Paired:
    """The Agresti–Min 95% interval, and McNemar's exact two-sided test."""
    ahead, behind = int((first & ~second).sum()), int((~first & second).sum())
    count = len(first) + 2
    centre = (ahead - behind) / count
    half = _Z * math.sqrt(ahead + behind + 1 - (ahead - behind) ** 2 / count) / count
    p = min(1.0, 2 * float(stats.binom.cdf(min(ahead, behind), ahead + behind, 0.5)))
    low, high = max(centre - half, -1), min(centre + half, 1)
    return Paired((ahead - behind) / len(first), low, high, ahead, behind, p)


def paired_shares(first: Array, second: Array) -> Paired:
    """For the share of each image's versions that are right: a normal interval and a sign test."""
    gaps, signs = first - second, paired(first > second, second > first)
    mean, half = float(gaps.mean()), _Z * float(gaps.std()) / math.sqrt(max(len(gaps) - 1, 1))
    return replace(signs, difference=mean, low=max(mean - half, -1), high=min(mean + half, 1))


def lead_over_seeds(first: Array, second: Array) -> Paired:
    """Each is seeds × images. With one seed on each side, it is the test on the images alone.

    Otherwise the variances over the images and over each side's seeds add up, with Welch's degrees
    of freedom. Seeds are scored on the same finite images, so this errs on the wide side.
    """
    if len(first) == len(second) == 1:
        return (paired if first.dtype == bool else paired_shares)(first[0], second[0])
    by_image = paired_shares(first.mean(0), second.mean(0))
    samples = [first.mean(0) - second.mean(0), first.mean(1), second.mean(1)]
    parts = [(each.var(ddof=1) / len(each), len(each) - 1) for each in samples if len(each) > 1]
    if not (variance := float(sum(part for part, _ in parts))):
        return by_image
    freedom = variance**2 / sum(part**2 / count for part, count in parts)
    gap, error = by_image.difference, math.sqrt(variance)
    half, p = error * stats.t.ppf(0.975, freedom), 2 * stats.t.sf(abs(gap) / error, freedom)
    return replace(by_image, low=max(gap - half, -1), high=min(gap + half, 1), p=float(p))


@dataclass(frozen=True)
class Ranks:
    """How attacked scores rank among clean ones. Adding those of several budgets pools them."""

    above: Array
    """For each image, the summed share of clean scores below its attacked ones."""
    counts: Array
    """For each image, the number of its attacked scores."""
    below: Array
    """For each clean score, the number of attacked ones below it. Ties count as half."""

    @classmethod
    def of(cls, clean: Array, attacked: Array, origins: Array) -> "Ranks":
        """`origins` numbers each attacked score's image: its position in `clean`, or more."""
        above = np.bincount(origins, _below(attacked, clean) / max(len(clean), 1), len(clean))
        return cls(above, np.bincount(origins, minlength=len(clean)), _below(clean, attacked))

    def __add__(self, other: "Ranks") -> "Ranks":
        return Ranks(self.above + other.above, self.counts + other.counts, self.below + other.below)

    def auc(self) -> tuple[float, float, float] | None:
        """The area under the ROC curve with its 95% interval; None if either side is empty.

        Scores of one image are not independent, so DeLong's variance is summed by image
        (Obuchowski, 1997). The interval is symmetric on the logit scale, because a plain one is
        far too short near 0 and 1.
        """
        clean, attacked = len(self.below), int(self.counts.sum())
        if not clean or not attacked:
            return None
        area = float(1 - self.below.sum() / (clean * attacked))
        if area in (0, 1):
            bound = _bound_after_no_overlap(min(clean, int((self.counts > 0).sum())))
            return (area, bound, 1.0) if area else (area, 0.0, 1 - bound)
        influence = (self.above - area * self.counts) / attacked
        influence[:clean] += (1 - self.below / attacked - area) / clean
        variance = (influence**2).sum() * len(influence) / max(len(influence) - 1, 1)
        half = _Z * math.sqrt(variance) / (area * (1 - area))
        low, high = special.expit(special.logit(area) + np.array([-half, half])).tolist()
        return area, low, high


def auc(clean: Array, attacked: Array, origins: Array) -> tuple[float, float, float] | None:
    return Ranks.of(clean, attacked, origins).auc()


def _bound_after_no_overlap(images: int) -> float:
    """Scores that never overlap show no variance. The lower bound then comes from the count alone.

    It is where 1 leaves the interval, with Hanley and McNeil's variance.
    """

    def excess(area: float) -> float:
        spread = 1 + (images - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        return (1 - area) - _Z**2 * area * spread / images**2

    return float(optimize.brentq(excess, 0, 1))


def _below(scores: Array, others: Array) -> Array:
    """The number of `others` below each score, counting ties as half."""
    others, order = np.sort(others), np.argsort(scores)
    ranked, counts = scores[order], np.empty(len(scores))
    counts[order] = others.searchsorted(ranked, "left") + others.searchsorted(ranked, "right")
    return counts / 2


def calibration_error(confidence: Array, correct: Array) -> float:
    """Expected calibration error over 15 equal-width bins (Guo et al., 2017)."""
    confidence = np.nan_to_num(confidence)
    bins = np.clip(np.ceil(confidence * _CALIBRATION_BINS).astype(int), 1, _CALIBRATION_BINS)
    return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(correct))
