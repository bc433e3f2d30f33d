import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from harness.analysis.statistics import auc, calibration_error, paired, wilson
from harness.papers.kcn_claims import claim_verdict
from harness.records.thresholds import calibrate

scores = st.lists(st.integers(0, 9), min_size=1, max_size=30).map(np.array)


def test_known_values():
    assert wilson(4, 10) == pytest.approx((0.168, 0.687), abs=1e-3)
    clean, attacked = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.25, 0.35, 0.5, 0.6])
    assert auc(clean, attacked, np.arange(4))[0] == 0.8125
    assert auc(attacked, clean, np.arange(4))[0] == 0.1875  # never flipped
    assert auc(clean, attacked[:0], np.arange(0)) is None
    confidence, correct = np.array([0.9, 0.9, 0.55, 0.55]), np.array([1, 0, 1, 1])
    assert calibration_error(confidence, correct) == pytest.approx((0.4 + 0.45) / 2)


@given(st.integers(0, 50), st.integers(1, 50))
def test_wilson_equals_scipy(right, wrong):
    expected = stats.binomtest(right, right + wrong).proportion_ci(method="wilson")
    assert wilson(right, right + wrong) == pytest.approx(tuple(expected), abs=1e-9)


@given(scores, scores)
def test_auc_equals_scikit_learn_with_ties(clean, attacked):
    expected = roc_auc_score([0] * len(clean) + [1] * len(attacked), [*clean, *attacked])
    assert auc(clean, attacked, np.arange(len(attacked)))[0] == pytest.approx(expected)


def test_auc_interval_covers_95_percent_when_budgets_share_images():
    random, truth, covered = np.random.default_rng(0), stats.norm.cdf(1 / 2), 0
    for _ in range(400):
        image = random.normal(size=150)
        clean, attacked = image + random.normal(size=150), image + 1 + random.normal(size=(8, 150))
        _, low, high = auc(clean, attacked.ravel(), np.tile(np.arange(150), 8))
        covered += low <= truth <= high
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize("truth", [0.03, 0.97, 0.995])
def test_auc_interval_covers_near_the_ends_with_few_images(truth):
    random, shift = np.random.default_rng(0), 2**0.5 * stats.norm.ppf(truth)
    samples = random.normal(size=(400, 2, 16))
    intervals = [auc(clean, other + shift, np.arange(16)) for clean, other in samples]
    assert 0.93 < np.mean([low <= truth <= high for _, low, high in intervals]) < 0.995


@pytest.mark.parametrize(
    ("ahead", "behind"), [(1, 0), (3, 3), (470, 530), (531, 470), (9000, 9300)]
)
def test_the_sign_test_equals_scipys_at_any_size(ahead, behind):
    first = np.arange(ahead + behind) < ahead
    assert paired(first, ~first).p == pytest.approx(stats.binomtest(ahead, ahead + behind).pvalue)


@pytest.mark.parametrize("images", [1, 16, 10_000])
def test_a_perfect_aucs_bound_is_the_lowest_whose_interval_reaches_one(images):
    _, low, _ = auc(np.zeros(images), np.ones(images), np.arange(images))
    q1, q2 = low / (2 - low), 2 * low**2 / (1 + low)  # Hanley and McNeil (1982)
    variance = (low * (1 - low) + (images - 1) * (q1 + q2 - 2 * low**2)) / images**2
    assert 0 < low < 1
    assert 1 - low == pytest.approx(stats.norm.ppf(0.975) * variance**0.5)


def test_paired_difference_equals_mcnemars_exact_test():
    first = np.array([True] * 60 + [True] * 15 + [False] * 5 + [False] * 20)
    second = np.array([True] * 60 + [False] * 15 + [True] * 5 + [False] * 20)
    gap = paired(first, second)
    assert gap.p == pytest.approx(stats.binomtest(15, 20).pvalue)
    assert (gap.difference, gap.low, gap.high) == pytest.approx((0.1, 0.0121, 0.1840), abs=1e-4)
    assert paired(first, first).p == 1


def test_thresholds_give_five_percent_false_alarms_and_nan_is_flagged():
    def records(seed):
        columns = [f"signal_{name}" for name in ("a", "b", "max-softmax", "input-energy")]
        return pd.DataFrame(
            np.random.default_rng(seed).normal(size=(20_000, 4)) * [1, 9, 1, 1], columns=columns
        )

    detectors = calibrate(records(0), ["a", "b"])
    for name in ("a", "b", "combined"):
        assert detectors.flags(records(1), name).mean() == pytest.approx(0.05, abs=0.006)
        assert detectors.flags(records(1) * np.nan, name).all()


def test_a_claim_needs_every_seed():
    ahead, unsure, behind = (0.2, 0.1, 0.3), (0.0, -0.1, 0.1), (-0.2, -0.3, -0.1)
    assert claim_verdict([ahead, ahead]) == "holds"
    assert claim_verdict([behind]) == "fails"
    assert claim_verdict([ahead, behind]) == claim_verdict([unsure]) == "too close to call"
    assert claim_verdict([unsure], allowance=0.2) == "holds"
