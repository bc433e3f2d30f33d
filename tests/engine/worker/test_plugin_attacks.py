"""A user's attack can do what the built-in ones do."""

import re
from pathlib import Path

import pytest
import torch

import harness
from harness.analysis.results import select
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    KNOWN_RUN,
    ROOT,
    Wrapped,
    codes,
    counts,
    digits,
    first,
    json_counts,
    known_model,
    linear_model,
    measure,
    task_for,
    write_known,
)


def best_images(task, eps):
    return (task.images + eps * (1 - 2 * task.labels).view(-1, 1, 1, 1)).clamp(0, 1)


def run(attack, model=None, **options):
    harness.register_attack("mine", attack, replace=True)
    options = {"attacks": "mine", "eps": KNOWN_EPS} | options
    return measure(model or known_model(), KNOWN_DATA, **options)


def test_the_example_attack_gives_the_known_counts_and_is_in_the_report(cli, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    write_known()
    plugin = ROOT / "examples/own_loss.py"
    command = f"{KNOWN_RUN} --plugin {plugin} --attacks margin-ascent --eps {KNOWN_EPS} --out run"
    assert cli(command).status == 0
    assert json_counts("run", "margin-ascent") == KNOWN_COUNTS
    assert re.search("margin-ascent.*the weights and gradients", Path("run/report.md").read_text())


def test_the_module_is_frozen_and_differentiable_in_any_number_of_images():
    model = linear_model()
    task = task_for(model, first(digits()["test"], 20))
    task.model.batch_size = 8
    module, images = task.model.module.train(), task.images.clone().requires_grad_()
    module(images)[:, 3].sum().backward()
    torch.testing.assert_close(images.grad.flatten(1), model[1].weight[3].expand(20, -1))
    assert not any(part.training for part in module.modules())


def test_a_sweep_gets_all_budgets_at_once_and_its_radii_are_reported():
    calls = []

    class Exact(harness.Attack):
        traits = harness.Traits(needs={"scores"}, minimises=True, stops_at_boundary=True)

        def sweep(self, task, budgets):
            calls.append(len(budgets))
            radius = (-task.goal.margin(task.model.logits(task.images)) / 10).clamp_min(0)
            return (harness.Proposal(best_images(task, eps), radius=radius) for eps in budgets)

    results = run(Exact)
    assert counts(results) == KNOWN_COUNTS
    assert set(calls) == {5}
    assert results.radii["median"].item() == pytest.approx(0.07, abs=1e-4)
    assert results.detection.empty


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        (lambda task, budgets: [harness.Proposal(task.images)], "one Proposal for each"),
        (lambda task, budgets: [task.images for _ in budgets], "harness.Proposal"),
        (lambda task, b: [harness.Proposal(task.images, task.labels[:1]) for _ in b], "late"),
    ],
)
def test_a_sweep_that_breaks_its_contract_gives_no_figure(sweep, words):
    results = run(type("Broken", (harness.Attack,), {"sweep": staticmethod(sweep)}))
    assert not counts(results)
    assert words in results.findings.query("code == 'failed'")["message"].item()


def test_an_attack_that_needs_signals_gets_their_thresholds():
    limits = []

    class Guarded(harness.ModelAdapter):
        def forward(self, images):
            return 10 * (images.mean((1, 2, 3)) - 0.5)

        def predict(self, images):
            return harness.Prediction(self(images), {"corner": images[:, 0, 0, 0]})

    class Aware(harness.Attack):
        traits = harness.Traits(needs={"scores", "signals"})

        def perturb(self, task, eps):
            assert set(task.model.predict(task.images).signals) == {"corner"}
            limits.append(task.limits["corner"])
            return best_images(task, eps)

    harness.register_model("guarded", Guarded)
    results = run(Aware, "guarded")
    threshold = select(results.detection, signal="corner")["threshold"].dropna().iloc[0]
    assert set(limits) == {threshold}
    assert "detector-unchallenged" not in codes(results)


@pytest.mark.parametrize(
    ("members", "is_strong"),
    [
        ({}, False),
        ({"traits": harness.Traits(needs={"gradients"}, iterative=True)}, True),
    ],
)
def test_findings_follow_what_an_attack_declares(members, is_strong):
    attack = type("Mine", (harness.Attack,), members | {"perturb": staticmethod(best_images)})
    assert ("upper-bound" in codes(run(attack))) != is_strong


def test_an_attack_that_declares_nothing_runs_under_linf_and_l2_only():
    class Plain(harness.Attack):
        def perturb(self, task, eps):
            gradient = task.model.gradient(task.images, task.labels)
            return task.images + eps * task.threat.steepest(gradient)

    assert counts(run(Plain, eps=0.1)) == counts(run(Plain, eps=0.2, norm="l2")) == [4]
    harness.register_threat("other", harness.Ball)
    with pytest.raises(harness.InputError, match=r"only under linf, l2.*\['linf', 'l2', 'other'\]"):
        run(Plain, eps=None, threats="other:0.1")


def test_one_registration_serves_a_library_or_a_file_format():
    def from_text(dataset, path):
        return Wrapped(known_model(), lambda net, x: net(x + float(path.read_text())))

    class Borrowed(harness.Attack):
        def __init__(self, name, share=1.0):
            self.share = share * (name == "Best")

        def perturb(self, task, eps):
            return best_images(task, self.share * eps)

    harness.register_model("*.shift", from_text)
    harness.register_model("shelf:*", lambda dataset, name: {"a/b": known_model()}[name])
    harness.register_attack("lib:*", Borrowed)
    Path("far.shift").write_text("0.4")
    attacks = ["lib:Best", "lib:Best,share=0.5"]
    results = measure(["far.shift", "shelf:a/b"], KNOWN_DATA, attacks=attacks, eps=0.1)
    assert results.clean.set_index("model")["correct"].to_dict() == {"far": 5, "shelf:a/b": 8}
    assert [counts(results, name, model="shelf:a/b") for name in attacks] == [[4], [6]]


@pytest.mark.slow
def test_the_cost_table_counts_what_a_hook_on_the_model_counts():
    passes = {"forward": 0, "backward": 0}

    def counting(network, images):
        def backward(gradient):
            passes["backward"] += len(gradient)

        logits = network(images)
        passes["forward"] += len(images)
        if logits.requires_grad:
            logits.register_hook(backward)
        return logits

    model, data = Wrapped(linear_model(), counting), first(digits()["test"], 30)
    options = {"eps": 0.1, "plugin": [str(ROOT / "examples/own_loss.py")]}
    results = measure(model, data, preset="standard", **options)
    assert results.cost[["forward", "backward"]].sum().to_dict() == passes

    cost = measure(model, data, attacks=["fgsm", "margin-ascent:steps=7"], **options).cost
    assert select(cost, attack="fgsm")["backward"].item() == 30
    assert select(cost, attack="margin-ascent:steps=7")["backward"].item() == 7 * 30


@pytest.mark.parametrize(
    "change", [lambda w: w.data.zero_(), lambda w: setattr(w, "data", w.half())]
)
def test_an_attack_that_changes_the_weights_fails_and_spoils_no_other(change):
    class Tampering(harness.Attack):
        def perturb(self, task, eps):
            for weight in task.model.module.parameters():
                change(weight)
            return task.images

    results = run(Tampering, attacks=["mine", "pgd"])
    assert "copy.deepcopy" in results.manifest.failures[0]["message"]
    assert counts(results, "pgd") == KNOWN_COUNTS
    assert not counts(results)


@pytest.mark.parametrize("factor", [1 / 255, 255])
def test_radii_that_the_verdicts_contradict_are_not_reported(factor):
    class WrongUnits(harness.Attack):
        def sweep(self, task, budgets):
            radius = factor * (task.images.mean((1, 2, 3)) - 0.5).abs()
            return (harness.Proposal(best_images(task, eps), radius=radius) for eps in budgets)

    results = run(WrongUnits)
    assert "contradicts the verdict" in results.manifest.failures[0]["message"]
    assert results.radii.empty


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda task: task.surrogate.images, "'surrogate' in needs"),
        (lambda task: task.limits["entropy"], "'signals' in needs"),
        (lambda task: task.model.logits(task.images).sum().backward(), "task.model.module"),
        (lambda task: task.images.numpy(), "not ndarray"),
    ],
)
def test_a_usual_first_mistake_is_told_its_fix(mistake, words):
    class Mistaken(harness.Attack):
        def perturb(self, task, eps):
            return mistake(task)

    assert words in run(Mistaken).manifest.failures[0]["message"]


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (
            lambda task: 1 / 0,
            r"The attack mine failed on m: Zero.* See line \d+ of test_plugin_attacks\.py\.",
        ),
        (lambda task: task.model.logits(task.images + 9), "m failed under mine: .*"),
    ],
)
def test_an_error_is_blamed_on_the_attack_or_on_the_model_that_raised_it(mistake, pattern):
    def fussy(network, images):
        assert images.max() < 9
        return network(images)

    class Mistaken(harness.Attack):
        def perturb(self, task, eps):
            return mistake(task)

    (failure,) = run(Mistaken, Wrapped(known_model(), fussy)).manifest.failures
    assert re.fullmatch(pattern, failure["message"])
