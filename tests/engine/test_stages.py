"""Presets as stages: a later attack sees only the images that are still unbroken."""

from pathlib import Path

import pytest
import torch

import harness
from harness.analysis.comparison import compare
from harness.analysis.results import select
from harness.protocol import attack_choice
from harness.protocol.presets import Stage
from harness.records.folder import RunFolder
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    Wrapped,
    all_records,
    codes,
    counts,
    digits,
    exactly_robust,
    first,
    half_blind,
    known_model,
    linear_model,
    measure,
    record_files,
)

pytestmark = pytest.mark.usefixtures("without_figures")
SEEN = []


class Partial(harness.Attack):
    """Attacks the known model optimally, but only on images whose index has the given parity."""

    def __init__(self, parity):
        self.parity = parity

    def perturb(self, task, eps):
        SEEN.append((self.parity, eps, sorted(task.indices.tolist())))
        direction = (1 - 2 * task.labels) * torch.from_numpy(task.indices % 2 == self.parity)
        return (task.images + eps * direction.view(-1, 1, 1, 1)).clamp(0, 1)


@pytest.fixture
def staged(monkeypatch):
    """`standard` becomes two stages, whose attacks break different images."""
    harness.register_attack("partial", Partial)
    stages = [Stage(("partial:parity=0",)), Stage(("partial:parity=1",), "survivors")]
    monkeypatch.setattr(attack_choice, "preset_stages", lambda *_: stages)
    SEEN.clear()

    def run(**options):
        usual = {"preset": "standard", "eps": KNOWN_EPS, "no_detection": True}
        return measure(known_model(), KNOWN_DATA, **usual | options)

    return run


def cumulative(results):
    return set(results.robustness.query("cumulative")["attack"])


def test_a_later_stage_gets_only_the_survivors_and_its_row_counts_both(staged):
    results = staged()
    # Images 0 to 9 lie 0.2, 0.05, 0.02, 0.04, 0.06, 0.08, 0.12, 0.16, 0.22 and 0.3 from the
    # boundary, and 0 and 1 are on its wrong side. A broken image is spared larger budgets.
    handed = {eps: seen for parity, eps, seen in SEEN if parity == 1 and seen[0] > 1}
    assert handed[0.05] == [3, 4, 5, 6, 7, 8, 9]
    assert handed[0.1] == [5, 6, 7, 8, 9]
    assert handed[0.35] == [9]
    assert counts(results, "partial:parity=0") == [8, 7, 7, 6, 5, 4]
    assert counts(results, "partial:parity=1") == counts(results) == KNOWN_COUNTS
    assert cumulative(results) == {"partial:parity=1"}


def test_attacks_that_are_named_see_all_images(staged):
    results = staged(attacks=["partial:parity=0", "partial:parity=1"])
    assert counts(results, "partial:parity=1") == [8, 8, 7, 6, 5, 4]
    assert counts(results) == KNOWN_COUNTS
    assert not cumulative(results)


def test_an_attack_that_feeds_an_auc_sees_all_images(staged):
    results = staged(no_detection=False)
    assert not cumulative(results)
    assert counts(results, "partial:parity=1") == [8, 8, 7, 6, 5, 4]


def test_more_budgets_give_what_one_run_with_all_of_them_gives(staged):
    staged(eps="0.05 0.2", out="run")
    kept = record_files("run")
    assert counts(staged(out="run"), "partial:parity=1") == KNOWN_COUNTS
    assert kept.items() <= record_files("run").items()
    files = record_files("run")
    staged(out="run")
    assert record_files("run") == files


def test_a_later_stage_runs_again_when_an_earlier_attack_changes(staged, monkeypatch):
    staged(out="run")
    perturb = Partial.perturb
    monkeypatch.setattr(
        Partial,
        "perturb",
        lambda self, task, eps: perturb(self, task, eps) if self.parity else task.images,
    )
    assert counts(staged(out="run")) == [8, 8, 7, 6, 5, 4]


def test_compare_never_pairs_a_cumulative_row_with_an_independent_one(staged):
    staged(out="later")
    staged(out="alone", no_detection=False)
    rows, caveats = compare([RunFolder(Path("later")), RunFolder(Path("alone"))])
    assert set(rows["attack"]) == {"clean", "partial:parity=0", "worst-case"}
    assert "partial:parity=1 is not compared" in " ".join(caveats)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "budgets"), [("linf", (0.05, 0.1)), ("l2", (0.4, 0.8))])
def test_standard_finds_the_closed_form_and_keeps_every_row(norm, budgets):
    model, data = linear_model(), first(digits()["test"], 40)
    results = measure(model, data, preset="standard", norm=norm, eps=budgets)
    exact = [exactly_robust(model, *data, eps, norm).sum() for eps in budgets]
    assert counts(results) == counts(results, "square") == exact
    own = "fab-fmn" if norm == "l2" else "multi-target:classes=99,restarts=1,steps=36"
    assert cumulative(results) == {own, "pgd", "multi-target", "apgd", "fab", "square"}
    assert len(counts(results, "fgsm")) == len(counts(results, "pgd")) == 2


def test_an_attack_that_no_image_reaches_keeps_its_row_and_costs_nothing():
    results = measure(known_model(), KNOWN_DATA, preset="standard", eps=0.35)
    for attack in ("apgd", "square"):
        assert counts(results, attack) == [0]
        assert select(results.cost, attack=attack)["forward"].tolist() == [0]


@pytest.mark.slow
def test_queries_after_blind_gradient_attacks_are_still_a_finding(monkeypatch):
    # Without a view inside the model, only the queries get past the missing gradients.
    monkeypatch.setattr("harness.loading.probe.diagnosis.inner_views", lambda *_: ())
    results = measure(half_blind(), first(digits()["test"], 60), preset="standard", eps=0.08)
    assert "queries-break-more" in codes(results)
    assert "square" in cumulative(results)


def test_the_records_of_a_cumulative_attack_alone_give_its_row(staged):
    """Users read the records with pandas, so an image that was spared must not look correct."""
    results = staged(out="run")
    records = all_records("run").query("attack == 'partial:parity=1'")
    is_right = records["prediction"] == records["label"]
    assert is_right.groupby(records["eps"]).sum().tolist() == counts(results, "partial:parity=1")
    assert records["carried"].any()
    assert not (is_right & records["carried"]).any()


@pytest.mark.slow
def test_a_random_model_keeps_what_an_earlier_stage_broke():
    model = Wrapped(linear_model(), lambda net, x: net(x + 0.02 * torch.randn_like(x)))
    data = first(digits()["test"], 20)
    results = measure(model, data, preset="standard", eps=0.1)
    assert "random-output" in codes(results)
    assert counts(results, "pgd") >= counts(results, "apgd") >= counts(results, "square")
    assert counts(results) == counts(results, "square")
    assert counts(results)[0] == pytest.approx(
        exactly_robust(model.network, *data, 0.1).sum(), abs=2
    )


def test_compare_names_an_attack_that_lowered_one_worst_case_only(staged, monkeypatch):
    staged(out="both")
    monkeypatch.setattr(attack_choice, "preset_stages", lambda *_: [Stage(("partial:parity=0",))])
    staged(out="one")
    _, caveats = compare([RunFolder(Path("one")), RunFolder(Path("both"))])
    assert "faced partial:parity=1, which lowered its worst case by up to 4" in " ".join(caveats)
