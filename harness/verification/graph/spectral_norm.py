"""An upper bound on the spectral norm of a convolution.

A convolution with zero padding is part of a circular one on a larger grid, whose singular values
are those of one small matrix for each frequency (Sedghi, Gupta and Long, 2019,
https://arxiv.org/abs/1805.10408). A stride is removed by treating each phase as a channel.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def convolution_norm(
    weight: Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    outputs: Sequence[int],
) -> float:
    """Return the bound, for a convolution whose output has the height and width `outputs`."""
    spans = [(side - 1) * step + 1 for side, step in zip(weight.shape[2:], dilation, strict=True)]
    height, width = (math.ceil(span / step) for span, step in zip(spans, stride, strict=True))
    kernel = weight.new_zeros(*weight.shape[:2], height * stride[0], width * stride[1])
    kernel[..., : spans[0] : dilation[0], : spans[1] : dilation[1]] = weight
    phases = kernel.view(groups, len(weight) // groups, -1, height, stride[0], width, stride[1])
    phases = phases.permute(0, 1, 2, 4, 6, 3, 5).flatten(2, 4)
    grid = [
        1 if side == 1 else count + side - 1
        for count, side in zip(outputs, (height, width), strict=True)
    ]
    spectrum = torch.fft.rfft2(phases, grid).permute(3, 4, 0, 1, 2)
    return float(torch.linalg.matrix_norm(spectrum, 2).max())
