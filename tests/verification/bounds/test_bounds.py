"""No point of a region may ever leave the bounds."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from torch import nn

from harness.protocol.threats import make_threat
from harness.verification.bounds.alpha_crown import optimise_margin_bounds
from harness.verification.bounds.coefficients import Coefficients
from harness.verification.bounds.crown import Crown
from harness.verification.bounds.regions import input_region
from harness.verification.bounds.relaxations import Relu, Tanh
from harness.verification.bounds.sdp_crown import Ball, binding_balls, substitute_in_ball
from harness.verification.graph.layers import Interval, LinearLayer
from tests.verification.networks import BUILDERS, checked, image, random_network

OTHER_CLASSES = torch.tensor([1, 2, 3])


def run_crown(network, centre, eps, norm="linf", deadline=math.inf):
    return Crown(network.network, input_region(make_threat(norm), centre, eps), deadline)


def attacked(network, centre, eps, norm):
    """Return random points on the region's edge, and PGD's iterates on a margin or a neuron."""
    threat, generator = make_threat(norm), torch.Generator().manual_seed(0)
    clean = centre.expand(12, -1, -1, -1)
    points = threat.project(clean + torch.randn(clean.shape, generator=generator), clean, eps)
    hidden = network.activations[-1].sources[0]
    neurons = torch.randint(hidden.shape.numel(), (6, 1), generator=generator)
    path = [points]
    for step in range(8):
        points = points.detach().requires_grad_()
        values = network.values(points)
        scores, inner = values[network.output][:6, 0], values[hidden][6:].flatten(1)
        gain = (scores[range(6), OTHER_CLASSES.repeat(2)] - scores[:, 0]).sum()
        gain = gain + (inner.gather(1, neurons)[:, 0] * torch.tensor([1, -1] * 3)).sum()
        move = threat.steepest(torch.autograd.grad(gain, points)[0], points.detach())
        path.append(points := threat.project(points.detach() + eps * 0.7**step * move, clean, eps))
    return torch.cat(path)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize(("seed", "size"), [(0, 0.003), (1, 0.02), (2, 0.3)])
def test_no_sampled_or_attacked_point_leaves_the_bounds(kind, norm, seed, size):
    network, centre = random_network(kind)[1], image(seed)
    eps = size * (8 if norm == "l2" else 1)
    bounds = run_crown(network, centre, eps, norm)
    plain = bounds.margin_bounds(0, OTHER_CLASSES)
    tight = optimise_margin_bounds(bounds, 0, OTHER_CLASSES, plain, float(plain.max()) + 1e-3, 3)
    balls = binding_balls(bounds)
    tight = optimise_margin_bounds(
        bounds, 0, OTHER_CLASSES, tight, float(tight.max()) + 1e-3, 3, balls
    )
    values = network.network.values(attacked(network.network, centre, eps, norm))
    for layer, (low, high) in bounds.intermediate_bounds.items():
        assert (low - 1e-9 <= values[layer.sources[0]]).all()
        assert (values[layer.sources[0]] <= high + 1e-9).all()
    for layer, (middle, radius) in balls.items():
        assert ((values[layer.sources[0]] - middle).flatten(1).norm(dim=1) <= radius).all()
    scores = values[network.network.output][:, 0]
    assert (plain <= tight).all()
    assert (tight - 1e-9 <= scores[:, :1] - scores[:, 1:]).all()


@pytest.mark.parametrize("kind", BUILDERS)
def test_at_a_tiny_budget_the_bounds_are_the_models_own_margins(kind):
    (model, network), centre = random_network(kind), image(1)
    scores = model.scores(centre[None])[0].double()
    scores = scores.log() if network.last_function == "softmax" else scores
    margins = run_crown(network, centre, 0).margin_bounds(0, OTHER_CLASSES)
    assert margins.tolist() == pytest.approx((scores[0] - scores[1:]).tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", BUILDERS)
def test_windows_give_what_whole_maps_do(kind):
    bounds = run_crown(random_network(kind)[1], image(2), 0.2, "l2")
    for layer in bounds.network.activations:
        C = bounds.neuron_coefficients(layer, torch.arange(0, 2 * layer.shape.numel(), 7))
        from_windows = bounds.lower_bound(layer.sources[0], C)
        torch.testing.assert_close(from_windows, bounds.lower_bound(layer.sources[0], C.to_dense()))


def test_a_perceptron_gets_the_bounds_of_the_equations_in_the_paper():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 20), nn.Linear(20, 15), nn.Linear(15, 4)]
    model = nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    centre, eps = torch.full((1, 2, 3), 0.5), 0.3
    weights = [(layer.weight.detach().double(), layer.bias.detach().double()) for layer in layers]

    def lower_bound(rows, depth):
        constant = 0
        for k in range(depth, -1, -1):
            rows, constant = rows @ weights[k][0], constant + rows @ weights[k][1]
            if k:
                identity = torch.eye(rows.shape[1]).double()
                low, high = lower_bound(identity, k - 1), -lower_bound(-identity, k - 1)
                is_unstable, is_active = (low < 0) & (high > 0), (low >= 0).double()
                over = torch.where(is_unstable, high / (high - low), is_active)
                under = torch.where(is_unstable, (high > -low).double(), is_active)
                constant = constant + rows.clamp(max=0) @ (-over * low * is_unstable)
                rows = rows.clamp(min=0) * under + rows.clamp(max=0) * over
        return 0.5 * rows.sum(1) - eps * rows.abs().sum(1) + constant

    expected = lower_bound(torch.eye(4).double()[:1] - torch.eye(4).double()[1:], 2)
    bounds = run_crown(checked(model, centre[None])[1], centre, eps)
    assert all(len(bounds.unstable_neurons(layer)) > 3 for layer in bounds.intermediate_bounds)
    margins = bounds.margin_bounds(0, OTHER_CLASSES)
    assert margins.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert (
        optimise_margin_bounds(bounds, 0, OTHER_CLASSES, margins, float(margins.max()) + 0.01, 5)
        > margins
    ).any()


@pytest.mark.parametrize("kind", [Relu, Tanh])
@given(low=st.floats(-25, 25), width=st.floats(0, 30), alpha=st.floats(0, 1))
def test_the_relaxation_encloses_the_activation_for_every_alpha(kind, low, width, alpha):
    layer, x = kind((), ()), torch.linspace(low, low + width, 400, dtype=torch.float64)
    lines = layer.relax(x[0], x[-1], x.new_tensor(alpha))
    under = lines.lower_slope * x + (lines.lower_intercept or 0)
    over = under + (lines.slope_difference or 0) * x + lines.intercept_difference
    assert (under <= layer.forward(x) + 1e-12).all()
    assert (layer.forward(x) <= over + 1e-12).all()


@given(seed=st.integers(0, 999), eps=st.sampled_from([0.05, 0.7, 1.5, 9]))
def test_the_minimum_in_an_l2_ball_within_the_pixel_range_is_what_scipy_finds(seed, eps):
    centre, scale = image(seed, (2, 2, 2)).double(), np.repeat([0.5, 2.0], 4)
    slopes = np.random.default_rng(seed).standard_normal(8)
    ball = input_region(make_threat("l2").in_units_of([0.5, 2.0]), centre, eps)
    start = centre.flatten().numpy()
    within = {"type": "ineq", "fun": lambda x: eps**2 - np.square((x - start) / scale).sum()}
    found = optimize.minimize(slopes.dot, start, bounds=[(0, 1)] * 8, constraints=within, tol=1e-9)
    rows = Coefficients(torch.from_numpy(slopes).view(1, 1, 2, 2, 2), ball.image.shape)
    assert found.fun - 1e-3 < ball.concretise(rows).item() < found.fun + 1e-6


def test_bounds_that_run_out_of_time_are_looser_and_still_hold(monkeypatch):
    network, centre = random_network("residual")[1], image(3)
    monkeypatch.setattr(network.network, "rows_per_pass", 4)
    hurried, full = (
        run_crown(network, centre, 0.02, deadline=deadline) for deadline in (0, math.inf)
    )
    assert hurried.timed_out
    assert not full.timed_out
    assert (hurried.margin_bounds(0, OTHER_CLASSES) < full.margin_bounds(0, OTHER_CLASSES)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", BUILDERS)
def test_each_linear_layers_lipschitz_constant_is_just_above_its_jacobians_norm(kind):
    for layer in random_network(kind)[1].network.layers:
        if isinstance(layer, LinearLayer) and len(layer.sources) == 1:
            shape = layer.sources[0].shape
            basis = torch.eye(shape.numel()).double().view(-1, *shape)
            jacobian = (layer.forward(basis) - layer.forward(0 * basis)).flatten(1)
            norm = float(torch.linalg.matrix_norm(jacobian, 2))
            assert norm - 1e-9 <= layer.lipschitz_constants[0] <= 1.6 * norm


@given(seed=st.integers(0, 999), log_tau=st.floats(0, 1), radius=st.floats(0.01, 3))
def test_the_lines_of_a_ball_hold_at_all_its_points(seed, log_tau, radius):
    torch.manual_seed(seed)
    shape = torch.Size([1, 3])
    centre, below, above, slopes = torch.rand(4, *shape).double()
    centre, A = centre - 0.5, Coefficients(torch.randn(1, *shape).double(), shape)
    bounds, ball = Interval(centre - below, centre + above), Ball(centre, torch.tensor(radius))
    lower_slope = Relu((), ()).relax(*bounds, slopes).lower_slope
    on_y, constant = substitute_in_ball(A, bounds, ball, lower_slope, torch.tensor([log_tau]))
    y = (centre + (2 * torch.randn(3000, 3)).renorm(2, 0, radius)).clamp(*bounds)
    assert (y @ on_y.values.flatten() + constant <= y.relu() @ A.values.flatten() + 1e-6).all()


def test_under_l2_the_bound_on_a_sum_of_relus_grows_with_the_root_of_their_number():
    """3 − Σ relu(xᵢ − ½) over 100 pixels is at least 3 − 10ε, where CROWN finds 3 − 55ε."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 2))
    model[1].weight.data, model[1].bias.data = torch.eye(100), torch.full([100], -0.5)
    model[3].weight.data, model[3].bias.data = (
        torch.eye(2)[1:].T.repeat(1, 100),
        torch.eye(2)[0] * 3,
    )
    centre, other = torch.full((1, 10, 10), 0.5), torch.tensor([1])
    bounds = run_crown(checked(model, centre[None])[1], centre, 0.2, "l2")
    plain = bounds.margin_bounds(0, other)
    tight = optimise_margin_bounds(bounds, 0, other, plain, 0.99, 10, binding_balls(bounds))
    assert plain.item() == pytest.approx(-8, abs=0.01)
    assert 0.95 < tight.item() < 1
