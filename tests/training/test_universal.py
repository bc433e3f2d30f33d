from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from tests.support import counts, digits, first, linear_model, measure, record_files
from tests.tasks.known import CellDetector, coloured_cells, linear_labels, per_pixel

pytestmark = pytest.mark.slow
SHORT = {"universal": True, "attacks": "universal:steps=30"}


def saved(results, budget=0):
    picture = results.path / results.manifest.entries[0].universal[budget].picture
    return picture, np.load(picture.with_suffix(".npz"))


def right(model, images, labels):
    return int((model(torch.as_tensor(images).float()).argmax(1).numpy() == labels).sum())


@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", 0.2, np.inf), ("l2", 1.5, 2)])
def test_the_figure_is_that_of_the_saved_perturbation_on_unseen_images(norm, eps, order):
    model, (images, labels) = linear_model(), digits()["test"]
    results = measure(model, digits(), norm=norm, eps=eps, **SHORT)
    values = saved(results)[1]["values"]
    assert np.linalg.norm(values.ravel(), order) == pytest.approx(eps, rel=1e-3)
    assert counts(results) == [right(model, (images + values).clip(0, 1), labels)]
    shuffled = np.random.default_rng(0).permutation(values.ravel()).reshape(values.shape)
    assert counts(results)[0] < right(model, (images + shuffled).clip(0, 1), labels) - 60

    other_test = {"train": digits()["train"], "test": first(digits()["test"], 5)}
    again = measure(model, other_test, norm=norm, eps=eps, **SHORT)
    assert np.array_equal(saved(again)[1]["values"], values)


def test_the_picture_of_a_patch_is_the_patch_that_was_scored():
    model, (images, labels) = linear_model(), digits()["test"]
    results = harness.evaluate(model, digits(), threats="patch:4", quiet=True, **SHORT)
    picture, arrays = saved(results)
    top, left = (round(share * 8) for share in arrays["place"])
    patched = images.copy()
    patched[:, 0, top : top + 4, left : left + 4] = np.asarray(Image.open(picture)) / 255
    assert counts(results) == [right(model, patched, labels)] < [0.7 * len(labels)]
    assert "All images get one perturbation" in results.report.read_text()
    assert any(key.startswith("universal_accuracy/") for key in results.metrics())
    assert not any(key.startswith("robust_accuracy/") for key in results.metrics())


def test_a_target_is_reached_by_the_steepest_perturbation():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    images = torch.rand(40, 1, 4, 4) / 2 + 0.25
    results = measure(model, (images, torch.arange(40) % 2), eps=0.1, target=1, **SHORT)
    steepest = 0.1 * model[1].weight.detach().diff(dim=0).sign().reshape(1, 4, 4)
    np.testing.assert_allclose(saved(results)[1]["values"], steepest, atol=1e-6)


@pytest.mark.parametrize(
    "make", [linear_labels, per_pixel, lambda count: (CellDetector(), coloured_cells(count)[0])]
)
@pytest.mark.parametrize("threat", ["linf:0.15", "patch:4"])
def test_every_task_has_one_and_half_the_images_fit_it(make, threat):
    results = measure(*make(count=24), threats=threat, universal=True, attacks="universal:steps=8")
    assert results.clean["images"].item() == results.manifest.entries[0].universal[0].images == 12
    assert "fitted on half" in " ".join(results.manifest.notes)
    is_too_small = threat == "patch:4" and "ap50" in results.clean
    assert counts(results)[0] < results.clean["correct"].item() + is_too_small


def test_a_stored_perturbation_is_reused_but_not_for_other_weights():
    model, options = linear_model(), {"eps": 0.2, "out": "run", **SHORT}
    picture, _ = saved(measure(model, digits(), **options))
    written, files = picture.stat().st_mtime_ns, record_files("run")
    assert saved(measure(model, digits(), **options))[0].stat().st_mtime_ns == written
    assert record_files("run") == files
    model[1].weight.data = model[1].weight.data.roll(1, 1)
    assert saved(measure(model, digits(), **options))[0] != picture


def test_a_universal_run_passes_no_gate_and_is_not_compared_with_another_kind(cli, without_figures):
    measure(linear_model(), digits(), eps=0.05, samples=20, out="all", **SHORT)
    measure(linear_model(), digits(), eps=0.05, samples=20, out="each", attacks="pgd")
    assert "far weaker than one for each" in cli("gate all --min-accuracy 0.1").out
    assert cli("gate all --min-accuracy 0.1 --attack worst-case").status == 0
    cli("compare all each").refused("perturbations differ")
    assert not Path("each/universal").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--universal --threats linf l2", "one threat at a time"),
        ("--universal --threats rotation", "does not work for --universal"),
        ("--universal --attacks pgd", "has its own attack"),
        ("--universal --target random", "Give one"),
        ("--attacks universal", "needs --universal"),
    ],
)
def test_options_that_perturb_each_image_alone_are_refused(cli, options, words):
    cli(f"evaluate --models cnn --dataset digits {options}").refused(words)


@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_on_two_classes_it_matches_the_better_corner_at_any_scale(scale, is_multi_label):
    torch.manual_seed(0)
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(192, 2)),
        torch.rand(600, 3, 8, 8) / 2 + 0.25,
    )
    with torch.no_grad():
        model[1].weight *= scale
        if is_multi_label:
            model[1].weight[0] = -model[1].weight[1]
        model[1].bias -= model(images).mean(0)
    labels = model(images).argmax(1)
    truth = nn.functional.one_hot(labels) if is_multi_label else labels
    data = {"train": (images[:300], truth[:300]), "test": (images[300:], truth[300:])}
    task = "multi-label" if is_multi_label else "classification"
    results = measure(model, data, eps=0.01, task=task, **SHORT)
    corner = 0.01 * model[1].weight.detach().diff(dim=0).sign().view(3, 8, 8)
    left = [right(model, images[300:] + sign * corner, labels[300:].numpy()) for sign in (1, -1)]
    assert counts(results)[0] / (1 + is_multi_label) <= max(left) + 3 < 250
