import pytest
import torch

import harness
from harness.core.registry import MODELS
from harness.models.capsules.kcn import KCN
from harness.models.capsules.layers import (
    Decoder,
    PrimaryCapsules,
    RoutedCapsules,
    margin_loss,
    squash,
)
from harness.models.capsules.patch_convolution import NarrowConvolution

GREY = harness.DatasetInfo("grey", (1, 28, 28), 10, (0.1,), (0.3,))
COLOUR = harness.DatasetInfo("colour", (3, 32, 32), 10, (0.5,) * 3, (0.25,) * 3)


def literal_squash(s):
    return s.norm() ** 2 / (1 + s.norm() ** 2) * s / s.norm()


def literal_routing(u, weight, iterations):
    """Procedure 1 of Sabour et al., for one image."""
    inputs, outputs = range(len(u)), range(len(weight))
    votes = [[weight[j, :, :, i] @ u[i] for j in outputs] for i in inputs]
    b = torch.zeros(len(u), len(weight), dtype=u.dtype)
    for _ in range(iterations):
        c = b.exp() / b.exp().sum(1, keepdim=True)
        v = [literal_squash(sum(c[i, j] * votes[i][j] for i in inputs)) for j in outputs]
        b = b + torch.stack([torch.stack([v[j] @ votes[i][j] for j in outputs]) for i in inputs])
    return torch.stack(v)


def test_squash_has_the_known_value_and_a_gradient_at_zero():
    assert squash(torch.tensor([3.0, 4.0])).tolist() == pytest.approx([0.5769, 0.7692], abs=1e-4)
    zero = torch.zeros(4, requires_grad=True)
    squash(zero).sum().backward()
    assert zero.grad.isfinite().all()


@pytest.mark.parametrize("iterations", [1, 2, 3])
@pytest.mark.parametrize(("output_size", "cache_floats"), [(4, 2**20), (7, 1), (7, 2**20)])
def test_routing_and_its_gradients_equal_the_literal_procedure(
    iterations, output_size, cache_floats, monkeypatch
):
    monkeypatch.setattr("harness.models.capsules.layers.CACHE_FLOATS", cache_floats)
    torch.manual_seed(0)
    layer = RoutedCapsules(6, 5, 3, output_size, iterations).double()
    u = torch.randn(2, 6, 5, dtype=torch.float64, requires_grad=True)
    ours = layer(u)
    literal = torch.stack([literal_routing(one, layer.weight, iterations) for one in u])
    torch.testing.assert_close(ours, literal)
    gradients = [torch.autograd.grad(v.sin().sum(), [u, layer.weight]) for v in (ours, literal)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("side", [4, 8])
def test_primary_capsules_are_a_squashed_convolution(side):
    layer, maps = PrimaryCapsules(3, kinds=2, size=5, kernel=4), torch.randn(2, 3, side, side)
    first = layer.convolution(maps)[1, 5:, 0, 0]
    torch.testing.assert_close(layer(maps)[1, 1], literal_squash(first))


@pytest.mark.parametrize(("kernel", "padding"), [(4, 3), (3, 1)])
def test_a_narrow_convolution_trains_in_bfloat16_as_a_plain_one_does(kernel, padding):
    def small_integers(*shape):  # These and their sums are exact in bfloat16.
        return torch.randint(-1, 2, shape).float()

    torch.manual_seed(0)
    layer = NarrowConvolution(3, 5, kernel, padding)
    for weight in layer.parameters():
        weight.data = small_integers(*weight.shape)
    maps = small_integers(2, 3, 7, 10).requires_grad_()
    plain = torch.conv2d(maps, layer.weight, layer.bias, stride=2, padding=padding)
    with torch.autocast("cpu", torch.bfloat16):
        ours = layer(maps)
    assert ours.stride(0) == 1
    assert torch.equal(ours.float(), plain)
    inputs, direction = [maps, *layer.parameters()], small_integers(*plain.shape)
    gradients = [torch.autograd.grad(y.float(), inputs, direction) for y in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_a_frozen_decoder_has_the_values_and_gradients_of_a_trainable_one():
    torch.manual_seed(0)
    decoder, capsules = Decoder(10, 16, (1, 28, 28)), torch.randn(5, 10, 16, requires_grad=True)
    results = []
    for is_trainable in (True, False):
        images = decoder.requires_grad_(is_trainable)(capsules, torch.arange(5))
        results.append((images, *torch.autograd.grad(images.square().sum(), capsules)))
    torch.testing.assert_close(*results)


def test_margin_loss_equals_its_equation():
    torch.manual_seed(0)
    lengths, labels = torch.rand(8, 5), torch.randint(5, (8,))
    literal = [
        sum(
            max(0, 0.9 - v) ** 2 if k == label else 0.5 * max(0, v - 0.1) ** 2
            for k, v in enumerate(row)
        )
        for row, label in zip(lengths.tolist(), labels.tolist(), strict=True)
    ]
    assert margin_loss(lengths, labels).tolist() == pytest.approx(literal, abs=1e-6)


def test_layer_sizes_are_the_papers():
    def size(name, info):
        return sum(p.numel() for p in MODELS.choose(name).entry.load()(info).parameters())

    def decoder(pixels):
        return 161 * 512 + 513 * 1024 + 1025 * pixels

    routing = 8 * 32 * 10 * 16
    assert size("capsnet", GREY) == 17 * 12 + 109 * 16 + 1025 * 256 + routing + decoder(784)
    assert size("capsnet", COLOUR) == 49 * 64 + 577 * 64 + 4097 * 256 + routing + decoder(3072)
    assert size("capsnet-sabour", GREY) == 8_215_568
    assert size("kcn", GREY) - size("kcn-gp", GREY) == decoder(784)


@pytest.mark.parametrize("name", ["capsnet", "kcn"])
def test_l2_is_the_error_of_the_predicted_class_reconstruction(name):
    torch.manual_seed(0)
    model, images = MODELS.choose(name).entry.load()(COLOUR).eval(), torch.rand(4, 3, 32, 32)
    prediction, capsules = model.predict(images), model.capsules(images)
    for index, winner in enumerate(prediction.logits.argmax(1)):
        masked = torch.zeros(10, 16)
        masked[winner] = capsules[index, winner]
        error = model.decoder.layers(masked.view(1, -1)) - (images[index] - 0.5) / 0.25
        torch.testing.assert_close(prediction.signals["l2"][index], error.square().mean())


@pytest.mark.parametrize("error", ["summed", "mean"])
def test_the_papers_loss_is_its_summed_elbo_plus_100_errors_also_once_stored(error):
    trained, loaded = (KCN(GREY, recipe="paper", error=error).eval() for _ in "12")
    trained.start_training(5000)
    images, labels = torch.rand(4, 1, 28, 28, requires_grad=True), torch.arange(4)
    capsules = trained.capsules(images)
    squares = (trained.decoder(capsules, labels) - (images - 0.1) / 0.3).square()
    elbo = 5000 * trained.head.negative_elbo(capsules, labels, 5000)
    literal = elbo + 100 * (squares.sum() / 4 if error == "summed" else squares.mean())
    torch.testing.assert_close(5000 * trained.training_loss(images, labels), literal)

    loaded.load_state_dict(trained.state_dict())
    torch.testing.assert_close(
        torch.autograd.grad(5000 * loaded.training_loss(images, labels), images),
        torch.autograd.grad(literal, images),
        atol=1e-3,
        rtol=1e-3,
    )
