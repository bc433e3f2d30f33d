"""`harness.robust_accuracy`."""

import inspect
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.analysis.results import select
from tests.support import (
    KNOWN_DATA,
    Wrapped,
    digits,
    exactly_robust,
    first,
    half_blind,
    known_model,
    linear_model,
    measure,
)

MODELS = {
    "linear": linear_model,
    "masked": half_blind,
    "random": lambda: Wrapped(linear_model(), lambda net, x: net(x + 0.1 * torch.randn_like(x))),
    "function": lambda: lambda x, net=linear_model(): net(torch.tensor(x)).detach().numpy(),  # noqa: B008
}


@pytest.mark.slow
@pytest.mark.usefixtures("few_queries", "few_steps")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("linear", {"eps": 0.06, "attacks": "standard"}),
        ("linear", {"threats": ["l2:0.4", "rotation:20"], "attacks": ["pgd", "grid"], "seed": 3}),
        ("masked", {"eps": "16/255", "attacks": "standard"}),
        ("random", {"eps": 0.05, "attacks": "pgd:steps=3", "draws": 2}),
        ("function", {"eps": 0.08, "attacks": "square:queries=30"}),
    ],
)
def test_it_equals_evaluate(model, options):
    model, data, options = MODELS[model](), digits()["test"], options | {"samples": 40}
    rows = select(measure({"other": model}, data, **options).robustness, attack="worst-case")
    assert 0 < rows["accuracy"].iloc[-1] < 1
    assert harness.robust_accuracy(model, data, **options) == rows["accuracy"].iloc[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("few_queries", "few_steps")
def test_it_finds_the_closed_form_and_leaves_no_trace(monkeypatch, capfd):
    model, data = linear_model(), digits() | {"test": first(digits()["test"], 30)}
    monkeypatch.setenv("HARNESS_CACHE", "cache")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "no-such-folder")
        accuracy = harness.robust_accuracy(model, data, eps=0.06)
    assert type(accuracy) is float
    assert accuracy == exactly_robust(model, *data["test"], 0.06).mean()
    assert not list(Path().iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_training_loop_goes_on_as_it_was(context):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), known_model()).train()
    model[0].bias.requires_grad = False
    model[0].weight.grad = torch.ones(1)

    def state():
        return (
            [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()],  # noqa: NPY002
            [part.training for part in model.modules()],
            [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()],
            [value.tolist() for value in model.state_dict().values()],
            [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")],
        )

    with context():
        before = state()
        # At this budget one image is robust by less than the rounding of bfloat16.
        assert harness.robust_accuracy(model, KNOWN_DATA, eps=0.0599, attacks="pgd") == 0.6
        assert state() == before


def test_a_failure_gives_no_figure():
    @harness.register_attack("faulty")
    class Faulty(harness.Attack):
        def perturb(self, task, eps):
            raise RuntimeError("no luck")

    broken = Wrapped(known_model(), lambda net, x: 1 / 0)
    diverged = Wrapped(known_model(), lambda net, x: net(x) * torch.nan)
    for model, attacks, message in [
        (known_model(), ["fgsm", "faulty"], "no luck"),
        (broken, "fgsm", "division by zero"),
        (diverged, "fgsm", "NaN"),
    ]:
        with pytest.raises(harness.ModelError, match=message):
            harness.robust_accuracy(model, KNOWN_DATA, eps=0.1, attacks=attacks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": None}, "one budget"),
        ({"eps": [0.1, 0.2]}, "one budget"),
        ({"attacks": "none"}, "No attack was run"),
        ({"sample": 3}, "'samples'"),
        ({"model": "cnn"}, "For a name, use evaluate"),
        ({"data": None}, "needs data"),
        ({"attacks": "fgsm-transfer"}, "trains nothing"),
    ],
)
def test_refusals(options, message, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", "cache")  # Another test may have trained the surrogate.
    given = {"model": linear_model(), "data": digits(), "eps": 0.1, "samples": 4} | options
    with pytest.raises(harness.InputError, match=message):
        harness.robust_accuracy(**given)


def test_its_options_are_those_of_evaluate_and_are_documented():
    ours = list(inspect.signature(harness.robust_accuracy).parameters)
    assert set(ours[2:]) < set(inspect.signature(harness.evaluate).parameters)
    text = inspect.getdoc(harness.robust_accuracy).partition("Args:")[2].partition("Raises:")[0]
    assert re.findall(r"^    \**(\w+):", text, re.MULTILINE) == ours
