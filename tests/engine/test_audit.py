"""The audit: a sample of the survivors gets the full attack, and shows which others need it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.protocol import attack_choice
from harness.protocol.presets import Stage
from harness.records.manifest import AUDIT_SIZE
from harness.reports.run_report import threat_views
from harness.reports.sections import methods
from harness.reports.sections.trust import trust
from tests.support import Wrapped, all_records, counts, measure, record_files

COUNT = 300


def brightness(seen=lambda x: x):
    """Return a model that is correct while the image's one pixel stays under 0.5."""
    return Wrapped(nn.Identity(), lambda _, x: torch.cat([0.5 + 0 * x, seen(x)], 1).flatten(1))


def black_images(count=COUNT):
    return np.zeros((count, 1, 1, 1), np.float32), np.zeros(count, int)


@pytest.fixture
def audited(monkeypatch):
    """Run attacks whose progress on each image is given: the short search, then one to a stage."""
    progress = []

    class Scripted(harness.Attack):
        def __init__(self, stage):
            self.stage = stage

        def perturb(self, task, eps):
            reached = torch.from_numpy(progress[self.stage][task.indices]).float()
            return task.images + 0.5 * reached.view(-1, 1, 1, 1) * eps / 0.75

    def run(*stages, count=COUNT, model=None, first_stage=3, **options):
        """By default the stages come after those that the nearest survivors get too."""
        progress[:] = stages
        later = [
            Stage((f"scripted:stage={n}",), "survivors", None, first_stage + n - 1)
            for n in range(1, len(stages))
        ]
        plan = [Stage(("scripted:stage=0",)), *later]
        monkeypatch.setattr(attack_choice, "preset_stages", lambda *_: plan)
        usual = {"preset": "standard", "eps": 0.75, "no_detection": True, "layout": "nchw"}
        return measure(model or brightness(), black_images(count), **usual | options)

    harness.register_attack("scripted", Scripted)
    return run


def attacked(folder, stage, eps=0.75):
    records = all_records(folder).query(f"attack == 'scripted:stage={stage}' and eps == {eps}")
    return set(records["index"])


def sample_of(audited):
    """Return the audit's sample, which is all that a full attack sees if it adds no progress."""
    audited(np.zeros(COUNT), np.zeros(COUNT), out="sample")
    return attacked("sample", 1)


def row(results):
    return results.audit[["survivors", "audited", "full", "broke"]].to_numpy().tolist()


def evenly(low, high, count=COUNT):
    return np.random.default_rng(0).permutation(np.linspace(low, high, count))


def test_where_the_full_attack_adds_nothing_only_the_sample_gets_it(audited):
    short = evenly(0, 0.9)
    results = audited(short, short, out="run")
    assert row(results) == [[COUNT, AUDIT_SIZE, AUDIT_SIZE, 0]]
    assert len(attacked("run", 1)) == AUDIT_SIZE
    assert results.audit["missed_bound"].item() == (COUNT - AUDIT_SIZE) / (AUDIT_SIZE + 1)
    assert (
        "left 300 images unbroken. An audit ran the slower, full attack on a random 40 of them. "
        "It broke none of those 40, and we expect it to break at most 7 of the other 260."
        in trust(threat_views(results)[0], 0.75)
    )
    assert "scripted:stage=1) first ran on" in methods.paragraph(results)


def test_the_sample_is_random_and_follows_the_seed(audited):
    short = evenly(0, 0.9)
    for folder, seed in ("one", 0), ("again", 0), ("other", 1):
        audited(short, short, out=folder, seed=seed)
    assert attacked("one", 1) == attacked("again", 1) != attacked("other", 1)
    assert max(attacked("one", 1)) > COUNT / 2


def test_every_image_within_the_slack_of_the_boundary_gets_the_full_attack(audited):
    short = evenly(0, 0.99)
    results = audited(short, short + 0.25, out="run")
    broken, near = (set(np.flatnonzero(short + slack > 1)) for slack in (0.25, 0.5))
    assert near <= attacked("run", 1)
    assert len(attacked("run", 1) - near) <= AUDIT_SIZE
    assert counts(results) == [COUNT - len(broken)]
    assert row(results) == [[COUNT, AUDIT_SIZE, len(attacked("run", 1)), len(broken)]]


def test_an_image_outside_the_sample_can_widen_the_slack(audited):
    short = evenly(0, 0.99)
    audited(short, short + 0.05, out="narrow")
    # Among the images that the first slack takes in, one turns out to gain more.
    candidates = attacked("narrow", 1) - sample_of(audited)
    gains = np.full(COUNT, 0.05)
    gains[min(candidates, key=short.__getitem__)] = 0.09
    audited(short, short + gains, out="wide")
    assert attacked("wide", 1) - attacked("narrow", 1)
    assert set(np.flatnonzero(short > 0.83)) <= attacked("wide", 1)


def test_a_model_that_is_flat_and_then_flips_gets_the_full_attack_on_every_image(audited):
    flips = evenly(0, 1) > 0.8
    # The second stage breaks most of them. The last one breaks an image outside the sample.
    rare = np.arange(COUNT) == min(set(np.flatnonzero(~flips)) - sample_of(audited))
    results = audited(np.zeros(COUNT), np.zeros(COUNT), 1.2 * flips, 1.2 * rare)
    assert row(results) == [[COUNT, AUDIT_SIZE, COUNT, flips.sum() + 1]]
    assert results.audit["missed_bound"].item() == 0
    assert "then ran the slower, full attack on every one" in trust(threat_views(results)[0], 0.75)


def test_where_the_short_search_was_only_too_short_every_image_gets_the_longer_one(audited):
    longer = evenly(0, 1.2)
    results = audited(np.zeros(COUNT), longer, longer, out="run", first_stage=1)
    assert counts(results) == [(longer <= 1).sum()]
    assert len(attacked("run", 1)) == COUNT
    assert len(attacked("run", 2)) <= 2 * AUDIT_SIZE


def test_each_stage_has_its_own_slack_and_counts_what_later_stages_add(audited):
    short = evenly(0, 0.99)
    audited(short, short + 0.25, short, out="early")
    assert len(attacked("early", 2)) <= AUDIT_SIZE < len(attacked("early", 1))

    results = audited(short, short, short + 0.25, out="late")
    assert counts(results) == [(short + 0.25 <= 1).sum()]
    assert attacked("late", 2) == attacked("late", 1)


def test_gains_that_only_the_nearest_images_show_widen_the_slack(audited):
    """The model is flat near most images. A few that the sample lacks can be broken."""
    outside = sorted(set(range(COUNT)) - sample_of(audited))
    short, full = np.zeros(COUNT), np.zeros(COUNT)
    short[outside[:60]] = np.linspace(0.8, 0.7, 60)
    full[[outside[30], outside[55]]] = 1.1
    results = audited(short, short, full, first_stage=1)
    assert counts(results) == [COUNT - 2]
    assert "also ran on the 40 survivors nearest" in methods.paragraph(results)


@pytest.mark.slow
def test_misses_stay_within_the_stated_bound_on_average(audited):
    """In the rule's worst case, the rare large gains are on images that have made no progress."""
    missed, bounds = [], []
    for seed in range(8):
        random = np.random.default_rng(seed)
        short, breaks = random.uniform(0, 0.3, COUNT), random.random(COUNT) < 0.02
        results = audited(short, np.where(breaks, 1.1, short), seed=seed)
        missed.append(counts(results)[0] - (~breaks).sum())
        bounds.append(results.audit["missed_bound"].item())
    assert 0 < np.mean(missed) <= max(bounds)


def test_a_resumed_run_decides_as_the_first_run_did(audited):
    short = evenly(0, 0.99)
    first = audited(short, short + 0.25, out="run")
    files, chosen = record_files("run"), attacked("run", 1)
    assert row(audited(short, short + 0.25, out="run")) == row(first)
    assert record_files("run") == files

    stem = first.manifest.entries[0].attacks["scripted:stage=1"].files[0]
    Path("run/records", f"{stem}.parquet").unlink()
    assert row(audited(short, short + 0.25, out="run")) == row(first)
    assert attacked("run", 1) == chosen


def test_a_broken_image_counts_at_the_larger_budgets(audited):
    short = evenly(0, 0.99)
    results = audited(short, short + 0.3, eps=[0.6, 0.75])
    assert counts(results) == [(share * (short + 0.3) <= 1).sum() for share in (0.8, 1)]
    assert results.audit["survivors"].tolist() == [COUNT, counts(results)[0]]


def test_an_image_that_withstands_a_larger_budget_is_not_audited_again(audited):
    short = evenly(0, 1.1)
    results = audited(short, short, eps=[0.3, 0.6, 0.75], out="run")
    assert attacked("run", 1, eps=0.6) == set(np.flatnonzero(short > 1))
    assert not attacked("run", 1, eps=0.3)
    between = (short > 1).sum()
    assert results.audit["audited"].tolist() == [0, between, AUDIT_SIZE]
    assert results.audit["full"].tolist() == [between + AUDIT_SIZE] * 2 + [AUDIT_SIZE]
    # An image that is missed at the largest budget may be missed at the smaller ones too.
    bound = (COUNT - between - AUDIT_SIZE) / (AUDIT_SIZE + 1)
    assert results.audit["missed_bound"].tolist() == [bound] * 3
    assert "All withstood a larger budget too" in trust(threat_views(results)[0], 0.3)
    assert "withstood the next larger budget" in methods.paragraph(results)


def test_a_model_with_misleading_gradients_is_audited_at_every_budget(audited):
    short = evenly(0, 0.9)
    masked = brightness(lambda x: x.detach() + 0 * x)
    results = audited(short, short, eps=[0.3, 0.75], model=masked)
    assert results.audit["audited"].tolist() == [AUDIT_SIZE] * 2
