"""Arithmetic on batches of images, with one value for each image."""

import torch
from torch import Tensor


def per_image(values: Tensor | float) -> Tensor | float:
    """N values, shaped to multiply N×C×H×W images."""
    return values.view(-1, 1, 1, 1) if isinstance(values, Tensor) else values


def pick(mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Whole images from `chosen` where `mask` holds, and from `otherwise` elsewhere."""
    return torch.where(mask.view(-1, 1, 1, 1), chosen, otherwise)


def unit_length(vectors: Tensor) -> Tensor:
    """Each image scaled to ℓ2 length 1. Zero stays zero."""
    # Dividing by the largest entry first keeps the squares of a tiny gradient from vanishing.
    vectors = vectors / vectors.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
    return vectors / vectors.square().sum((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def movable(step: Tensor, images: Tensor) -> Tensor:
    """The step, without the pixels that are at 0 or 1 already and that it would push further."""
    return step * torch.where(step > 0, images < 1, images > 0)


def is_packed_by_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.")
