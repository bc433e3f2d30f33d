"""The input regions of CROWN, and the concretisation of a linear bound over each.

To concretise A·x is to take its minimum over the region. For a whole ℓp ball, Corollary 3.3 of
Zhang et al. (2018) gives A·x₀ − ε·‖A‖_q, with 1/p + 1/q = 1. The regions here are the ball's part
within [0, 1]. At the same radius, their minimum is never below the paper's, and equals it if the
ball is not cut. The radius here is ε plus the judge's tolerance, so a bound can be slightly below
the paper's at ε.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.threat import Ball
from harness.threats.l2 import L2
from harness.verification.bounds.coefficients import Coefficients, row_dot

# These three are our choices. The ℓ2 bound is sound for any t, so they affect only its tightness.
_MAX_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-3
"""Newton's method stops when t² grows by less than this share."""
_MAX_T_SQUARED = 1e30
"""t² is kept between this value and its inverse, so that the bound stays finite."""


@dataclass(frozen=True)
class Region:
    """The images between `lower` and `upper`, which for ℓ∞ are the ball's part within [0, 1].

    `image` is the clean image. The tensors are 1×C×H×W.
    """

    image: Tensor
    lower: Tensor
    upper: Tensor

    def concretise(self, A: Coefficients) -> Tensor:
        """Return min A·x = A⁺·lower + A⁻·upper = A·lower + A⁻·(upper − lower), for each row."""
        negative_part = A.values.clamp(max=0)
        return A.dot(self.lower) + row_dot(negative_part, A.crop(self.upper - self.lower))


@dataclass(frozen=True)
class L2Region(Region):
    """The part of an ℓ2 ball that lies within [0, 1]. `lower` and `upper` are its bounding box."""

    radius: float
    scale: Tensor
    """The pixel units in one unit of the radius, for each channel."""

    def concretise(self, A: Coefficients) -> Tensor:
        """Return a lower bound on A·x for each row, by Lagrangian duality.

        Let aᵢ = |Aᵢ|, and let pixel i move by mᵢ in the direction that lowers A·x, where it has
        roomᵢ before it leaves the box. Then A·x = A·x₀ − Σ aᵢmᵢ. With the multiplier 1/2t on the
        constraint ‖m‖² ≤ ε², every t > 0 gives

            max Σ aᵢmᵢ  ≤  Σ aᵢm*ᵢ + (ε² − ‖m*‖²) / 2t,    where    m*ᵢ = min(t·aᵢ, roomᵢ).

        The two sides are equal at the t for which ‖m*‖ = ε. The code calls m* `m`.
        """
        room_below = (self.lower - self.image).abs() / self.scale
        room_above = (self.upper - self.image).abs() / self.scale
        room = torch.where(A.values > 0, A.crop(room_below), A.crop(room_above)).flatten(1)
        a = (A.values * self.scale).abs().flatten(1)
        with torch.no_grad():
            t = self._solve_for_t(a.square(), room.square())
            m = room.minimum(t * a)
            multiplier_term = (self.radius**2 - m.square().sum(1)) / (2 * t[:, 0])
        return A.dot(self.image) - (a * m).sum(1) - multiplier_term

    def _solve_for_t(self, a_squared: Tensor, room_squared: Tensor) -> Tensor:
        """Solve Σ min(t²·aᵢ², roomᵢ²) = ε² for each row, by Newton's method in t²."""
        t_squared = a_squared.new_zeros(len(a_squared), 1)
        for _ in range(_MAX_NEWTON_STEPS):
            is_free = t_squared * a_squared < room_squared
            budget_left = self.radius**2 - room_squared.where(~is_free, 0).sum(1, keepdim=True)
            derivative = a_squared.where(is_free, 0).sum(1, keepdim=True)
            previous = t_squared
            t_squared = (budget_left / derivative).nan_to_num(_MAX_T_SQUARED)
            t_squared = t_squared.clamp(1 / _MAX_T_SQUARED, _MAX_T_SQUARED)
            if (t_squared <= previous * (1 + _NEWTON_TOLERANCE)).all():
                break
        return t_squared.sqrt()


def input_region(threat: Ball, image: Tensor, eps: float) -> Region:
    """Return the ℓ∞ or ℓ2 region around a C×H×W image.

    The radius is ε plus the judge's tolerance, so the region holds every image that it accepts.
    """
    image = image[None].double()
    radius = threat._largest_legal_size(eps)
    scale = image.new_tensor(threat.scale).view(-1, 1, 1)
    lower = (image - radius * scale).clamp(0, 1)
    upper = (image + radius * scale).clamp(0, 1)
    if type(threat) is L2:
        return L2Region(image, lower, upper, radius, scale)
    return Region(image, lower, upper)
