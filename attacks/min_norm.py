"""The smallest perturbation for each image, after the FMN attack (Pintor et al., 2021).

The radius shrinks while the image is misclassified and grows while it is not. Unlike FMN, the
step is the norm's steepest direction, scaled by the radius, so there is no step size to tune.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.attacks.fab import FAB
from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.losses import margin, of_class, rivals
from harness.core.search import require_counts
from harness.core.threat import per_image, pick


def _lead(logits: Tensor, labels: Tensor) -> Tensor:
    return rivals(logits, labels).amax(1) - of_class(logits, labels)


class MinNorm(Attack):
    """One search gives every budget: an image counts as broken from its radius upwards."""

    family = "iterative"
    passes = 250

    def __init__(self, steps: int = 100) -> None:
        require_counts(steps=steps)
        self.steps = steps

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        images, radius = self._smallest(task)
        if task.threat.norm == "l2":  # a flat model can hold this search far from the boundary
            *_, other = FAB(self.steps).sweep(task, [0, task.threat.diameter(task.images)])
            size = task.threat.size(other.images - task.images)
            smaller = (margin(task.model.logits(other.images), task.labels) > 0) & (size < radius)
            images, radius = pick(smaller, other.images, images), torch.where(smaller, size, radius)
        for eps in budgets:
            yield Proposal(pick(radius <= eps, images, task.images), radius=radius)

    def passes_for(self, budgets: int, thorough: bool) -> float:
        return self.passes

    def full_effort(self, thorough: bool) -> bool:
        return False

    def _smallest(self, task: AttackTask) -> tuple[Tensor, Tensor]:
        threat, clean = task.threat, task.images
        diameter = threat.diameter(clean)
        current = smallest = clean
        radius = clean.new_full((len(clean),), torch.inf)
        reach = clean.new_zeros(len(clean))
        for step in range(self.steps + 1):
            logits, lead, gradient = task.model.differentiate(current, _lead, task.labels)
            size, wrong = threat.size(current - clean), margin(logits, task.labels) > 0
            smaller = wrong & (size < radius)
            smallest, radius = pick(smaller, current, smallest), torch.where(smaller, size, radius)

            cooling = (1 + math.cos(math.pi * step / self.steps)) / 2
            change = 0.001 + 0.15 * cooling
            direction = threat.steepest(gradient, current)
            # Until a first hit, aim at the boundary of the linearised model. A flat start
            # puts that far too distant, so the radius grows by a bounded factor.
            gap = -lead.float() / (gradient * direction).sum((1, 2, 3)).clamp_min(1e-30)
            aim = (reach + gap).clamp(reach * 1.05, (reach * 1.3).clamp_min(diameter / 100))
            grown = torch.where(radius.isinf(), aim, reach * (1 + change))
            reach = torch.where(wrong, reach.minimum(radius) * (1 - change), grown)
            reach = reach.clamp_max(diameter)
            stride = reach * (0.01 + 0.5 * cooling)
            current = threat.project(current + per_image(stride) * direction, clean, reach)
        return smallest, radius
