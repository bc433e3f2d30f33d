"""Effort goes where an image may fall. Costs are counted in passes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.attacks.adaptive import Adaptive
from harness.attacks.apgd import APGD
from harness.attacks.fab import FAB
from harness.attacks.pgd import PGD
from harness.attacks.query_trial import queries_help
from harness.attacks.square import Square
from harness.core.tally import Tally
from tests.support import counts, digits, exactly_robust, first, linear_model, measure, task_for

EPS = 0.2


class Switches(nn.Module):
    """One pixel closes 70% of a gap of 1. Others add to that only in the last twentieth of ε.

    The first pixel holds what the gap has beyond 1, and cannot be attacked to any effect.
    """

    def __init__(self, switches, worth):
        super().__init__()
        self.switches, self.worth = switches, worth

    def forward(self, images):
        moved = images.flatten(1) / EPS
        switched = ((moved[:, 2 : 2 + self.switches] - 0.95) * 20).clamp(0, 2).mean(1)
        extra = (images[:, 0, 0, 0] > 0.5).to(images.dtype)
        lead = 0.7 * moved[:, 1] + self.worth * switched - 1 - extra
        return torch.stack([torch.zeros_like(lead), lead], 1)


def black_images(count=8):
    """Under `Switches` with a worth of 0.3 to 1.3, exactly the even ones can be broken."""
    images = np.zeros((count, 1, 18, 18), np.float32)
    images[1::2, 0, 0, 0] = 1
    return images, np.zeros(count, np.int64)


def standing(attack, task, eps):
    task.model.tally = Tally()
    images = next(iter(attack.sweep(task, [eps]))).images
    assert (task.threat.size(images - task.images) <= eps + 1e-5).all()
    return (task.goal.margin(task.model.logits(images)) <= 0).numpy()


def test_shaking_finds_the_pixels_that_no_gradient_points_to():
    task = task_for(Switches(100, 0.33), black_images())
    assert standing(PGD(), task, EPS).all()
    assert standing(APGD(), task, EPS).tolist() == [False, True] * 4


@pytest.mark.parametrize(
    ("attack", "norm", "eps", "share"),
    [(APGD, "linf", 0.06, 0.15), (APGD, "l2", 0.5, 0.2), (FAB, "l2", 0.5, 0.25)],
)
def test_the_exact_answer_takes_a_small_share_of_the_full_runs(attack, norm, eps, share):
    data = first(digits()["test"], 60)
    task, exact = (
        task_for(linear_model(), data, norm),
        exactly_robust(linear_model(), *data, eps, norm),
    )
    assert (standing(attack(exhaustive=True), task, eps) == exact).all()
    in_full = task.model.tally.backward

    assert (standing(attack(), task, eps) == exact).all()
    assert task.model.tally.backward < share * in_full


def test_after_gradients_a_long_square_keeps_the_images_that_it_can_break():
    task = task_for(linear_model(), first(digits()["test"], 100))
    full, in_full = standing(Square(3000, exhaustive=True), task, 0.08), task.model.tally.forward
    checked = standing(Square(3000), replace(task, after_gradients=True), 0.08)

    assert 20 < full.sum() <= checked.sum() <= full.sum() + 1
    assert task.model.tally.forward < 0.5 * in_full


def test_the_trial_tells_where_queries_improve_on_gradients():
    assert queries_help(task_for(Switches(322, 1), black_images()), [EPS / 2, EPS])
    assert not queries_help(task_for(Switches(322, 1), black_images()), [EPS / 2])
    assert not queries_help(task_for(linear_model(), first(digits()["test"], 32)), [0.05, 0.1])


def test_standard_spends_many_queries_only_where_the_trial_calls_for_them():
    options = {"preset": "standard", "no_detection": True}
    smooth = measure(linear_model(), first(digits()["test"], 50), eps=0.06, **options)
    rugged = measure(Switches(322, 1), black_images(), eps=EPS, **options)

    queries = smooth.cost[smooth.cost["attack"].str.startswith("square")]
    assert queries["forward"].sum() < 60 * 50
    assert counts(rugged, "square:queries=5000") == [4]
    assert any("in a short trial" in note for note in rugged.manifest.notes)


def test_a_model_that_fails_in_the_trial_fails_alone(monkeypatch):
    def fail(*_):
        raise RuntimeError("no squares")

    monkeypatch.setattr(Square, "kind", fail)
    results = measure(linear_model(), first(digits()["test"], 10), preset="standard", eps=0.05)
    assert counts(results, "apgd")
    assert results.findings["message"].str.contains("no squares").any()


class Doubting(harness.ModelAdapter):
    def __init__(self):
        super().__init__(harness.DatasetInfo("digits", (1, 12, 12), 10, (0.5,), (0.25,)))
        self.network = linear_model()

    def forward(self, images):
        return self.network(images)

    def predict(self, images):
        logits = self(images)
        return harness.Prediction(logits, {"doubt": 1 - logits.softmax(1).amax(1)})


def test_a_curve_with_detection_gets_as_far_as_full_runs_do_with_half_their_steps():
    task = task_for(Doubting(), first(digits()["test"], 60), past_boundary=True)
    task.model.signals, budgets = ("doubt",), [0.02 * step for step in range(1, 9)]

    def margins(attack):
        task.model.tally = Tally()
        found = (task.model.logits(each.images) for each in attack.sweep(task, budgets))
        return torch.stack([*map(task.goal.margin, found)]), task.model.tally.backward

    (full, in_full), (warm, passes) = margins(PGD(restarts=1, exhaustive=True)), margins(PGD())
    assert (full - warm).mean(1).max() < 0.01 * full.abs().mean()
    assert passes < 0.5 * in_full


def test_the_adaptive_attack_gives_up_on_no_image_that_it_would_get_past_the_detector():
    task = task_for(Doubting(), first(digits()["test"], 60), limits={"doubt": 0.4})

    def evaded(attack):
        task.model.tally = Tally()
        seen = task.model.predict(next(attack.sweep(task, [0.09])).images)
        hits = (task.goal.margin(seen.logits) > 0) & (seen.signals["doubt"] <= 0.4)
        return hits.tolist(), task.model.tally.backward

    (full, in_full), (quick, passes) = evaded(Adaptive(exhaustive=True)), evaded(Adaptive())
    assert 10 < sum(full) < 50
    assert quick == full
    assert passes < 0.5 * in_full
