"""The contract of a threat model: what an attacker may do to an image within a budget ε."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from harness.core.errors import InputError, ModelError
from harness.core.info import DatasetInfo
from harness.core.tensors import pick


class Legal(NamedTuple):
    """What a threat model made of a proposal. Each member has a row for each image."""

    images: Tensor
    size: Tensor
    """How much of the budget each image uses."""
    repaired: Tensor
    """Whether the proposal broke the rules, and had to be changed."""


class Threat:
    """Subclass this and define `realize`. The other members describe it to plans and reports."""

    name: str = ""
    """The name that it was registered under. The harness sets it."""
    label: ClassVar[str] = ""
    """Its name in reports, if that differs."""
    unit: ClassVar[str] = ""
    """The unit of ε, such as "degrees"."""
    description: ClassVar[str] = "change an image by up to ε"
    """It completes the sentence "The attacker may …"."""
    nested: ClassVar[bool] = True
    """Whether a larger budget allows all that a smaller one does."""
    depends_on_size: ClassVar[bool] = False
    """Whether one budget is a different threat to images of another size."""
    attacks: ClassVar[tuple[str, ...]] = ()
    """The attacks that the presets add under this threat."""
    adversarial: ClassVar[bool] = True
    """False if nobody chooses the change. It then has no target, and stays out of the union."""
    discrete: ClassVar[bool] = False
    """The attacker chooses among separate options, so queries may beat sound gradients."""

    def _members(self) -> "Sequence[Threat]":
        """For a name that stands for several threats: these, each with its own name."""
        return ()

    def realize(self, clean: Tensor, proposal: Tensor, eps: float) -> Legal:
        """The images that an attack's proposal stands for, brought within `eps` if need be."""
        raise NotImplementedError(f"{type(self).__name__} must define realize")

    def default_budgets(self, data: DatasetInfo) -> Sequence[float]:
        """The budgets of a run that gives none."""
        raise InputError(
            f"The threat '{self.name}' has no usual budgets. Give some, as in --threats "
            f"{self.name}:0.1,0.2."
        )

    def check_budget(self, eps: float, data: DatasetInfo) -> None:
        """Raise `InputError` for a budget that must be a mistake."""

    def in_units_of(self, std: Sequence[float]) -> "Threat":
        """The same threat, with ε measured in these standard deviations of each channel."""
        raise InputError(
            f"The budgets of '{self.name}' cannot be in standard deviations. Remove --eps-units."
        )


class Ball(Threat):
    """All images within a distance ε, and within [0, 1]. Attacks propose the images themselves.

    Define `size`, `steepest` and `project`, and the gradient attacks work on it.
    """

    unit = "pixel units"
    scale: tuple[float, ...] = (1.0,)
    """One unit of ε is this many pixel units, in each channel."""
    reaches_every_image: ClassVar[bool] = False
    """Whether a large enough budget allows any image at all."""
    rounding: ClassVar[float] = 1e-5
    """How far float32 rounding may take a size over its budget, in pixel units."""

    @property
    def norm(self) -> str:
        return self.name

    def size(self, delta: Tensor) -> Tensor:
        """The size of each perturbation, in units of ε."""
        raise NotImplementedError(f"{type(self).__name__} must define size")

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        """The step of size 1 that raises a loss with this gradient most, from the images `at`."""
        raise NotImplementedError(f"{type(self).__name__} must define steepest")

    def project(self, images: Tensor, clean: Tensor, eps: Tensor | float) -> Tensor:
        """Bring `images` within [0, 1], and within `eps` of `clean`: one budget, or one each."""
        raise NotImplementedError(f"{type(self).__name__} must define project")

    def random_step(self, uniform: Tensor) -> Tensor:
        """From noise in [−1, 1], a random step of size 1 at most."""
        return self.steepest(uniform)

    def to_pixels(self, delta: Tensor) -> Tensor:
        """A perturbation in units of ε, in pixel units."""
        return delta if self.scale == (1.0,) else delta * _by_channel(self.scale, delta.device)

    def from_pixels(self, delta: Tensor) -> Tensor:
        """The reverse of `to_pixels`."""
        return delta if self.scale == (1.0,) else delta / _by_channel(self.scale, delta.device)

    def diameter(self, images: Tensor) -> float:
        """The size of the change from a black image to a white one."""
        return float(self.size(torch.ones_like(images[:1])).item())

    def realize(self, clean: Tensor, proposal: Tensor, eps: float) -> Legal:
        images = require_images(proposal, clean)
        size, flat = self.size(images - clean), images.flatten(1)
        within = size <= self._largest_legal_size(eps)
        legal = within & (flat.amin(1) >= 0) & (flat.amax(1) <= 1)
        if not legal.all():
            mended = self.project(torch.where(images.isfinite(), images, clean), clean, eps)
            images = pick(legal, images, mended)
            size = self.size(images - clean)
        return Legal(images, size, ~legal)

    def _largest_legal_size(self, eps: float) -> float:
        return eps * (1 + 1e-5) + self.rounding / min(self.scale)


def require_images(proposal: Tensor, clean: Tensor) -> Tensor:
    if proposal.shape != clean.shape:
        raise ModelError(
            f"the attack must return a tensor of shape {tuple(clean.shape)}, as task.images "
            f"has, not {tuple(proposal.shape)}."
        )
    return proposal.to(clean)


@cache
def _by_channel(scale: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(scale, device=device).view(-1, 1, 1)
