"""The contract of a threat model: what an attacker may do to an image within a budget ε."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from harness.core.errors import AttackError, InputError
from harness.core.info import DatasetInfo
from harness.core.tensors import pick

_RELATIVE_TOLERANCE = 1e-5
"""The share by which a size may exceed its budget. We chose it to cover float32 sums."""


class Legal(NamedTuple):
    """A proposal as the threat model allows it. Each member has a row for each image."""

    images: Tensor
    """The images that the model is judged on, as N×C×H×W in [0, 1]."""
    size: Tensor
    """How much of the budget each image uses, in the unit of ε."""
    repaired: Tensor
    """Whether each proposal broke the threat's rules, and had to be changed."""


class Threat:
    """The base class of threat models. Subclass it, and define `realize`.

    The other members describe the threat to plans and reports. For all images within a distance,
    subclass `Ball` instead, on which the built-in gradient attacks work.
    """

    name: str = ""
    """The name under which the threat was registered. The harness sets it."""
    label: ClassVar[str] = ""
    """The name of the threat in reports, if that differs from `name`."""
    unit: ClassVar[str] = ""
    """The unit of ε, such as "degrees"."""
    description: ClassVar[str] = "change an image by up to ε"
    """The words that complete the sentence "The attacker may …" in the report."""
    nested: ClassVar[bool] = True
    """Whether a larger budget allows all that a smaller one does."""
    depends_on_size: ClassVar[bool] = False
    """Whether one budget is a different threat to images of another size."""
    attacks: ClassVar[tuple[str, ...]] = ()
    """The names of the attacks that the presets add under this threat."""
    adversarial: ClassVar[bool] = True
    """Whether an attacker chooses the change.

    If false, the threat runs only its own `attacks`, takes no target, is reported with the
    corruptions, and stays out of the union of threats.
    """
    discrete: ClassVar[bool] = False
    """Whether the attacker chooses among separate options, such as which pixels to change.

    A few images that only a query attack breaks are then no sign of masked gradients.
    """

    def _members(self) -> "Sequence[Threat]":
        """Return the threats that this name stands for, if it names a group of them."""
        return ()

    def realize(self, clean: Tensor, proposal: Tensor, eps: float) -> Legal:
        """Return the images that an attack's proposal stands for, brought within the budget.

        Args:
            clean: The clean images, as N×C×H×W in [0, 1].
            proposal: What the attack returned, with a row for each image. The threat decides its
                form, such as an image or an angle.
            eps: The budget.
        """
        raise NotImplementedError(f"{type(self).__name__} must define realize")

    def default_budgets(self, data: DatasetInfo) -> Sequence[float]:
        """Return the budgets for a run on this data that gives none."""
        raise InputError(
            f"The threat '{self.name}' has no usual budgets. Give some, as in --threats "
            f"{self.name}:0.1,0.2."
        )

    def check_budget(self, eps: float, data: DatasetInfo) -> None:
        """Raise `InputError` for a budget that must be a mistake on this data."""

    def in_units_of(self, std: Sequence[float]) -> "Threat":
        """Return the same threat under `--eps-units normalized`, or raise `InputError`.

        Args:
            std: The standard deviation of each channel of the data, which becomes the unit of ε.
        """
        raise InputError(
            f"The budgets of '{self.name}' cannot be in standard deviations. Remove --eps-units."
        )


class Ball(Threat):
    """All images in [0, 1] within a distance ε. Attacks propose the images themselves.

    Define `size`, `steepest` and `project`, and the built-in gradient attacks work on the ball.
    """

    unit = "pixel units"
    scale: tuple[float, ...] = (1.0,)
    """The pixel units in one unit of ε: one value, or one for each channel."""
    reaches_every_image: ClassVar[bool] = False
    """Whether a large budget allows any image. The probe then tries an unbounded attack."""
    rounding: ClassVar[float] = 1e-5
    """How far float32 rounding may take a size over its budget, in pixel units."""

    @property
    def norm(self) -> str:
        """The name of the norm. Some built-in attacks have special steps for "l2" and the like."""
        return self.name

    def size(self, delta: Tensor) -> Tensor:
        """Return the size of each of the N×C×H×W perturbations, in units of ε."""
        raise NotImplementedError(f"{type(self).__name__} must define size")

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        """Return the step of size 1 that raises a loss most, for each image, in pixel units.

        Args:
            gradient: The gradient of the loss with respect to the images.
            at: The images from which the step is taken, if known. A ball may use them to spend
                nothing on pixels that are at 0 or 1 already.
        """
        raise NotImplementedError(f"{type(self).__name__} must define steepest")

    def project(self, images: Tensor, clean: Tensor, eps: Tensor | float) -> Tensor:
        """Return the images, brought within [0, 1] and within the budget.

        Args:
            images: The images to project.
            clean: The centre of each image's ball.
            eps: One budget, or a tensor with one for each image.
        """
        raise NotImplementedError(f"{type(self).__name__} must define project")

    def random_step(self, uniform: Tensor) -> Tensor:
        """Turn uniform noise in [−1, 1] into a random step with a size of at most 1."""
        return self.steepest(uniform)

    def to_pixels(self, delta: Tensor) -> Tensor:
        """Convert a perturbation from units of ε to pixel units."""
        return delta if self.scale == (1.0,) else delta * _by_channel(self.scale, delta.device)

    def from_pixels(self, delta: Tensor) -> Tensor:
        """Convert a perturbation from pixel units to units of ε."""
        return delta if self.scale == (1.0,) else delta / _by_channel(self.scale, delta.device)

    def diameter(self, images: Tensor) -> float:
        """Return the size of the change from black to white, for images of this shape."""
        return float(self.size(torch.ones_like(images[:1])).item())

    def realize(self, clean: Tensor, proposal: Tensor, eps: float) -> Legal:
        """Return the proposed images, and project those that lie outside the ball or [0, 1]."""
        images = require_images(proposal, clean)
        size = self.size(images - clean)
        flat = images.flatten(1)
        legal = (size <= self._largest_legal_size(eps)) & (flat.amin(1) >= 0) & (flat.amax(1) <= 1)
        if not legal.all():
            repaired = self.project(torch.where(images.isfinite(), images, clean), clean, eps)
            images = pick(legal, images, repaired)
            size = self.size(images - clean)
        return Legal(images, size, ~legal)

    def _largest_legal_size(self, eps: float) -> float:
        """Return the largest size that the judge accepts at this budget, allowing for rounding."""
        return eps * (1 + _RELATIVE_TOLERANCE) + self.rounding / min(self.scale)


def require_images(proposal: Tensor, clean: Tensor) -> Tensor:
    """Return the proposal in the type of `clean`, or raise `AttackError` if its shape differs."""
    if proposal.shape != clean.shape:
        raise AttackError(
            f"the attack must return a tensor of shape {tuple(clean.shape)}, as task.images "
            f"has, not {tuple(proposal.shape)}."
        )
    return proposal.to(clean)


@cache
def _by_channel(scale: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(scale, device=device).view(-1, 1, 1)
