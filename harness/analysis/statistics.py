"""Confidence intervals and significance tests."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import scipy

from harness.records.schema import Array

SIGNIFICANCE = 0.05
"""The conventional level of a test, which matches the 95% intervals."""
_Z = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""
_CALIBRATION_BINS = 15
"""Guo et al. (2017) use this many bins."""
_JACKKNIFE_GROUPS = 10
"""We chose this many groups. More would steady an interval, and each costs an evaluation."""
_MOST_TOSSES_TO_COUNT = 1000
"""Up to this size a sign test is summed in integers, which spares a small run SciPy's import."""


def wilson(correct: float, count: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a proportion.

    SciPy's `binomtest` gives the same interval, but takes no fractional count and is far slower.
    """
    if not count:
        return 0.0, 1.0
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return (centre - half if correct else 0.0), (centre + half if correct < count else 1.0)


def clustered_interval(correct: Array, units: Array) -> tuple[float, float]:
    """Return the 95% interval of the share of right units, given each image's counts.

    The units of one image are far from independent, so the variance comes from a jackknife over
    the images. Korn and Graubard (1998) turn that into an effective sample size, which keeps the
    interval inside 0 to 1. Where nothing varies, the effective size is the number of images.
    """
    share, images = correct.sum() / max(units.sum(), 1), int((units > 0).sum())
    size = float(images)
    if (variance := _jackknife_variance(correct, units)) > 0:
        for_few_images = (_Z / scipy.stats.t.ppf(0.975, images - 1)) ** 2
        size = min(share * (1 - share) / variance * for_few_images, units.sum())
    return wilson(float(share * size), float(size))


def _jackknife_variance(counts: Array, units: Array) -> float:
    """Return the variance of Σ counts / Σ units, from leaving out each image in turn."""
    counts, units = counts[units > 0], units[units > 0]
    if len(units) < 2:
        return 0.0
    without_each = (counts.sum() - counts) / (units.sum() - units)
    return float((len(units) - 1) * without_each.var()) if np.ptp(without_each) > 1e-12 else 0.0


def jackknife_interval(
    measure: Callable[[Array], Mapping[str, float]], whole: Mapping[str, float], images: int
) -> dict[str, tuple[float, float]]:
    """Return a 95% interval for each share that `measure` computes from some of the images.

    `whole` has its values on all images. Groups of images are left out in turn. A share that does
    not vary gets NaN, since its uncertainty is then unknown and not zero.
    """
    intervals = dict.fromkeys(whole, (math.nan, math.nan))
    if (count := min(_JACKKNIFE_GROUPS, images)) < 2:
        return intervals
    # The images may be sorted by anything, so the groups are drawn at random.
    groups = np.random.RandomState(0).permutation(images) % count
    without_each = [measure(groups != group) for group in range(count)]
    for name, value in whole.items():
        error = math.sqrt((count - 1) * np.var([part[name] for part in without_each]))
        if error > 1e-12:
            half = float(scipy.stats.t.ppf(0.975, count - 1)) * error
            intervals[name] = max(value - half, 0), min(value + half, 1)
    return intervals


@dataclass(frozen=True)
class PairedDifference:
    """How much more often the first model is right than the second, on the same images."""

    difference: float
    low: float
    high: float
    only_first: int
    only_second: int
    p: float


def paired(first: Array, second: Array, units: Array | None = None) -> PairedDifference:
    """Compare two models on the same images, given as booleans or as shares of correct versions.

    Booleans get the Agresti–Min 95% interval and McNemar's exact two-sided test. If each image
    has several `units`, the arrays count the right ones.
    """
    if units is not None:
        return _paired_counts(first, second, units)
    if first.dtype != bool:
        return _paired_shares(first, second)
    ahead, behind = int((first & ~second).sum()), int((~first & second).sum())
    count = len(first) + 2
    centre = (ahead - behind) / count
    half = _Z * math.sqrt(ahead + behind + 1 - (ahead - behind) ** 2 / count) / count
    p = min(1.0, 2 * _chance_of_at_most(min(ahead, behind), ahead + behind))
    low, high = max(centre - half, -1), min(centre + half, 1)
    return PairedDifference((ahead - behind) / len(first), low, high, ahead, behind, p)


def _chance_of_at_most(heads: int, tosses: int) -> float:
    """Return the distribution function of a fair coin's heads."""
    if tosses > _MOST_TOSSES_TO_COUNT:
        return float(scipy.special.bdtr(heads, tosses, 0.5))
    ways = accumulate(range(heads), lambda count, k: count * (tosses - k) // (k + 1), initial=1)
    return sum(ways) / (1 << tosses)


def _paired_counts(first: Array, second: Array, units: Array) -> PairedDifference:
    """Compare counts of right units, by a t test with the variance of a jackknife over images."""
    differences, signs = first - second, paired(first > second, second > first)
    mean, variance = float(differences.sum() / units.sum()), _jackknife_variance(differences, units)
    if not variance:  # The images all agree, so only their number says how sure that is.
        half = (signs.high - signs.low) / 2
        return replace(signs, difference=mean, low=max(mean - half, -1), high=min(mean + half, 1))
    freedom, error = int((units > 0).sum()) - 1, math.sqrt(variance)
    half = float(scipy.stats.t.ppf(0.975, freedom)) * error
    # No result is less likely than all the images that differ favouring one side.
    p = max(
        2 * scipy.stats.t.sf(abs(mean) / error, freedom), 2 * 0.5 ** np.count_nonzero(differences)
    )
    low, high = max(mean - half, -1), min(mean + half, 1)
    return replace(signs, difference=mean, low=low, high=high, p=min(float(p), 1))


def _paired_shares(first: Array, second: Array) -> PairedDifference:
    """Compare shares of correct versions, with a normal interval and a sign test."""
    differences, signs = first - second, paired(first > second, second > first)
    mean = float(differences.mean())
    half = _Z * float(differences.std()) / math.sqrt(max(len(differences) - 1, 1))
    return replace(signs, difference=mean, low=max(mean - half, -1), high=min(mean + half, 1))


def paired_over_seeds(first: Array, second: Array, units: Array | None = None) -> PairedDifference:
    """Compare two models whose scores are seeds × images.

    With several seeds, the variances over the images and over each side's seeds add up, with
    Welch's degrees of freedom. All seeds are scored on the same images, so the interval errs on the
    wide side.
    """
    if len(first) == len(second) == 1:
        return paired(first[0], second[0], units)
    by_image = _paired_shares(first.mean(0), second.mean(0))
    samples = [first.mean(0) - second.mean(0), first.mean(1), second.mean(1)]
    parts = [(x.var(ddof=1) / len(x), len(x) - 1) for x in samples if len(x) > 1]
    if not (variance := float(sum(part for part, _ in parts))):
        return by_image
    freedom = variance**2 / sum(part**2 / count for part, count in parts)
    difference, error = by_image.difference, math.sqrt(variance)
    half = error * scipy.stats.t.ppf(0.975, freedom)
    p = 2 * scipy.stats.t.sf(abs(difference) / error, freedom)
    low, high = max(difference - half, -1), min(difference + half, 1)
    return replace(by_image, low=low, high=high, p=float(p))


@dataclass(frozen=True)
class Ranks:
    """The ranks of attacked scores among clean ones. A sum of `Ranks` pools their budgets."""

    above: Array
    """For each image, the summed share of clean scores below its attacked ones."""
    counts: Array
    """For each image, the number of its attacked scores."""
    below: Array
    """For each clean score, the number of attacked ones below it. Ties count as half."""

    @classmethod
    def from_scores(cls, clean: Array, attacked: Array, origins: Array) -> "Ranks":
        """Rank the scores. `origins` is the position in `clean` of each attacked score's image.

        Images that have no clean score take positions from `len(clean)` upwards.
        """
        above = np.bincount(origins, _count_below(attacked, clean) / max(len(clean), 1), len(clean))
        return cls(above, np.bincount(origins, minlength=len(clean)), _count_below(clean, attacked))

    def __add__(self, other: "Ranks") -> "Ranks":
        return Ranks(self.above + other.above, self.counts + other.counts, self.below + other.below)

    def auc(self) -> tuple[float, float, float] | None:
        """Return the area under the ROC curve and its 95% interval, or None if a side is empty.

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
        logit = math.log(area / (1 - area))
        low, high = ((1 + math.tanh(end / 2)) / 2 for end in (logit - half, logit + half))
        return area, low, high


def auc(clean: Array, attacked: Array, origins: Array) -> tuple[float, float, float] | None:
    return Ranks.from_scores(clean, attacked, origins).auc()


def _bound_after_no_overlap(images: int) -> float:
    """Return the lower end of the interval of an AUC of 1, from the number of images alone.

    Scores that never overlap show no variance. The bound is the smallest AUC whose interval, with
    Hanley and McNeil's variance, still reaches 1.
    """
    # This bisection spares most runs the import of SciPy's solvers, which is slow.
    low, high = 0.0, 1.0
    while low < (area := (low + high) / 2) < high:
        spread = 1 + (images - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        is_too_small = 1 - area > _Z**2 * area * spread / images**2
        low, high = (area, high) if is_too_small else (low, area)
    return area


def _count_below(scores: Array, others: Array) -> Array:
    """Count the `others` below each score, with ties as half. SciPy's `rankdata` is slower."""
    others, order = np.sort(others), np.argsort(scores)
    ranked, counts = scores[order], np.empty(len(scores))
    counts[order] = others.searchsorted(ranked, "left") + others.searchsorted(ranked, "right")
    return counts / 2


def calibration_error(confidence: Array, correct: Array) -> float:
    """Return the expected calibration error over equal-width bins (Guo et al., 2017)."""
    confidence = np.nan_to_num(confidence)
    bins = np.clip(np.ceil(confidence * _CALIBRATION_BINS).astype(int), 1, _CALIBRATION_BINS)
    return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(correct))
