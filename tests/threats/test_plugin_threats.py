"""Threat models that users bring."""

from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.analysis.results import select
from harness.core.registry import THREATS
from harness.protocol.threats import make_threat
from harness.toolkit import Enumerable, per_image
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    KNOWN_RUN,
    ROOT,
    codes,
    counts,
    digits,
    first,
    json_counts,
    known_model,
    linear_model,
    measure,
    results_json,
    write_known,
)

BRIGHTNESS = f"{KNOWN_RUN} --plugin {ROOT / 'examples/brightness.py'}"


@pytest.fixture(autouse=True)
def _known():
    write_known()


class Mean(harness.Ball):
    """The mean absolute change. The known model reads the mean, so ℓ∞'s counts hold."""

    def size(self, delta):
        return delta.abs().mean((1, 2, 3))

    def steepest(self, gradient, at=None):
        return gradient.sign()

    def project(self, images, clean, eps):
        delta = images.clamp(0, 1) - clean
        return clean + delta * per_image((eps / self.size(delta).clamp_min(1e-12)).clamp_max(1))


class Shift(harness.Threat):
    attacks = ("push",)

    def realize(self, clean, proposal, eps):
        shift = proposal.clamp(-eps, eps)
        return harness.Legal((clean + per_image(shift)).clamp(0, 1), shift.abs(), shift != proposal)


class Push(harness.Attack):
    traits = harness.Traits(needs=(), threats=[Shift])

    def __init__(self, times=1.0):
        self.times = times

    def perturb(self, task, eps):
        return self.times * eps * (1 - 2 * task.labels)


def under(threat, budgets="0.05,0.1", **options):
    harness.register_threat("mine", threat, replace=True)
    harness.register_attack("push", Push, replace=True)
    return measure(known_model(), KNOWN_DATA, threats=f"mine:{budgets}", **options)


@pytest.mark.slow
def test_the_example_threat_gives_the_known_counts_and_describes_itself_in_the_report(cli):
    budgets = KNOWN_EPS.replace(" ", ",")
    command = f"{BRIGHTNESS} --threats brightness:{budgets} --save-adversarial --out run"
    assert cli(command).status == 0
    assert json_counts("run", "brightness-grid") == KNOWN_COUNTS
    assert {row["threat"] for row in results_json("run")["robustness"]} == {"brightness"}
    for page in ("report.md", "report.html"):
        assert "lighter or darker" in Path("run", page).read_text()
        assert "brightness-grid" in Path("run", page).read_text()
    assert cli("verify run").status == 0

    THREATS.forget(THREATS.choose("brightness").entry.module)
    assert cli("report run").status == 0  # The report needs none of the threat's code.
    assert "lighter or darker" in Path("run/report.md").read_text()


@pytest.mark.usefixtures("without_figures")
def test_a_threat_without_budgets_takes_its_usual_ones(cli):
    assert cli(f"{BRIGHTNESS} --threats brightness --preset standard --out run").status == 0
    assert results_json("run")["datasets"][0]["budgets"] == [0.1, 0.3, 0.5]
    assert cli("evaluate --config run/config.toml --out again").status == 0
    assert json_counts("again") == json_counts("run")


@pytest.mark.slow
def test_the_gradient_attacks_work_on_a_users_ball():
    results = under(Mean, preset="standard")
    assert {"short-search", "pgd", "multi-target", "apgd"} < set(results.robustness["attack"])
    assert counts(results, "pgd") == [6, 4]


def test_a_proposal_over_budget_is_brought_back_and_is_a_finding():
    results = under(Shift, attacks="push:times=3")
    assert counts(results) == [6, 4]
    assert "over-budget" in codes(results)


def test_budgets_that_are_not_nested_are_judged_one_by_one():
    class Exactly(Shift):
        nested = False

        def realize(self, clean, proposal, eps):
            return super().realize(clean, proposal * (eps < 0.1), eps)

    results = under(Exactly)
    assert counts(results) == [6, 8]
    assert list(results.headline_budgets.values()) == [0.05]
    Exactly.nested = True
    assert counts(under(Exactly)) == [6, 6]


@pytest.mark.parametrize(
    ("realize", "words"),
    [
        (lambda clean, shift: harness.Legal(clean + 1, 0 * shift, shift > 9), "outside [0, 1]"),
        (lambda clean, shift: harness.Legal(clean, 1 + shift, shift > 9), "within the budget"),
        (lambda clean, shift: clean, "harness.Legal"),
    ],
)
def test_a_threat_that_breaks_its_contract_gives_no_figure(realize, words):
    class Broken(Shift):
        def realize(self, clean, proposal, eps):
            return realize(clean, proposal)

    results = under(Broken)
    assert not counts(results)
    assert words in results.findings.query("code == 'failed'")["message"].item()


def test_a_grid_whose_realize_returns_only_images_is_told_what_to_return():
    class Bare(Enumerable):
        def candidates(self, eps):
            return torch.tensor([0, eps])

        def realize(self, clean, proposal, eps):
            return clean

    (failure,) = under(Bare, attacks="grid").manifest.failures
    assert "realize of the threat 'mine' must return harness.Legal" in failure["message"]


def test_records_are_made_again_when_a_threat_changes_outside_its_source(monkeypatch):
    class Scaled(Shift):
        def realize(self, clean, proposal, eps):
            return super().realize(clean, proposal * float(np.load("scale.npy")), eps)

    for scale, expected in ((1, [6, 4]), (0, [8, 8])):
        np.save("scale.npy", scale)
        assert counts(under(Scaled, out="run")) == expected


def test_a_threat_that_works_in_place_cannot_move_the_clean_images():
    class InPlace(Shift):
        def realize(self, clean, proposal, eps):
            clean += per_image(proposal)
            return harness.Legal(clean, proposal.abs(), torch.zeros(len(clean), dtype=torch.bool))

    assert counts(under(InPlace)) == [6, 4]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--threats brightness --attacks pgd", ("'pgd'", "'brightness'")),
        ("--threats brightness --eps 0.1", ("--threats", "--eps")),
        ("--threats brightness --norm l2", ("--threats", "--norm")),
        ("--threats brightnes", ("Unknown threat", "'brightness'")),
        ("--threats brightness:0.1 --eps-units normalized", ("--eps-units",)),
        ("--threats linf:0.1 --attacks brightness-grid", ("'brightness-grid'", "'linf'")),
    ],
)
def test_what_does_not_fit_a_threat_is_refused(cli, options, words):
    cli(f"{BRIGHTNESS} {options}").refused(*words)


def test_threats_is_the_long_form_of_norm_and_eps():
    long = measure(known_model(), KNOWN_DATA, threats="l2:0.1,0.2", attacks="pgd")
    short = measure(known_model(), KNOWN_DATA, norm="l2", eps="0.1 0.2", attacks="pgd")
    assert counts(long) == counts(short) == [6, 4]


def test_pgd_is_as_strong_under_a_users_copy_of_l2_as_under_l2():
    class Copy(type(make_threat("l2"))):
        norm = "mine"

    harness.register_threat("mine", Copy)
    data = first(digits()["test"], 20)
    theirs, ours = (
        measure(linear_model(), data, attacks="pgd", threats=f"{name}:0.5")
        for name in ("mine", "l2")
    )
    assert (
        select(theirs.cost, attack="pgd")["backward"].item()
        == select(ours.cost, attack="pgd")["backward"].item()
    )


@pytest.mark.slow
def test_a_replaced_attack_that_the_preset_leaves_out_is_named():
    class Undeclared(harness.Attack):
        def perturb(self, task, eps):
            return task.images

    harness.register_attack("pgd", Undeclared, replace=True)
    notes = under(Mean, preset="standard").manifest.notes
    assert any("'pgd'" in note and "leaves it out" in note for note in notes)


@pytest.mark.usefixtures("without_figures")
def test_threats_on_the_command_line_wins_over_the_budgets_of_a_config_file(cli):
    Path("short.toml").write_text("eps = [0.3]")
    assert (
        cli(f"{KNOWN_RUN} --config short.toml --threats linf:0.1 --attacks fgsm --out run").status
        == 0
    )
    assert json_counts("run") == [4]
    Path("long.toml").write_text('threats = ["linf:0.3"]')
    cli(f"{KNOWN_RUN} --config long.toml --eps 0.1").refused("config file sets threats")
