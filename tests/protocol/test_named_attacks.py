"""Tests of attacks that the user names, beside a preset or alone."""

import pytest
from torch import nan

import harness
from tests.support import KNOWN_DATA, Wrapped, codes, counts, known_model, measure

EXACT = [4]
"""This many images are robust at 0.1 under the known model."""


class Idle(harness.Attack):
    def __init__(self, value: float = 0):
        self.value = value

    def perturb(self, task, eps):
        return task.images + self.value


@pytest.fixture(autouse=True)
def _own_attacks():
    harness.register_attack("idle", Idle)
    harness.register_attack("broken", lambda: Idle(nan))


@pytest.mark.slow
def test_standard_and_named_attacks_add_up():
    options = {"preset": "standard", "attacks": ["idle", "apgd"], "eps": 0.1}
    results = measure(known_model(), KNOWN_DATA, **options)
    assert counts(results, "idle") == [8]
    assert counts(results, "pgd") == counts(results) == EXACT
    cumulative = set(results.robustness.query("cumulative")["attack"])
    assert "square" in cumulative
    assert not cumulative & {"idle", "apgd"}


@pytest.mark.slow
def test_square_runs_in_full_when_it_is_named_beside_standard():
    def queries(**options):
        cost = measure(known_model(), KNOWN_DATA, attacks="square", eps=0.1, **options).cost
        return cost.query("attack == 'square'")["forward"].item()

    # The first search of a run also pays for the four passes that trace the model's layers.
    assert queries(preset="standard") == queries() - 4


def test_none_still_switches_off_the_preset():
    assert measure(known_model(), KNOWN_DATA, preset="standard", attacks="none").robustness.empty


@pytest.mark.slow
def test_a_short_run_of_a_fallback_attack_does_not_replace_the_full_one():
    blind = Wrapped(known_model(), lambda network, images: network(images.detach()))
    results = measure(blind, KNOWN_DATA, attacks=["pgd", "square:queries=1"], eps=0.1)
    assert counts(results, "square") == EXACT


def test_an_attack_that_returns_only_nan_fails_and_leaves_no_worst_case():
    results = measure(known_model(), KNOWN_DATA, attacks="broken", eps=0.1)
    assert "failed" in codes(results)
    assert results.findings["message"].str.contains("only NaN").any()
    assert not counts(results)
