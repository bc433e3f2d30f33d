"""The colour of each class in the drawings of masks and boxes."""

import math

import torch
from torch import Tensor

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
"""Hues that are this far apart never repeat, and keep neighbouring classes distinct."""


def class_colours(classes: Tensor) -> Tensor:
    """Return red, green and blue in [0, 1] along a new last axis."""
    hues = classes[..., None] * _GOLDEN_ANGLE + torch.arange(2, 5) * 2 * math.pi / 3
    brightness = 1 - 0.2 * (classes[..., None] % 3)
    colours: Tensor = brightness * (0.55 + 0.45 * hues.cos())
    return colours
