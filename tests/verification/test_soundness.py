"""No breakable image is ever verified, whatever the scale and the rounding of its model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from harness.protocol.threats import make_threat
from harness.verification.contract import VerificationQuery
from harness.verification.linear import LinearBounds
from harness.verification.solver import Solver
from tests.support import Wrapped
from tests.verification.networks import BUILDERS, checked, image, random_network

GREY = torch.full((1, 1, 4, 4), 0.5)
EPS = 0.15


def verify_both(model, budgets):
    """Return the results of `linear` and of `solver`, for the grey image with the label 0."""
    asked = np.ones((len(budgets), 1), bool)
    threat, indices = make_threat("linf"), np.arange(1)
    query = VerificationQuery(
        *checked(model, GREY), GREY, [0], indices, threat, budgets, asked, 0.0 * asked, seconds=600
    )
    return LinearBounds().certify(query), Solver().certify(query)


def barely_breakable(seed):
    """Return a random network on which class 1 wins by 0.01 at the best point that PGD finds."""
    torch.manual_seed(seed)
    layers = nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)
    model = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
    for layer in model[1::2]:
        layer.weight.normal_(0, 0.5)
        layer.bias.normal_(0, 0.1)
    model[1].bias -= model[1].weight.sum(1) / 2
    points = GREY + EPS * (2 * torch.rand(32, 1, 4, 4) - 1)
    for step in range(30):
        slope = torch.autograd.grad(model(points.requires_grad_()).diff().sum(), points)[0]
        points = (points.detach() + 0.08 * 0.9**step * slope.sign()).clamp(0.5 - EPS, 0.5 + EPS)
    model[5].bias[1] -= model(points).diff().max() - 0.01
    return model, points


def rescaled(model, least, most):
    """Return the same function, with each hidden neuron scaled by 10 to a random power."""
    model = copy.deepcopy(model)
    for layer, following in (model[1], model[3]), (model[3], model[5]):
        scales = 10 ** torch.empty(8).uniform_(least, most)
        layer.weight *= scales[:, None]
        layer.bias *= scales
        following.weight /= scales
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "powers"),
    [*enumerate([(-9, -9), (-6, -6), (-7, -5), (-9, 0), (-9, 9), (-9, 9), (0, 9), (9, 9)])],
)
def test_rescaled_neurons_give_no_false_certificate_and_lose_no_true_one(seed, powers):
    model, points = barely_breakable(seed)
    model = rescaled(model, *powers)
    assert model(points).diff().max() > 0.009
    linear, solver = verify_both(model, (EPS / 10, EPS))
    assert linear.verified[:, 0].tolist() == solver.verified[:, 0].tolist() == [True, False]
    assert model(solver.counterexamples[1, 0][None]).argmax() == 1


def tied_in_one_corner():
    """Class 1 trails by 1, until one neuron adds 2·10⁸ to both and float32 makes them equal."""
    layers = nn.Linear(16, 1), nn.ReLU(), nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2)
    model = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
    for layer in model[1::2]:
        layer.weight.fill_(1000)
        layer.bias.zero_()
    model[1].bias -= 16_000 * (0.5 + 0.92 * EPS)
    model[5].bias[0] = 1
    return model


@pytest.mark.slow
def test_logits_that_float32_ties_in_one_corner_get_no_certificate_there():
    model = tied_in_one_corner()
    assert model(GREY + EPS).diff() == 0
    for answer in verify_both(model, (0.9 * EPS, EPS)):
        assert answer.verified[:, 0].tolist() == [True, False]


def test_constants_that_cancel_are_still_rounded():
    """The margin of 0.25 is lost in 10⁸, which is reached only in one corner."""

    def call(_, x):
        large = 1e10 * (x.mean((1, 2, 3)) - 0.63).relu()
        return torch.stack([(large + 0.25) - large, 0 * large], 1)

    assert call(None, GREY + EPS).diff() == 0
    assert not any(
        result.verified.any() for result in verify_both(Wrapped(nn.Identity(), call), (EPS,))
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", BUILDERS)
def test_the_models_own_float32_scores_lie_within_the_rounding_bounds(kind):
    (model, network), images = random_network(kind), torch.stack([*map(image, range(20))])
    low, high = network.network.score_ranges(images)
    scores = model.scores(images).double()
    if network.last_function:
        scores = scores.log() if network.last_function == "softmax" else scores
        low, high, scores = low - high[:, :1], high - low[:, :1], scores - scores[:, :1]
    assert ((low <= scores) & (scores <= high)).all()
    assert (high - low).max() < 0.02
