"""The contract between an attack and the harness. An attack proposes; the runner judges."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.frozen_model import FrozenModel
from harness.core.threat import Threat, per_image

Family = Literal["one-step", "iterative", "transfer", "query", "noise", "adaptive", "other"]


@dataclass(frozen=True)
class AttackTask:
    """A slice of clean images to attack.

    Plugins may rely on `images`, `labels`, `uniform`, `model.logits`, `model.gradient`,
    `threat.norm`, `threat.size`, `threat.steepest` and `threat.project`.
    """

    model: FrozenModel
    images: Tensor
    labels: Tensor
    threat: Threat
    indices: NDArray[np.int64]
    seed: int = 0
    thorough: bool = False
    """Take no shortcut that would change the images: their signals will be scored."""
    exhaustive: bool = False
    """Never give up on an image, because the model hides how near it is to failing."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The value that each signal must not exceed for an image to pass the detector."""
    surrogate: "AttackTask | None" = None

    def uniform(self, stream: int = 0, rows: Tensor | None = None) -> Tensor:
        """Noise in [−1, 1] shaped like the images. It depends on the image, not on its batch."""
        indices = self.indices if rows is None else self.indices[rows.cpu().numpy()]
        noise = np.empty((len(indices), *self.images.shape[1:]), np.float32)
        for image, index in zip(noise, indices, strict=True):
            np.random.default_rng([self.seed, index, stream]).random(dtype=np.float32, out=image)
        return torch.from_numpy(2 * noise - 1).to(self.images.device)

    def random_start(self, eps: Tensor | float, stream: int, rows: Tensor) -> Tensor:
        """A random image within the budget, for each of these rows."""
        clean, step = self.images[rows], self.threat.random_step(self.uniform(stream, rows))
        return self.threat.project(clean + per_image(eps) * step, clean, eps)


@dataclass(frozen=True)
class Proposal:
    images: Tensor
    late: Tensor | None = None
    """Which images fell only in the attack's last steps, a sign that it had not converged."""
    radius: Tensor | None = None
    """The size of the smallest perturbation found for each image; infinite if none."""


class Attack:
    """Subclass this and define `perturb`. Arguments of `__init__` become `NAME:key=value`."""

    family: ClassVar[Family] = "other"
    passes: float = 100
    """Roughly the forward passes for one image and budget, for `--dry-run`."""

    def perturb(self, task: AttackTask, eps: float) -> Tensor:
        """Images within `eps` of `task.images`, meant to be misclassified."""
        raise NotImplementedError(f"{type(self).__name__} must define perturb(task, eps)")

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        """A proposal for each budget, in rising order. The built-in attacks share work here."""
        for eps in budgets:
            yield Proposal(self.perturb(task, eps))

    def passes_for(self, budgets: int, thorough: bool) -> float:
        """Roughly the forward passes for one image at this many budgets."""
        return self.passes * budgets

    def full_effort(self, thorough: bool) -> bool:
        """Whether its images are fair to score a detector on.

        An attack that stops at the decision boundary leaves images that any confidence signal
        flags, which would flatter the detector.
        """
        return True
