"""Branch and bound against enumeration, and its bounds against the points of a subdomain."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from harness.protocol.threats import make_threat
from harness.verification.bounds.crown import Crown
from harness.verification.bounds.regions import input_region
from harness.verification.branching import pool
from harness.verification.branching.beta_crown import BetaCrown, Subdomains, sound_bounds
from harness.verification.branching.leaves import solve_leaf
from harness.verification.branching.matrix import Matrix
from harness.verification.branching.reduced import Objectives
from harness.verification.branching.reducing import Reducer
from harness.verification.branching.search import Search
from tests.verification.networks import BUILDERS, SHAPE, checked, image, random_network

RELU_KINDS = [kind for kind in BUILDERS if kind != "smooth"]
ONE = torch.tensor([1])


def reduced(network, centre, eps):
    crown = Crown(network, input_region(make_threat("linf"), centre, eps), math.inf)
    return Reducer(crown, lambda: None)


def margins_at(network, images):
    scores = network.scores(images)
    return scores[:, 0] - scores[:, 1]


def stays_above(network, reducer, level):
    """Return the search's verdict on whether the margin of class 0 over class 1 exceeds a level."""
    weights, constants = reducer.margins(0, ONE.to(reducer.network.bias.device))
    search = Search(
        reducer.network,
        Objectives(weights, constants - level),
        lambda point: bool(margins_at(network, reducer.image(point)) < level),
    )
    while not (search.is_verified or search.is_broken):
        assert search.subdomains_bounded < 20_000
        search.advance()
    return search.is_verified


def perceptron(seed, powers=(0, 0)):
    """Return a small network, and its least margin by a linear program for each ReLU pattern."""
    torch.manual_seed(seed)
    layers = [nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 2)]
    for layer in layers:
        layer.requires_grad_(False).weight.normal_(std=2)
    layers[0].bias.data = -layers[0].weight.sum(1) / 2
    (w1, b1), (w2, b2), (w3, b3) = ([p.double().numpy() for p in x.parameters()] for x in layers)
    least = math.inf
    for pattern in map(np.array, itertools.product([0, 1], repeat=8)):
        slopes, shifts = (w2 * pattern[:5]) @ w1, (w2 * pattern[:5]) @ b1 + b2
        margin, signs = (w3[0] - w3[1]) * pattern[5:], 1 - 2 * pattern
        sides = signs[:, None] * np.vstack([w1, slopes]), -signs * np.concatenate([b1, shifts])
        if (found := optimize.linprog(margin @ slopes, *sides, bounds=(0.1, 0.9))).success:
            least = min(least, found.fun + margin @ shifts + b3[0] - b3[1])
    for layer, following in itertools.pairwise(layers):
        scales = 10 ** torch.empty(len(layer.bias)).uniform_(*powers)
        layer.weight *= scales[:, None]
        layer.bias *= scales
        following.weight /= scales
    model = nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    return checked(model, torch.full((1, 1, 1, 3), 0.5))[1].network, least


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_verdict_is_that_of_enumerating_all_patterns_of_the_relus(seed):
    network, least = perceptron(seed, powers=(-8, 8) if seed % 2 else (0, 0))
    reducer = reduced(network, torch.full((1, 1, 3), 0.5), 0.4)
    assert reducer.network.relus >= 5
    assert stays_above(network, reducer, least - 0.002)
    assert not stays_above(network, reducer, least + 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", RELU_KINDS)
def test_with_every_covered_layer_the_verdict_is_that_of_a_fine_grid(kind, seed):
    """Two pixels span a plane of images, so that a grid finds the least margin."""
    torch.manual_seed(seed)
    plane = nn.Linear(2, math.prod(SHAPE))
    plane.weight.data *= 100 if kind == "mlp" else 1
    plane.bias.data = image(seed).flatten() - plane.weight.data.sum(1) / 2
    model = nn.Sequential(nn.Flatten(), plane, nn.Unflatten(1, SHAPE), BUILDERS[kind]()).eval()
    centre, eps = torch.full((1, 1, 2), 0.5), 0.05
    network = checked(model, centre[None])[1].network
    grid = torch.cartesian_prod(*[0.5 + torch.linspace(-eps, eps, 41)] * 2)
    margins = margins_at(network, grid.view(-1, 1, 1, 2)).view(41, 41)
    between_points = max(margins.diff(dim=axis).abs().max() for axis in (0, 1))
    reducer = reduced(network, centre, eps)
    assert reducer.network.relus >= 4
    assert stays_above(network, reducer, float(margins.min() - between_points) - 2e-4)
    assert not stays_above(network, reducer, float(margins.min()) + 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("eps", [0.01, 0.1])
@pytest.mark.parametrize("kind", RELU_KINDS)
def test_no_point_of_a_subdomain_is_below_its_bound_whatever_the_parameters(kind, eps):
    torch.manual_seed(0)
    full = random_network(kind)[1].network
    reducer = reduced(full, image(0), eps)
    network, count = reducer.network, 32
    margin = reducer.margins(0, ONE).select(torch.zeros(count, dtype=torch.long), torch.float64)
    # Half of the points are the corners at which the bounds are lowest.
    start = Subdomains.whole_region(network, count)
    x = -sound_bounds(network, margin, start)[1].sign()
    x[:, ::2] *= torch.rand(network.pixels, count // 2) * 3 - 1
    variables, y = network.forward(x.clamp_(-1, 1))
    values = margins_at(full, torch.cat([*map(reducer.image, x.T)]))
    reduced_values = (margin.weights * variables).sum(0) + margin.constants
    assert reduced_values.tolist() == pytest.approx(values.tolist(), abs=2e-3)
    assert ((network.lower <= y) & (y <= network.upper)).all()

    splits = (y.sign() * (torch.rand(y.shape) < torch.linspace(0, 1, count))).float()
    wild = Subdomains(splits, *(torch.randn(part.shape) * 2 for part in start[1:]))
    beta_crown = BetaCrown(network, Objectives._make(p.float() for p in margin), splits)
    optimised = beta_crown.optimise(start, 30, is_warm=False).subdomains
    at_the_points = optimised._replace(sigma=x)
    loose, tight, cut = (
        sound_bounds(network, margin, s)[0] for s in (wild, optimised, at_the_points)
    )
    assert (torch.stack([loose, tight, cut]) <= values).all()
    assert eps < 0.1 or (tight > sound_bounds(network, margin, start)[0]).float().mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_is_exact_at_its_corner_and_above_the_relu_at_all_others(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(5, 1), nn.ReLU(), nn.Linear(1, 2))
    model[1].bias.data = 0.05 * torch.randn(1) - model[1].weight.data.sum(1) / 2
    centre = torch.full((1, 1, 5), 0.5)
    network = reduced(checked(model, centre[None])[1].network, centre, 0.4).network
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 5).T.double()
    minus_relu = Objectives(-torch.eye(6).double()[:, [5] * 32], torch.zeros(32).double())
    subdomains = Subdomains.whole_region(network, 32)._replace(sigma=corners)
    bounds, on_pixels = sound_bounds(network, minus_relu, subdomains)
    lines = -(on_pixels.T @ corners + (bounds + on_pixels.abs().sum(0))[:, None])
    relu = network.forward(corners)[0][5]
    assert (lines >= relu).all()
    assert lines.diagonal().tolist() == pytest.approx(relu.tolist(), abs=1e-3)


@pytest.mark.slow
def test_the_linear_programs_of_all_leaves_give_the_least_margin():
    network, least = perceptron(0)
    reducer = reduced(network, torch.full((1, 1, 3), 0.5), 0.4)
    weights, constants = reducer.margins(0, ONE)
    root = Subdomains.whole_region(reducer.network, 1)
    patterns = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * reducer.network.relus)
    for level, is_above in {least - 0.002: True, least + 0.002: False}.items():
        margin = Objectives(weights, constants - level)
        points = (
            solve_leaf(reducer.network, margin, root._replace(splits=s[:, None])) for s in patterns
        )
        found = [margins_at(network, reducer.image(x)) for x in points if x is not None]
        assert not found if is_above else min(found) < level


def test_the_pool_loses_no_subdomain_and_gives_the_lowest_first():
    torch.manual_seed(0)
    network = reduced(random_network("mlp")[1].network, image(0), 0.1).network
    store, waiting = pool.Pool(network), set()
    for numbers in torch.randperm(200).split(20):
        batch = Subdomains._make(
            0 * part + numbers for part in Subdomains.whole_region(network, 20)
        )
        store.add(pool.OpenSubdomains(batch, numbers, -numbers.float(), numbers.repeat(3, 1)))
        waiting |= set(numbers.tolist())
        taken = store.take(7)
        assert taken.margins.tolist() == sorted(waiting, reverse=True)[:7]
        assert all((part == taken.margins).all() for part in (*taken.subdomains, taken.candidates))
        waiting -= set(taken.margins.tolist())
    assert (len(store), store.lowest_bound) == (130, -max(waiting))


@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_a_matrix_gives_the_products_of_a_dense_one(density):
    torch.manual_seed(0)
    dense = torch.randn(9, 14).double() * (torch.rand(9, 14) < density)
    matrix, right, left = Matrix(dense.to_sparse()), torch.randn(14, 3), torch.randn(9, 3).double()
    torch.testing.assert_close(matrix.times(right), dense.float() @ right)
    torch.testing.assert_close(matrix.transposed_times(left), dense.T @ left)


@pytest.mark.slow
def test_the_search_makes_no_tensor_on_the_default_device():
    """With "meta" as the default, a tensor that would be left on the CPU of a GPU machine fails."""
    (network, least), centre = perceptron(0), torch.full((1, 1, 3), 0.5)
    wide, wide_centre = random_network("residual")[1].network, image(0)
    with torch.device("meta"):
        assert stays_above(network, reduced(network, centre, 0.4), least - 0.002)
        assert not stays_above(wide, reduced(wide, wide_centre, 0.02), 100)
