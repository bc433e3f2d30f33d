import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.attacks.gradient import fgsm
from harness.attacks.gradient.fgsm import FGSM
from harness.models.capsules.kcn import KCN
from harness.protocol.data_protocol import PAPER_SWEEP
from tests.support import (
    Wrapped,
    all_records,
    counts,
    digits,
    first,
    linear_model,
    measure,
    task_for,
)


@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
def test_one_gradient_sweep_equals_plain_art_at_each_budget(norm, order):
    from art.attacks.evasion import FastGradientMethod
    from art.estimators.classification import PyTorchClassifier

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(400, 10))
    images, labels = first(digits()["test"], 20)
    plain = PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(reduction="sum"),
        (1, 12, 12),
        10,
        clip_values=(0, 1),
        device_type="cpu",
    )
    task, passes = task_for(model, (images, labels), norm), []
    hook = model.register_forward_hook(lambda *_: passes.append(1))
    proposals = list(FGSM().sweep(task, PAPER_SWEEP[1:]))
    hook.remove()
    assert len(passes) == 1
    for eps, proposal in zip(PAPER_SWEEP[1:], proposals, strict=True):
        theirs = FastGradientMethod(plain, norm=order, eps=eps).generate(images, labels)
        np.testing.assert_allclose(proposal.images, theirs, atol=1e-6)


def test_the_loss_does_not_go_flat_on_confident_images():
    model, data = Wrapped(linear_model(), lambda net, x: 1000 * net(x)), first(digits()["test"], 50)
    task = task_for(model, data)
    images = task.images.clone().requires_grad_()
    nn.functional.cross_entropy(model(images), task.labels).backward()
    assert (images.grad.flatten(1) == 0).all(1).sum() > 40
    assert task.model.gradient(task.images, task.labels).flatten(1).any(1).all()


@pytest.mark.slow
def test_one_surrogate_gradient_serves_every_target(monkeypatch):
    calls, step = [], fgsm.fgsm_step
    monkeypatch.setattr(fgsm, "fgsm_step", lambda *a: calls.append(1) or step(*a))
    harness.register_model("source", lambda dataset: linear_model())
    targets = {"a": linear_model(), "b": linear_model()}
    options = {"surrogate": "source", "eps": [0.05, 0.1]}
    results = measure(targets, digits()["test"], attacks="fgsm-transfer", **options)
    assert len(calls) == 1
    white_box = measure(linear_model(), digits()["test"], attacks="fgsm", **options)
    assert counts(results, "fgsm-transfer", model="b") == counts(white_box, "fgsm")


def test_normalized_budgets_are_each_channels_deviation():
    spread = np.array([0.05, 0.1, 0.2], np.float32).reshape(3, 1, 1)
    images = 0.5 + spread * np.tile([-1, 1], (4, 3, 4, 2)).astype(np.float32)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    options = {"attacks": "fgsm", "eps": 0.5, "eps_units": "normalized", "save_adversarial": True}
    results = measure(model, (images, [0, 1, 0, 1]), **options)
    saved = np.load(next(results.path.glob("adversarial/*")))
    moved = np.abs(saved["images"][0] - saved["clean"])
    np.testing.assert_allclose(moved, np.broadcast_to(0.5 * spread, moved.shape), atol=1e-6)
    sizes = all_records(results.path).query("attack == 'fgsm'")["perturbation"]
    np.testing.assert_allclose(sizes, 0.5, atol=1e-5)


def test_a_models_own_attack_loss_is_the_one_that_is_raised():
    class Brighter(harness.ModelAdapter):
        def forward(self, images):
            return -images.flatten(1)[:, :10]

        def attack_loss(self, images, labels):
            return images.sum((1, 2, 3))

    task = task_for(Brighter(None), first(digits()["test"], 5))
    torch.testing.assert_close(
        next(FGSM().sweep(task, [0.1])).images, (task.images + 0.1).clamp(0, 1)
    )


class Penalised(harness.ModelAdapter):
    """Its training loss has a second term, and updates a buffer that its answers read."""

    def __init__(self, dataset=None):
        super().__init__(dataset)
        self.network = linear_model()
        self.register_buffer("offset", torch.zeros(10))

    def forward(self, images):
        return self.network(images) + self.offset

    def training_loss(self, images, labels):
        loss = nn.functional.cross_entropy(self(images), labels) + (images - 0.4).square().mean()
        self.offset[0] += 100
        return loss


@pytest.mark.parametrize("batch_size", [7, 256])
def test_loss_training_steps_along_the_training_loss_and_leaves_the_model_alone(batch_size):
    model = Penalised()
    task = task_for(model, first(digits()["test"], 20))
    task.model.batch_size = batch_size
    images = task.images.clone().requires_grad_()
    Penalised().training_loss(images, task.labels).backward()
    expected = (task.images + 0.1 * images.grad.sign()).clamp(0, 1)
    torch.testing.assert_close(next(FGSM("training").sweep(task, [0.1])).images, expected)
    assert not model.offset.any()
    assert not torch.allclose(next(FGSM().sweep(task, [0.1])).images, expected)


def test_without_a_training_loss_of_its_own_a_model_gets_cross_entropy():
    attacks = ["fgsm", "fgsm:loss=training", "pgd", "pgd:loss=training"]
    confident = Wrapped(linear_model(), lambda network, images: 1000 * network(images))
    results = measure(confident, first(digits()["test"], 40), attacks=attacks, eps=0.1)
    assert counts(results, "fgsm:loss=training") == counts(results, "fgsm")
    assert counts(results, "pgd:loss=training") == counts(results, "pgd")


def test_pgd_follows_the_training_loss_too():
    class Helpful(Penalised):
        def training_loss(self, images, labels):
            return -nn.functional.cross_entropy(self(images), labels)

    data, attacks = first(digits()["test"], 40), ["pgd", "pgd:loss=training"]
    results = measure(Helpful(), data, attacks=attacks, eps=0.2)
    assert counts(results, "pgd") == [0]
    assert counts(results, "pgd:loss=training")[0] > 35


def test_kcns_training_gradient_is_the_same_in_any_batch():
    torch.manual_seed(0)
    model = KCN(harness.DatasetInfo("digits", (1, 12, 12), 10, (0.3,), (0.3,)))
    task = task_for(model, first(digits()["test"], 6))
    whole = task.model.differentiate_training_loss(task.images, task.labels)[1]
    task.model.batch_size = 4
    parts = task.model.differentiate_training_loss(task.images, task.labels)[1]
    torch.testing.assert_close(parts, whole, rtol=1e-3, atol=1e-6)


_ANOTHER_PROCESS_WRITES_ARTS_SETTINGS = """
import os
from pathlib import Path

settings, exists = Path.home() / ".art" / "config.json", os.path.exists

def exists_just_afterwards(path):
    found = exists(path)
    if path == str(settings) and not found:
        settings.parent.mkdir()
        settings.write_text("{}")
    return found

os.path.exists = exists_just_afterwards
import harness.attacks.external.art_bridge
"""


@pytest.mark.slow
def test_two_processes_may_be_the_first_to_import_art(tmp_path):
    command = [sys.executable, "-c", _ANOTHER_PROCESS_WRITES_ARTS_SETTINGS]
    home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    done = subprocess.run(command, env=os.environ | home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / ".art" / "config.json").read_text() == "{}"
