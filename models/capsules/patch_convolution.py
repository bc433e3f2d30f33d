"""A convolution as one matrix product with its patches, to speed up training on a CPU.

torch's bfloat16 kernels are slow for layers of a few channels. With the batch as the last axis,
gathering the patches copies long runs of memory, and so costs less than the product.
"""

from typing import Any

import torch
from torch import Tensor, nn


class NarrowConvolution(nn.Conv2d):
    """A square convolution of stride 2 with few channels."""

    def __init__(self, inputs: int, outputs: int, kernel: int, padding: int) -> None:
        super().__init__(inputs, outputs, kernel, stride=2, padding=padding)
        self.margin = padding

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and maps.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(maps)
        assert self.bias is not None
        batch_last = maps.permute(1, 2, 3, 0).to(torch.get_autocast_dtype("cpu"))
        padded = nn.functional.pad(batch_last, [0, 0] + [self.margin] * 4)
        patches: Tensor = _Patches.apply(padded, self.kernel_size[0])
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        outputs = torch.addmm(self.bias[:, None], weight, patches.flatten(0, 2).flatten(1))
        # The primary capsules flatten the maps in the order H×W×C, which then needs no copy.
        outputs = outputs.view(-1, *patches.shape[3:]).permute(1, 2, 0, 3).contiguous()
        return outputs.permute(3, 2, 0, 1)


class _Patches(torch.autograd.Function):
    """A copy of `_windows`. The backward pass of torch's own `unfold` is several times slower."""

    @staticmethod
    def forward(context: Any, maps: Tensor, kernel: int) -> Tensor:
        context.shape = maps.shape
        return _windows(maps, kernel).contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(context.shape)
        # The windows overlap, so each position of the kernel needs an addition of its own.
        for windows, gradients in zip(_windows(total, len(gradient)), gradient, strict=True):
            for window, part in zip(windows, gradients, strict=True):
                window.add_(part)
        return total, None


def _windows(maps: Tensor, kernel: int) -> Tensor:
    """View C×H×W×N maps as K×K×C×h×w×N windows of side K, at a stride of 2."""
    return maps.unfold(1, kernel, 2).unfold(2, kernel, 2).permute(4, 5, 0, 1, 2, 3)
