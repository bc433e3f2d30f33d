"""Certificates on a simulated GPU and on a real one."""

import copy

import pytest
import torch

from tests.simulated_gpu import DEVICES, using
from tests.support import counts, digits, first, measure
from tests.verification.branching.test_search import perceptron, reduced, stays_above
from tests.verification.networks import image, random_network
from tests.verification.test_runs import certified, small_network

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]


@pytest.mark.parametrize("seed", range(3))
def test_the_search_gives_the_verdict_of_enumeration(seed, device):
    network, least = perceptron(seed)
    with using(device):
        network.move_to(torch.device(device))
        reducer = reduced(network, torch.full((1, 1, 3), 0.5, device=device), 0.4)
        assert stays_above(network, reducer, least - 0.002)
        assert not stays_above(network, reducer, least + 0.002)


@pytest.mark.parametrize("kind", ["pooling", "residual", "rearranging"])
def test_every_kind_of_layer_is_reduced_to_the_cpus_bounds(kind, device):
    network, centre = copy.deepcopy(random_network(kind)[1].network), image(0)
    expected = reduced(network, centre, 0.02).network.lower
    with using(device):
        network.move_to(torch.device(device))
        reducer = reduced(network, centre.to(device), 0.02)
        torch.testing.assert_close(reducer.network.lower.cpu(), expected, atol=1e-3, rtol=1e-3)
        assert not stays_above(network, reducer, 100)


def test_a_run_of_the_solver_settles_every_image_as_on_the_cpu(device):
    model, data = small_network(), first(digits(6)["test"], 12)
    options = {"attacks": "noise", "eps": 0.07, "certify": "solver:seconds=600"}
    on_cpu = measure(model, data, device="cpu", **options)
    with using(device):
        results = measure(model, data, device=device, save_adversarial=True, **options)
    assert certified(results, "solver") == counts(results) == counts(on_cpu)
    assert certified(results) < counts(results) < counts(results, "noise")
