"""The faster kernels give the logits and gradients that torch gives for the model's own code."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.engine.fast_copy.cpu_layers import OneDnnLinear, SubPixelConvolution
from harness.engine.fast_copy.kernels import FastKernels
from harness.engine.fast_copy.tracing import trace_layers


def value_and_gradient(function, inputs):
    inputs = inputs.clone().requires_grad_()
    value = function(inputs)
    weights = torch.arange(value.numel()).view_as(value).cos()
    return value.detach(), torch.autograd.grad((value * weights).sum(), inputs)[0]


def test_the_sub_pixel_gradient_is_torchs_for_any_kernel_stride_padding_and_size():
    random = np.random.default_rng(0)
    for _ in range(200):
        channels, side, stride, padding = random.integers([1, 1, 1, 0], [14, 8, 5, 5]).tolist()
        height, width = random.integers(side, 20, 2).tolist()
        images = torch.rand(2, channels, height, width)
        layer = nn.Conv2d(channels, 3, side, stride, padding).requires_grad_(False)
        ours = SubPixelConvolution(layer.weight, layer.bias, stride, padding)
        torch.testing.assert_close(
            value_and_gradient(ours, images), value_and_gradient(layer, images)
        )


@pytest.mark.parametrize("shape", [(30,), (4, 30), (2, 5, 30)])
def test_the_onednn_linear_layer_is_torchs_whatever_the_layout_of_its_input(shape):
    layer = nn.Linear(30, 7).requires_grad_(False)
    inputs = torch.rand(shape[::-1]).permute(*reversed(range(len(shape))))
    ours = OneDnnLinear(layer.weight, layer.bias)
    torch.testing.assert_close(value_and_gradient(ours, inputs), value_and_gradient(layer, inputs))


class Network(nn.Module):
    """Layers that `body` may use in any way, before a head that flattens by `view`."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        self.stem, self.conv = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.unusual = nn.Conv2d(8, 8, (3, 1), padding="same", dilation=2, groups=2)
        self.depthwise = nn.Conv2d(8, 8, 3, 2, 4, groups=8)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8 * 6 * 6, 40)
        for values in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            values.data.uniform_(0.5, 2)
        self.eval().requires_grad_(False)

    def forward(self, images):
        features = self.body(self, self.stem(images).relu_())
        return self.head(features.view(len(images), -1))


def read_twice(net, x):
    x = net.conv(x)
    return net.norm(x) + x


def attention(x, **options):
    return functional.scaled_dot_product_attention(x, x.flip(2), x.flip(3), **options).contiguous()


BODIES = {
    "residual block": (lambda net, x: net.norm(net.conv(x)).add_(x).relu_(), 1),
    "grouped and dilated": (lambda net, x: net.norm(net.unusual(x)), 1),
    "strided depthwise": (lambda net, x: net.norm(net.depthwise(x)), 1),
    "output read twice": (read_twice, 0),
    "changed in place": (lambda net, x: net.norm(net.conv(x).relu_()), 0),
    "shared norm": (lambda net, x: net.norm(net.conv(net.norm(x))), 0),
    "shared weights": (lambda net, x: net.norm(net.conv(net.conv(x))), 0),
    "computed weights": (
        lambda net, x: net.norm(functional.conv2d(x, 2 * net.conv.weight, padding=1)),
        0,
    ),
    "attention": (lambda _, x: attention(4 * x), 0),
    "scaled attention": (lambda _, x: attention(x, scale=9.0), 0),
    "causal attention": (lambda _, x: attention(x, is_causal=True), 0),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_copy_agrees_and_folds_only_a_norm_that_alone_reads_a_convolution(name):
    body, folded = BODIES[name]
    network, images = Network(body), torch.rand(5, 3, 12, 12)
    layers = trace_layers(network, images[:2])
    assert sum(layer.norm is not None for layer in layers) == folded
    expected = value_and_gradient(network, images)
    exact = value_and_gradient(FastKernels(network, layers, torch.float32), images)
    torch.testing.assert_close(exact, expected)
    rounded = value_and_gradient(FastKernels(network, layers, torch.bfloat16), images)
    for ours, theirs in zip(rounded, expected, strict=True):
        assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.06


def test_bfloat16_rounds_neither_the_pixels_nor_the_logits():
    first, last = nn.Linear(2, 1, bias=False), nn.Linear(1, 1)
    network = nn.Sequential(first, last).requires_grad_(False)
    first.weight[:], last.weight[:], last.bias[:] = torch.tensor([1.0, -1.0]), 1, 1
    images = torch.tensor([[0.5 + 2**-12, 0.5]])
    copy = FastKernels(network, trace_layers(network, images), torch.bfloat16)
    assert copy(images).item() == 1 + 2**-12
