"""Layers with fixed weights, computed in ways that a CPU runs faster than torch's defaults."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MOST_STRIDED_CHANNELS = 32
"""With a stride and more input channels, torch's own backward pass was faster when we measured."""
FEWEST_LINEAR_WEIGHTS = 10_000
"""With fewer weights than this, torch's own linear layer was the faster in our measurements."""
_FEWEST_BLOCK_VALUES = 12
"""A block of pixels holds at least this many values, which fills most of a kernel's 16 channels."""


class AffineLayer:
    """An affine function, whose gradient with respect to its input needs only the input's shape."""

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return self.forward(inputs)
        result: Tensor = _WithInputGradient.apply(inputs, self)
        return result

    def forward(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class _WithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: AffineLayer) -> Tensor:
        context.layer, context.shape = layer, inputs.shape
        # Autograd would forbid an in-place ReLU after this if the result were a view.
        return layer.forward(inputs).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.input_gradient(gradient, context.shape), None


@dataclass
class RoundedAfterwards(AffineLayer):
    """A layer that computes in float32, rounds its output, and takes gradients in bfloat16."""

    exact: AffineLayer
    rounded: AffineLayer
    """The same layer in bfloat16."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.exact.forward(inputs).bfloat16()

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self.rounded.input_gradient(gradient, shape).float()


class OneDnnLinear(AffineLayer):
    """A linear layer through oneDNN. Torch's default, MKL, has half the speed on AMD processors."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.transposed, self.bias = weight.contiguous(), weight.T.contiguous(), bias

    def forward(self, inputs: Tensor) -> Tensor:
        return _onednn_linear(inputs, self.weight, self.bias)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return _onednn_linear(gradient, self.transposed, None)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class SubPixelConvolution(AffineLayer):
    """`conv2d` with a square kernel, one stride and one padding, and no groups or dilation.

    The gradient of a convolution's input is a transposed convolution. A CPU's kernels work on 16
    channels at a time, so for an image of one or three channels most of their work is wasted. Here
    the gradient is computed in blocks of b × b pixels, with each pixel of a block as a channel of
    its own. That is the sub-pixel convolution of Shi et al. (2016),
    https://arxiv.org/abs/1609.07009. With many channels and a stride of 1, b is 1.

    Along one axis, with the stride s, the padded input has the gradient x[j] = Σ_u g[u] w[j − s u].
    Write j = b t + r for the pixel r of the block t, and u = (b / s) t + d. Then
    x[b t + r] = Σ_d g[(b / s) t + d] w[r − s d], which convolves g with a stride of b / s.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        outputs, inputs, side, _ = weight.shape
        self.block = stride * math.ceil(math.sqrt(_FEWEST_BLOCK_VALUES / inputs) / stride)
        self.step = self.block // stride
        self.reach = (side - 1) // stride  # d runs from −reach to step − 1.
        r = torch.arange(self.block, device=weight.device)
        d = torch.arange(-self.reach, self.step, device=weight.device)
        taps = r[:, None] - stride * d
        taps = taps.where((taps >= 0) & (taps < side), side)  # The padded kernel is zero at `side`.
        gathered = functional.pad(weight, (0, 1, 0, 1))[:, :, taps][..., taps]
        # The axes (output, input, r, d, r, d) become (r, r, input) × output × d × d.
        kernel = gathered.permute(2, 4, 1, 0, 3, 5).reshape(-1, outputs, len(d), len(d))

        # The first blocks are left out if they lie wholly in the input's padding.
        skipped = min(padding // self.block, self.reach // self.step)
        self.first_pixel = padding - skipped * self.block
        self.gradient_padding = self.reach - skipped * self.step
        self._convolve = _OneDnnConvolution(weight, bias, stride, padding)
        self._convolve_gradient = _OneDnnConvolution(kernel, None, self.step, self.gradient_padding)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._convolve(inputs)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        block, start, (height, width) = self.block, self.first_pixel, shape[2:]

        def missing(pixels: int, outputs: int) -> int:
            """Return how many more zeros the last block needs, to reach the input's far edge."""
            needed = self.step * math.ceil((start + pixels) / block) + self.reach
            return max(needed - outputs - 2 * self.gradient_padding, 0)

        below, right = missing(height, gradient.shape[2]), missing(width, gradient.shape[3])
        if below or right:
            gradient = functional.pad(gradient, (0, right, 0, below))
        blocks = self._convolve_gradient(gradient)
        count, _, rows, columns = blocks.shape
        pixels = blocks.permute(0, 2, 3, 1).reshape(count, rows, columns, block, -1).transpose(2, 3)
        padded = pixels.reshape(count, rows * block, columns * block, -1).permute(0, 3, 1, 2)
        return padded[:, :, start : start + height, start : start + width]


class _OneDnnConvolution:
    """`conv2d` that keeps its weights in oneDNN's layout, where torch lays them out in every call.

    The layout depends on the input's shape, and one for another shape can be ten times as slow.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias
        self.options = [padding] * 2, [stride] * 2, [1, 1], 1
        self._shape, self._laid_out = torch.Size(), self.weight

    def __call__(self, inputs: Tensor) -> Tensor:
        onednn, options = torch.ops.mkldnn, self.options
        if inputs.shape != self._shape:
            self._laid_out = onednn._reorder_convolution_weight(self.weight, *options, inputs.shape)
            self._shape = inputs.shape
        result: Tensor = onednn._convolution_pointwise(
            inputs, self._laid_out, self.bias, *options, "none", [], ""
        )
        return result
