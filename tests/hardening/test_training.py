"""What the training of `harden` achieves, and how it recovers. No evaluation follows here."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.data.splits import shuffled
from harness.hardening import loop, losses
from harness.hardening.recovery import auto_attack_steps, diagnose
from harness.hardening.validation import Outcome
from tests.hardening.conftest import small_network, trained_network
from tests.support import ROOT, Wrapped, digits, first

pytestmark = pytest.mark.slow
TEST = first(digits()["test"], 150)


def with_weights(weights, network=None):
    network = network or small_network()
    network.load_state_dict(weights)
    return network.eval()


def robust(network, **options):
    return harness.robust_accuracy(network, TEST, **{"attacks": "pgd:steps=10"} | options)


@pytest.mark.parametrize("method", ["fast", "pgd", "trades", "certified"])
def test_each_method_gains_robustness(train_only, method):
    record, weights = train_only(trained_network(), eps=0.1, method=method, epochs=8)
    assert record.plan.method == method
    assert robust(with_weights(weights), eps=0.1) > robust(trained_network(), eps=0.1) + 0.15


@pytest.mark.parametrize(
    ("threats", "attacks"),
    [
        (["l2:0.8"], "pgd:steps=10"),
        (["patch:2"], "patch-pgd"),
        (["rotation:25"], "grid"),
        (["brightness:0.5"], "brightness-grid"),
        (["linf:0.05", "translation:1"], ["pgd:steps=10", "grid"]),
    ],
)
def test_any_threat_is_trained_against(train_only, threats, attacks):
    plugin = ROOT / "examples/brightness.py"
    _, weights = train_only(trained_network(), threats=threats, epochs=8, plugin=plugin)
    before, after = (
        robust(network, threats=threats, attacks=attacks, samples=100)
        for network in (trained_network(), with_weights(weights))
    )
    assert after > before + 0.1


def test_test_images_decide_nothing(train_only):
    images, labels = digits()["test"]
    other = digits() | {"test": (1 - images, np.roll(labels, 1))}
    _, weights = train_only(trained_network(), eps=0.1, epochs=1)
    torch.testing.assert_close(
        train_only(trained_network(), other, "b", eps=0.1, epochs=1)[1], weights, rtol=0, atol=0
    )


def test_a_killed_training_resumes_to_the_same_weights(train_only, monkeypatch):
    options = {"eps": 0.1, "epochs": 2}
    record, weights = train_only(trained_network(batch_norm=True), out="whole", **options)
    saves, save = [], loop.write_saved

    def save_and_die(*arguments):
        save(*arguments)
        saves.append(arguments)
        if len(saves) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "write_saved", save_and_die)
    with pytest.raises(KeyboardInterrupt):
        train_only(trained_network(batch_norm=True), **options)
    with pytest.raises(harness.InputError, match="harden has not finished"):
        harness.load("run")
    resumed, resumed_weights = train_only(trained_network(batch_norm=True), **options)
    assert len(saves) == record.plan.validations
    assert resumed.validations == record.validations
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def test_a_time_limit_shortens_the_schedule(train_only, monkeypatch):
    """The clock is one that the model's passes advance."""
    ticks = []
    for name in ("time", "monotonic", "perf_counter"):
        start = getattr(time, name)()
        monkeypatch.setattr(time, name, lambda start=start: start + len(ticks))
    model = Wrapped(trained_network(), lambda net, x, tick=ticks.append: tick(1) or net(x))
    record, _ = train_only(model, eps=0.1, time_limit=1000)
    assert 600 < len(ticks) < 800
    assert record.validations[-1].budget_share == 1
    assert record.kept


def outcome(clean, weak, strong, labels=None):
    def correct(count):
        return np.arange(200) < 2 * count

    labels = np.arange(200) % 10 if labels is None else labels
    return Outcome(labels, correct(clean), correct(strong), correct(weak), correct(strong))


@pytest.mark.parametrize(
    ("now", "steps", "problem"),
    [
        (outcome(80, 45, 40), 1, None),
        (outcome(80, 90, 0), 1, "catastrophic overfitting"),
        (outcome(99, 94, 68), 1, "catastrophic overfitting"),
        (outcome(99, 98, 94), 1, None),
        (outcome(99, 94, 75), 1, None),
        (outcome(100, 57, 24), 3, None),
        (outcome(100, 90, 24), 3, "catastrophic overfitting"),
        (outcome(11, 10, 10), 3, "collapse"),
        (outcome(90, 90, 90, labels=np.arange(200) // 180), 3, "collapse"),
    ],
)
def test_what_a_validation_shows(now, steps, problem):
    found = diagnose(now, is_finite=True, has_learned=True, last_robust=0.7, attack_steps=steps)
    assert (found and found[0]) == problem


@pytest.mark.parametrize(
    ("weak", "strong", "before", "after"),
    [
        (36, 28, 1, 1),
        (90, 80, 1, 3),
        (30, 10, 1, 3),
        (100, 99, 1, 1),
        (91, 85, 3, 3),
        (90, 70, 6, 6),
    ],
)
def test_when_auto_takes_more_steps(weak, strong, before, after):
    assert auto_attack_steps(outcome(100, weak, strong), before) == after


def test_only_auto_trains_with_more_steps_once_one_is_too_weak(train_only, monkeypatch):
    steps, usual = [], losses.step_sizes
    monkeypatch.setattr(losses, "step_sizes", lambda count: steps.append(count) or usual(count))
    monkeypatch.setattr(loop, "auto_attack_steps", lambda outcome, steps: 3)
    record, _ = train_only(trained_network(), eps=0.1, epochs=2)
    assert [longer.epoch for longer in record.longer_attacks] == [record.validations[1].epoch]
    assert (steps[0], steps[-1]) == (1, 3)
    train_only(trained_network(), out="b", eps=0.1, epochs=1, method="fast")
    assert steps[-1] == 1


def test_weights_that_give_up_a_rare_class_are_never_kept(train_only):
    """The usual held-out tenth has no image of that class."""
    images, labels = digits()["train"]
    rows = np.flatnonzero(labels != 8)[:500]
    rows[shuffled(500, 0)[-15:]] = np.flatnonzero(labels == 8)[:15]
    data = {"train": (images[rows], 1 * (labels[rows] == 8)), "test": (TEST[0], 1 * (TEST[1] == 8))}

    def is_eight(network, x):
        logits = network(x)
        return logits[:, 8] - logits[:, [*range(8), 9]].logsumexp(1)

    model = Wrapped(trained_network(), is_eight)
    _, weights = train_only(model, data, eps=0.3, epochs=10)
    eights = torch.as_tensor(TEST[0][TEST[1] == 8]).float()
    assert (with_weights(weights, model)(eights) > 0).float().mean() > 0.3


def test_a_learning_rate_that_wrecks_the_model_is_recovered_from(train_only, monkeypatch):
    schedule = loop.Hyperparameters.of
    monkeypatch.setattr(
        loop.Hyperparameters, "of", lambda plan: replace(schedule(plan), learning_rate=1)
    )
    record, weights = train_only(trained_network(), eps=0.1, epochs=6)
    assert record.recoveries[0].problem == "collapse"
    assert robust(with_weights(weights), eps=0.1) > robust(trained_network(), eps=0.1) + 0.1


def test_a_budget_at_which_classes_overlap_never_gives_a_constant_answer(train_only):
    record, weights = train_only(trained_network(), eps=0.6, epochs=4)
    assert "collapse" in [recovery.problem for recovery in record.recoveries]
    predictions = with_weights(weights)(torch.as_tensor(TEST[0]).float()).argmax(1)
    assert (predictions.numpy() == TEST[1]).mean() > 0.5


def test_a_loss_that_is_not_finite_is_recovered_from(train_only):
    calls = []

    def fail_once(network, images, note=calls.append, count=calls.__len__):
        if network.training:
            note(1)
        return network(images) * (torch.nan if network.training and count() == 40 else 1)

    record, weights = train_only(Wrapped(trained_network(), fail_once), eps=0.1, epochs=2)
    assert [recovery.problem for recovery in record.recoveries] == ["divergence"]
    assert record.kept
    assert all(value.isfinite().all() for value in weights.values())


def test_the_kept_weights_stay_within_the_clean_loss(train_only):
    def clean_loss(record):
        kept = record.validations[record.kept]
        accuracies = kept.averaged if record.is_averaged else kept.current
        return record.validations[0].current.clean - accuracies.clean, accuracies.robust

    options = {"eps": 0.15, "epochs": 12}
    free, _ = train_only(trained_network(), out="free", **options)
    limited, _ = train_only(trained_network(), max_clean_loss="1%", **options)
    assert clean_loss(limited)[0] <= 0.01 < clean_loss(free)[0]
    assert clean_loss(limited)[1] > limited.validations[0].current.robust


def test_images_are_mirrored_only_if_that_keeps_their_class(train_only):
    assert not train_only(trained_network(), eps=0.1, epochs=1)[0].plan.flip
    symmetric = Wrapped(trained_network(), lambda net, x: net(x).maximum(net(x.flip(3))))
    assert train_only(symmetric, out="b", eps=0.1, epochs=1)[0].plan.flip


AWKWARD = {
    "view": lambda net, x: net[3:](net[:2](x).view(len(x), -1)),
    "softmax in eval mode": lambda net, x: net(x) if net.training else net(x).softmax(1),
    "auxiliary output": lambda net, x: (net(x), x.mean((2, 3))) if net.training else net(x),
    "three channels": lambda net, x: net(x[:, 2:3] + 0 * x[:, [2]]),
    "no bfloat16": lambda net, x: net(x) + 0 * torch.linalg.inv(torch.eye(2).to(net(x))).sum(),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_models_learn(train_only, kind):
    record, _ = train_only(Wrapped(trained_network(), AWKWARD[kind]), eps=0.1, epochs=4)
    assert not record.recoveries
    assert record.validations[-1].current.robust > record.validations[0].current.robust + 0.1


def test_a_frozen_model_is_trained_but_for_its_normalisation(train_only):
    model = Wrapped(trained_network(), None)
    model.std = nn.Parameter(torch.ones(1))
    model.call = lambda net, x: net(x / model.std)
    _, weights = train_only(model.requires_grad_(False), eps=0.1, epochs=1)
    unchanged = [key for key, value in model.state_dict().items() if value.equal(weights[key])]
    assert unchanged == ["std"]


@pytest.mark.parametrize("name", ["kcn", "capsnet"])
def test_a_capsule_model_is_hardened_with_its_own_loss(train_only, name):
    record, weights = train_only(name, "digits", eps=0.1, epochs=2, quick=True)
    assert record.validations[-1].current.robust > record.validations[0].current.robust
    assert any(key.startswith("decoder.") for key in weights)
