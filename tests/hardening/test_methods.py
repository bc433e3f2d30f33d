"""The parts of the training methods, each against a transcription or another implementation."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.core.errors import NotCovered
from harness.hardening.adversary import Adversary
from harness.hardening.interval_bounds import worst_logits
from harness.hardening.losses import RobustLoss
from harness.hardening.optimiser import Muon, make_optimisers
from harness.threats.linf import Linf
from tests.hardening.conftest import small_network, trained_network
from tests.support import Wrapped, digits, first, task_for

IMAGES, LABELS = (torch.as_tensor(part) for part in first(digits()["test"], 16))
IMAGES = IMAGES.float()


def bounds(network, eps, images=IMAGES, labels=LABELS):
    return worst_logits(task_for(network, (images, labels)).model, Linf(), images, labels, eps)


def test_interval_bounds_and_their_gradients_are_the_papers():
    network = trained_network()
    lower, upper = (IMAGES - 0.02).clamp(0, 1), (IMAGES + 0.02).clamp(0, 1)
    for layer in network[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            apply = functional.linear if layer.weight.ndim == 2 else functional.conv2d
            stride = () if layer.weight.ndim == 2 else (2,)
            plus, minus = layer.weight.clamp(min=0), layer.weight.clamp(max=0)
            lower, upper = (
                apply(a, plus, layer.bias, *stride) + apply(b, minus, None, *stride)
                for a, b in ((lower, upper), (upper, lower))
            )
        else:
            lower, upper = layer(lower), layer(upper)
    weight = network[-1].weight - network[-1].weight[LABELS, None]
    bias = network[-1].bias - network[-1].bias[LABELS, None]
    expected = (weight * torch.where(weight > 0, upper[:, None], lower[:, None])).sum(2) + bias
    found = bounds(network, 0.02)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(x.sum(), network[0].weight)[0] for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


class Mixed(nn.Module):
    """A network with the other covered operations, for images of four pixels."""

    def __init__(self, outputs, ending):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4)
        self.norm.weight.data = torch.tensor([1.0, -2.0, 0.5, -1.0])
        self.head, self.ending = nn.Linear(16, outputs), ending

    def forward(self, images):
        maps = self.norm(self.convolution(1 - (images - 0.5) / 0.2))
        maps += functional.relu(maps * -2, inplace=True)
        features = functional.max_pool2d(maps, 2, 1).tanh().view(maps.size(0), -1)
        return self.ending(self.head(functional.dropout(features, training=False)))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [(3, nn.Identity()), (3, nn.LogSoftmax(1)), (3, lambda z: -2 * z), (1, nn.Identity())],
)
def test_interval_bounds_hold_on_a_grid_and_are_exact_at_a_point(outputs, ending):
    torch.manual_seed(0)
    network, images, labels = (
        Mixed(outputs, ending).eval(),
        torch.rand(6, 1, 2, 2),
        torch.arange(6) % 2,
    )
    model = task_for(network, (images, labels)).model

    def margins(points):
        logits = model.logits(points)
        return logits - logits.gather(1, labels[:, None])

    torch.testing.assert_close(bounds(network, 0, images, labels), margins(images))
    steps = (
        torch.tensor(step).view(1, 2, 2) for step in itertools.product([-0.05, 0.0, 0.05], repeat=4)
    )
    reached = torch.stack([margins((images + step).clamp(0, 1)) for step in steps]).amax(0)
    assert (bounds(network, 0.05, images, labels) >= reached - 1e-5).all()


def test_interval_bounds_refuse_an_operation_that_they_do_not_know():
    with pytest.raises(NotCovered, match="sin"):
        bounds(Wrapped(small_network(), lambda net, x: net(x.sin())), 0.1)


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (8, 5, 2, 2)])
def test_muon_steps_as_torchs_does_on_the_flattened_weight(shape):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(shape))
    theirs, start = nn.Parameter(ours.detach().flatten(1).clone()), ours.detach().clone()
    optimisers = [
        Muon([ours], 0.1, torch.float32),
        torch.optim.Muon([theirs], 0.05, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    optimisers[0].param_groups[0]["lr"] = 0.05
    for _ in range(5):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    # torch's works in bfloat16.
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (ours - start).norm()


def test_every_parameter_has_exactly_one_optimiser():
    network = small_network(batch_norm=True)
    adam, muon = make_optimisers(network, [*network.parameters()], 0.1, bfloat16=False)
    by_adam = [weight for group in adam.param_groups for weight in group["params"]]
    assert [*map(id, muon.param_groups[0]["params"])] == [id(network[4].weight)]
    assert sorted(map(id, [*by_adam, network[4].weight])) == sorted(map(id, network.parameters()))


class Plain:
    """A trainee that only calls its network."""

    has_own_loss, eval_model = False, None

    def __init__(self, network):
        self.attacked_logits = self.training_logits = network


def test_the_trades_loss_is_the_papers():
    network, eps = trained_network(), 0.1
    torch.manual_seed(0)
    loss = RobustLoss(Plain(network), [Adversary(Linf(), eps)], "trades", 4, budget_share=1)
    found = loss(IMAGES, LABELS)

    def divergence(x):
        clean = network(IMAGES).softmax(1)
        return functional.kl_div(network(x).log_softmax(1), clean, reduction="batchmean")

    torch.manual_seed(0)
    low, high = (IMAGES - eps).clamp_min(0), (IMAGES + eps).clamp_max(1)
    x = (IMAGES + eps * (2 * torch.rand_like(IMAGES) - 1)).clamp(low, high)
    for _ in range(4):
        (gradient,) = torch.autograd.grad(divergence(x.requires_grad_()), x)
        x = (x.detach() + eps / 2 * gradient.sign()).clamp(low, high)
    expected = functional.cross_entropy(network(IMAGES), LABELS) + 6 * divergence(x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_the_adversarial_loss_has_the_gradient_of_generalised_cross_entropy():
    network, q = trained_network(), 0.25
    loss = RobustLoss(
        Plain(network), [Adversary(Linf(), 0)], "pgd", 1, budget_share=1, progress=0.5
    )
    p = network(IMAGES).softmax(1)[range(len(LABELS)), LABELS.roll(1)]
    ours, theirs = (
        functional.normalize(torch.autograd.grad(value, network[0].weight)[0].flatten(), dim=0)
        for value in (loss(IMAGES, LABELS.roll(1)), ((1 - p**q) / q).sum())
    )
    torch.testing.assert_close(ours, theirs)
