"""On a linear classifier the exact robust accuracy is known."""

import numpy as np
import pytest
import torch

from tests.support import (
    Wrapped,
    all_records,
    codes,
    counts,
    digits,
    exactly_robust,
    first,
    linear_model,
    measure,
)

BUDGETS = {"linf": [0.04, 0.08], "l2": [0.4, 0.7]}


def gap_to_exact(model, norm, count=400, **options):
    data = first(digits()["test"], count)
    results = measure(model, data, preset="standard", norm=norm, eps=BUDGETS[norm], **options)
    exact = np.array(
        [exactly_robust(linear_model(), *data, eps, norm).sum() for eps in BUDGETS[norm]]
    )
    assert (exact > 0.1 * count).all()
    assert (exact < 0.9 * count).all()
    assert (counts(results) >= exact).all()
    return 100 * (counts(results) - exact).max() / count, results


def passes_the_masking_gate(cli, results):
    status = cli("gate", results.path, "--fail-on", "masking").status
    assert status in (0, 1)
    return status == 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("call", "finding"),
    [
        (lambda net, x: net(x), set()),
        (lambda net, x: 1000 * net(x), {"large-logits"}),
        (lambda net, x: net(x).softmax(1), {"probabilities"}),
        (lambda net, x: net(x).log_softmax(1), {"log-probabilities"}),
    ],
)
def test_worst_case_is_within_half_a_point_and_raises_no_false_alarm(cli, call, finding, norm):
    gap, results = gap_to_exact(Wrapped(linear_model(), call), norm)
    assert gap <= 0.5
    assert passes_the_masking_gate(cli, results)
    assert codes(results) == finding


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: torch.no_grad()(net)(x),
        lambda net, x: net(torch.from_numpy(x.numpy())),
        lambda net, x: net((x * 255).round() / 255),
    ],
)
def test_hidden_gradients_are_found_out_and_queries_decide(cli, call, norm):
    data = first(digits()["test"], 100)
    eps = 20 / 255 if norm == "linf" else 0.7  # whole grey levels, so rounding adds no reach
    results = measure(Wrapped(linear_model(), call), data, attacks="fgsm", norm=norm, eps=eps)
    assert abs(counts(results)[0] - exactly_robust(linear_model(), *data, eps, norm).sum()) <= 5
    assert "zero-gradient" in codes(results)
    assert not passes_the_masking_gate(cli, results)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_min_norm_radii_bracket_the_exact_ones(norm):
    data = first(digits()["test"], 100)
    results = measure(linear_model(), data, attacks="min-norm", norm=norm, eps=BUDGETS[norm])
    records = all_records(results.path).query(f"attack == 'min-norm' and eps == {BUDGETS[norm][0]}")
    radii = records["radius"].to_numpy().reshape(-1, 1, 1)
    assert not exactly_robust(linear_model(), *data, radii * 1.0001, norm).any()
    tight = exactly_robust(linear_model(), *data, radii * 0.95, norm) | (radii.ravel() == 0)
    assert tight.mean() >= 0.85
    assert results.radii["median"].item() == pytest.approx(np.median(radii))
    assert counts(results, "min-norm") == [(radii > eps).sum() for eps in BUDGETS[norm]]


@pytest.mark.parametrize("blind_columns", [0, 15])
def test_square_after_pgd_gives_the_result_of_both(blind_columns):
    def enlarged(network, images):
        blind, seen = images[..., :blind_columns].detach(), images[..., blind_columns:]
        return network(torch.nn.functional.avg_pool2d(torch.cat([blind, seen], 3), 3))

    images, labels = first(digits()["test"], 30)
    data = (images.repeat(3, 2).repeat(3, 3), labels)
    attacks = ["pgd", "square:after_pgd=true"]
    results = measure(Wrapped(linear_model(), enlarged), data, attacks=attacks, eps=0.08)
    (after_pgd,), (pgd,) = counts(results, "square:after_pgd=True"), counts(results, "pgd")
    exact = exactly_robust(linear_model(), images, labels, 0.08).sum()
    if blind_columns:  # only its queries can get below PGD
        assert exact <= after_pgd < pgd
    else:
        assert exact <= after_pgd <= pgd
