"""The contract between an attack and the harness. An attack proposes; the engine judges."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import TypeVar

from harness.core.goal import Goal
from harness.core.inference.frozen_model import FrozenModel
from harness.core.tensors import per_image
from harness.core.threat import Ball, Threat
from harness.core.traits import Traits

SomeThreat = TypeVar("SomeThreat", bound=Threat, default=Ball, covariant=True)


@dataclass(frozen=True)
class AttackTask(Generic[SomeThreat]):
    """A slice of N clean images to attack, with the model and the threat model."""

    model: FrozenModel
    """The model under attack. It counts its passes, and splits any input into batches."""
    images: Tensor
    """The clean images, as N×C×H×W in [0, 1], on the model's device."""
    labels: Tensor
    """The true class of each image, or the truth of another task, on the model's device."""
    threat: SomeThreat
    """The threat model, which says what the attack may do to an image."""
    indices: NDArray[np.int64]
    """The index of each image in the data set."""
    seed: int = 0
    """The seed from which `uniform` and `random_start` draw, together with each image's index."""
    past_boundary: bool = False
    """Whether the attack should go on raising the loss of an image that it has broken.

    This is set if the model's signals are scored, if the model is random, or by `--full-budget`.
    """
    never_give_up: bool = False
    """Whether to skip all early stopping, because the model hides how near it is to failing."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The value that each signal must not exceed for an image to pass the detector."""
    surrogate: "AttackTask[SomeThreat] | None" = None
    """The task on the surrogate model, for an attack that needs "surrogate"."""
    targets: Tensor | None = None
    """Under `--target`, the class that each image must be taken for. Read it through `goal`."""
    most_queries: int | None = None
    """Under `--max-queries`, the most queries that an attack may make for one image and budget."""
    after_gradients: bool = False
    """Whether these images have withstood gradient attacks in which the probe found no fault.

    A query attack then needs to make only a short check.
    """

    @property
    def goal(self) -> Goal:
        """What counts as a success, with or without `--target`."""
        return Goal(self.labels, self.targets, self.model.task)

    def uniform(self, stream: int = 0, rows: Tensor | None = None) -> Tensor:
        """Return uniform noise in [−1, 1], in the shape of the images.

        An image's noise depends on its index and not on its batch, so results are repeatable.

        Args:
            stream: A number that selects one of many independent draws, such as that of a restart.
            rows: The rows of the images that need noise. The default is all of them.
        """
        indices = self.indices if rows is None else self.indices[rows.cpu().numpy()]
        noise = np.empty((len(indices), *self.images.shape[1:]), np.float32)
        for image, index in zip(noise, indices, strict=True):
            np.random.default_rng([self.seed, index, stream]).random(dtype=np.float32, out=image)
        return torch.from_numpy(2 * noise - 1).to(self.images.device)

    def random_start(
        self: "AttackTask[Ball]", eps: Tensor | float, stream: int, rows: Tensor
    ) -> Tensor:
        """Return a random image within the budget for each of these rows, under a `Ball`.

        Args:
            eps: One budget, or one for each of the rows.
            stream: A number that selects one of many independent draws, as in `uniform`.
            rows: The rows of the images that need a start.
        """
        clean, step = self.images[rows], self.threat.random_step(self.uniform(stream, rows))
        return self.threat.project(clean + per_image(eps) * step, clean, eps)


@dataclass(frozen=True)
class Proposal:
    """An attack's result at one budget. Each member has a row for each image of the task."""

    images: Tensor
    """The attacked images or, under a threat that is not a `Ball`, what its `realize` takes."""
    late: Tensor | None = None
    """Which images broke only in the attack's last steps, a sign that it had not converged."""
    radius: Tensor | None = None
    """The size of the smallest successful perturbation of each image, or infinity if none."""


class Attack:
    """The base class of attacks. Subclass it, and define `perturb` or `sweep`.

    An attack only proposes images. The harness brings them within the budget, and asks the model
    whether they succeed. The arguments of `__init__` become the options in `NAME:key=value`.

        class OneStep(harness.Attack):
            traits = harness.Traits(needs=["gradients"])

            def perturb(self, task, eps):
                step = task.threat.steepest(task.model.gradient(task.images, task.labels))
                return task.threat.project(task.images + eps * step, task.images, eps)
    """

    traits: Traits = Traits()
    """What the attack needs, which threats it fits, and how it searches."""
    passes: float = 100
    """Roughly the number of forward passes for one image and budget, for `--dry-run`."""
    _is_by_image = False
    """Whether each image's result is independent of the other images in the task."""

    def perturb(self, task: AttackTask[Any], eps: float) -> Tensor:
        """Return an attacked version of each image of the task.

        Under a threat that is not a `Ball`, return what its `realize` takes, such as an angle for
        each image.

        Args:
            task: The images, the model and the threat model.
            eps: The budget, in the threat's unit.
        """
        raise NotImplementedError(f"{type(self).__name__} must define perturb(task, eps)")

    def sweep(self, task: AttackTask[Any], budgets: Sequence[float]) -> Iterator[Proposal]:
        """Yield one proposal for each budget, in order.

        The default calls `perturb` for each. Define this method to share work between the budgets.

        Args:
            task: The images, the model and the threat model.
            budgets: The budgets, in rising order.
        """
        for eps in budgets:
            yield Proposal(self.perturb(task, eps))

    @property
    def _is_universal(self) -> bool:
        """True if the attack fits one perturbation to all images, so they must come in one task."""
        return False

    def check_goal(self, is_targeted: bool) -> None:
        """Raise `InputError` if the attack cannot serve the run. This is called before any work.

        Args:
            is_targeted: Whether the run has `--target`.
        """

    def passes_for(self, budgets: int, past_boundary: bool) -> float:
        """Return roughly the number of forward passes for one image, for `--dry-run`.

        Args:
            budgets: The number of budgets.
            past_boundary: The value that `task.past_boundary` will have.
        """
        return self.passes * (1 if self.traits.minimises else budgets)
