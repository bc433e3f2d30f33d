"""A convolution of stride 2 as one matrix product for each row of its kernel.

In bfloat16 on a CPU, torch's own backward pass for CapsNet's 9×9 kernel is several times slower.
"""

from typing import Any

import torch
from torch import Tensor


def convolve_by_rows(maps: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(stride=2)` with channels last: N×H×W×C maps and an O×K×K×C weight give N×h×w×O."""
    outputs: Tensor = _ByRows.apply(maps, weight)
    return outputs


def _under(strips: Tensor, row: int, height: int) -> Tensor:
    """A view of the pixels that one row of the kernel meets, as a (h·N·w)×(K·C) matrix."""
    return strips[row % 2, row // 2 : row // 2 + height].flatten(0, 2)


class _ByRows(torch.autograd.Function):
    """Works in the maps' precision, and sums the rows in the weight's."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        kernel = weight.shape[1]
        height, width = ((side - kernel) // 2 + 1 for side in maps.shape[1:3])
        windows = maps.unfold(2, kernel, 2).permute(1, 0, 2, 4, 3).flatten(3)  # H×N×w×(K·C)
        # With even and odd image rows apart, each kernel row meets one block of memory.
        strips = maps.new_empty(2, height + kernel // 2, *windows.shape[1:])
        for parity in (0, 1):
            used = windows[parity : 2 * (height - 1) + kernel : 2]
            strips[parity, : len(used)] = used
        rows = [row.flatten(1).to(maps.dtype) for row in weight.unbind(1)]
        context.save_for_backward(strips, *rows)
        context.maps_shape = maps.shape
        total = weight.new_zeros(height * len(maps) * width, len(weight))
        for index, row in enumerate(rows):
            total += _under(strips, index, height) @ row.T
        return total.view(height, len(maps), width, -1).transpose(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        strips, *rows = context.saved_tensors
        kernel, channels = len(rows), context.maps_shape[3]
        _, height, width, outputs = gradient.shape
        flat = gradient.transpose(0, 1).flatten(0, 2).to(strips.dtype)
        for_weight = gradient.new_empty(outputs, kernel, kernel * channels)
        for_strips = torch.zeros_like(strips)
        transposed = flat.T.contiguous()
        for index, row in enumerate(rows):
            for_weight[:, index] = transposed @ _under(strips, index, height)
            _under(for_strips, index, height).addmm_(flat, row)
        for_maps = strips.new_zeros(context.maps_shape)
        for parity in (0, 1):
            used = for_maps[:, parity : 2 * (height - 1) + kernel : 2].transpose(0, 1)
            for column in range(width):
                window = used[:, :, 2 * column : 2 * column + kernel].flatten(2)
                window += for_strips[parity, : len(used), :, column]
        return for_maps, for_weight.unflatten(2, (kernel, channels))
