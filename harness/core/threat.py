"""The threat model: how the size of a perturbation is measured."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_BELOW_ONE = 1 - 1e-7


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


@cache
def _channel_scale(scale: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(scale, device=device).view(-1, 1, 1)


@dataclass(frozen=True)
class Threat:
    """An ℓ∞ or ℓ2 ball inside [0, 1]. One unit of ε is `scale` pixel units in each channel."""

    norm: str = "linf"
    scale: tuple[float, ...] = (1.0,)

    def to_pixels(self, delta: Tensor) -> Tensor:
        return delta if self.scale == (1.0,) else delta * _channel_scale(self.scale, delta.device)

    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation, in units of ε."""
        if self.scale != (1.0,):
            delta = delta / _channel_scale(self.scale, delta.device)
        flat = delta.flatten(1)
        if self.norm == "linf":  # two reductions are faster than writing out the absolute values
            return flat.amax(1).maximum(-flat.amin(1))
        return flat.square().sum(1).sqrt()

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        """The step of size 1 that raises a loss with this gradient most, from the images `at`."""
        if self.norm == "linf":
            return self.to_pixels(gradient.sign())
        if at is not None:  # an ℓ2 step would waste length on pixels that are at 0 or 1 already
            gradient = movable(gradient, at)
        return self.to_pixels(unit_length(self.to_pixels(gradient)))

    def random_step(self, uniform: Tensor) -> Tensor:
        """From noise in [−1, 1], a point in the ℓ∞ ball or on the ℓ2 sphere of size 1."""
        if self.norm == "linf":
            return self.to_pixels(uniform)
        # Gaussian noise moves a few pixels far. Uniform noise of the same length can stay under
        # the thresholds of a model trained against ℓ∞ in every pixel, where it has no effect.
        return self.to_pixels(unit_length(uniform.clamp(-_BELOW_ONE, _BELOW_ONE).erfinv()))

    def project(self, images: Tensor, clean: Tensor, eps: Tensor | float) -> Tensor:
        """Bring `images` within `eps` of `clean`, and within [0, 1]."""
        if self.norm == "linf":
            reach = _channel_scale(self.scale, clean.device) * per_image(eps)
            return images.clamp(clean - reach, clean + reach).clamp_(0, 1)
        delta = images.clamp(0, 1) - clean
        shrink = (eps / self.size(delta).clamp_min(1e-12)).clamp_max(1)
        return (clean + delta * per_image(shrink)).clamp_(0, 1)

    def diameter(self, images: Tensor) -> float:
        """A budget that reaches every possible image."""
        return float(self.size(torch.ones_like(images[:1])).item())
