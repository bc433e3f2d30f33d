"""The attack that training uses, against closed forms on a linear loss."""

import pytest
import torch
from torch import nn

from harness.protocol.threats import make_threat
from harness.training.backward import BackwardPass
from harness.training.inner_attack import across_the_ball, maximise
from tests.support import digits, linear_model, task_for

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = 0.4 + 0.2 * torch.rand(6, 2, 7, 7, generator=GENERATOR)
SLOPE = torch.randn(2, 7, 7, generator=GENERATOR)


def linear(images):
    return (images * SLOPE).sum((1, 2, 3))


def gain(name, eps, step_sizes):
    torch.manual_seed(0)
    threat = make_threat(name)
    attacked = maximise(linear, threat, IMAGES, eps, step_sizes)
    assert not threat.realize(IMAGES, attacked, eps).repaired.any()
    return linear(attacked) - linear(IMAGES)


@pytest.mark.parametrize(("name", "dual"), [("linf", 1), ("l2", 2)])
def test_pgd_reaches_the_dual_norm(name, dual):
    best = 0.1 * SLOPE.flatten().norm(dual)
    torch.testing.assert_close(gain(name, 0.1, [1] * 12), best.expand(6), rtol=1e-3, atol=0)


def test_sparse_pgd_finds_the_best_pixels_and_the_best_square():
    by_pixel = (SLOPE * ((SLOPE > 0).float() - IMAGES)).sum(1)
    torch.testing.assert_close(gain("l0", 4, [1, 1]), by_pixel.flatten(1).topk(4).values.sum(1))
    squares = 9 * nn.functional.avg_pool2d(by_pixel, 3, stride=1)
    torch.testing.assert_close(gain("patch", 3, [1, 1]), squares.amax((1, 2)))


def test_a_budget_below_one_pixel_changes_nothing():
    assert not gain("patch", 0.9, [1]).any()


def test_enough_random_candidates_find_the_worst_translation():
    padded = nn.functional.pad(IMAGES, [1] * 4)
    shifted = [padded[..., i : i + 7, j : j + 7] for i in range(3) for j in range(3)]
    torch.manual_seed(0)
    worst = maximise(linear, make_threat("translation"), IMAGES, 1, [1] * 40)
    torch.testing.assert_close(linear(worst), torch.stack([*map(linear, shifted)]).amax(0))


def test_a_recipe_attacks_as_the_fingerprints_of_cached_weights_assume():
    """Another attack would make every adversarially trained model in a cache look stale."""
    task, eps = task_for(linear_model(), digits()["test"]), 0.1
    model, images, labels = task.model.adapter, task.images[:32].float(), task.labels[:32]
    torch.manual_seed(0)
    low, high = (images - eps).clamp_min(0), (images + eps).clamp_max(1)
    x = (images + eps * (2 * torch.rand_like(images) - 1)).clamp(low, high)
    for _ in range(7):
        loss = nn.functional.cross_entropy(model(x.requires_grad_()), labels)
        x = (x.detach() + 2 * eps / 7 * torch.autograd.grad(loss, x)[0].sign()).clamp(low, high)
    torch.manual_seed(0)
    loss = BackwardPass(model, bfloat16=False)(images, labels, eps)
    torch.testing.assert_close(
        loss, nn.functional.cross_entropy(model(x), labels), rtol=1e-6, atol=0
    )
    assert sum(across_the_ball(7)) == pytest.approx(2)
