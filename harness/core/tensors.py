"""Arithmetic on batches of images, with one value for each image."""

from typing import Any

import torch
from torch import Tensor


def per_image(values: Tensor | float) -> Tensor | float:
    """Reshape N values so that they broadcast with N×C×H×W images. A float stays as it is."""
    return values.view(-1, 1, 1, 1) if isinstance(values, Tensor) else values


def pick(mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Return whole images from `chosen` where `mask` is true, and from `otherwise` elsewhere."""
    return torch.where(mask.view(-1, 1, 1, 1), chosen, otherwise)


def unit_length(vectors: Tensor) -> Tensor:
    """Scale each image to an ℓ2 length of 1. An image of zeros stays zero."""
    # Dividing by the largest entry first keeps the squares of a tiny gradient from vanishing.
    vectors = vectors / vectors.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
    return vectors / vectors.square().sum((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def movable(step: Tensor, images: Tensor) -> Tensor:
    """Return the step, with zeros where it would push a pixel at 0 or 1 out of range."""
    return step * torch.where(step > 0, images < 1, images > 0)


def to_numpy(values: Any) -> Any:
    """Return a tensor as an array of its own, and anything else as it is."""
    return values.detach().cpu().numpy().copy() if isinstance(values, Tensor) else values


def is_packed_by_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.")
