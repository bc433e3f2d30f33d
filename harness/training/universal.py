"""One perturbation or patch for all images, fitted by stochastic gradient ascent.

Shafahi et al. (2020), "Universal adversarial training": https://arxiv.org/abs/1811.11304. Brown et
al. (2017), "Adversarial patch": https://arxiv.org/abs/1712.09665.

Departures from the papers:

- The loss is the first of `Task.losses`, which like Shafahi's clipped loss spares broken images.
- A patch keeps one place, the best of nine, and is not rotated or scaled. Brown's moves at random.
- Where image sizes vary, an image gets the top left of the perturbation, and a patch keeps its
  relative place.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask
from harness.core.errors import AttackError
from harness.core.losses import log_odds
from harness.core.tensors import unit_length
from harness.core.threat import Ball, Threat
from harness.core.traits import Traits
from harness.threats.patch import Patch
from harness.toolkit import require_counts

# These values are our choices.
_MOMENTUM = 0.8
_FIRST_STEP = 0.25
"""The first step is this share of the budget, or of a pixel's range for a patch."""
_PLACES = tuple(product((0.5, 0.1, 0.9), (0.5, 0.1, 0.9)))
_STEPS_FOR_A_PLACE = 5
_VALUES_IN_A_BATCH = 2**21
_BATCH_SIZES = (4, 128)

Batches = Callable[[int], Iterable[AttackTask[Any]]]
"""A function from the number of a step to its training images, with a task for each size."""


@dataclass(frozen=True)
class Perturbation:
    values: Tensor
    """What is added to an image or, for a patch, what replaces its pixels, as C×H×W."""
    place: tuple[float, float] | None = None
    """How far down and to the right a patch lies, from 0 to 1."""

    def apply(self, images: Tensor) -> Tensor:
        rows, columns, values = self._overlap(images)
        if self.place is None:
            return (images + values).clamp(0, 1)
        patched = images.clone()
        patched[:, :, rows, columns] = values
        return patched

    def gradient(self, by_image: Tensor) -> Tensor:
        """Return the gradient with respect to `values`, given those of the attacked images."""
        rows, columns, values = self._overlap(by_image)
        total = torch.zeros_like(self.values)
        total[:, : values.shape[1], : values.shape[2]] = by_image[:, :, rows, columns].sum(0)
        return total

    def _overlap(self, images: Tensor) -> tuple[slice, slice, Tensor]:
        values = self.values[:, : images.shape[2], : images.shape[3]].to(images.device)
        spans = []
        for share, whole, part in zip(
            self.place or (0, 0), images.shape[2:], values.shape[1:], strict=True
        ):
            start = round(share * (whole - part))
            spans.append(slice(start, start + part))
        return spans[0], spans[1], values


class Universal(Attack):
    """Applies the perturbations that `fit` has made from other images.

    Args:
        steps: The number of updates at each budget, each on a fresh batch of training images.
    """

    traits = Traits({"gradients"}, ("linf", "l2", Patch), iterative=True, any_task=True)
    passes = 0

    def __init__(self, steps: int = 200) -> None:
        require_counts(steps=steps)
        self.steps = steps
        self.fitted: Mapping[float, Perturbation] = {}

    def with_fitted(self, fitted: Mapping[float, Perturbation]) -> "Universal":
        attack = copy.copy(self)
        attack.fitted = fitted
        return attack

    def perturb(self, task: AttackTask[Any], eps: float) -> Tensor:
        if eps not in self.fitted:
            raise AttackError("it has not been fitted.")
        return self.fitted[eps].apply(task.images)

    def fit(
        self, batches: Batches, blank: Tensor, threat: Threat, eps: float, seconds: float
    ) -> tuple[Perturbation, int]:
        """Return a perturbation, and the number of steps that fitted in the time.

        Args:
            batches: The training images.
            blank: Zeros in the shape of the largest image, on the model's device.
            threat: The threat model.
            eps: The budget.
            seconds: The time allowed. The steps shrink faster if it would not suffice.
        """
        started = time.time()

        def progress(step: int) -> float:
            return max(step / self.steps, (time.time() - started) / seconds)

        ascent = _Ascent(Perturbation(blank), threat, eps)
        if isinstance(threat, Patch):
            grey = blank[:, : int(eps), : int(eps)] + 0.5
            best_harm = -math.inf
            for place in _PLACES:
                trial = _Ascent(Perturbation(grey, place), threat, eps)
                harms = [trial.step(batches(step), 0) for step in range(_STEPS_FOR_A_PLACE)]
                if not harms[-1] <= best_harm:
                    ascent, best_harm = trial, harms[-1]
                if progress(0) > 1 / 3:
                    break
        step = 0
        while not step or progress(step) < 1:
            ascent.step(batches(step), progress(step) if step else 0)
            step += 1
        fitted = ascent.perturbation
        if fitted.place:  # With 8 bits, the saved picture is exactly the patch that is scored.
            fitted = replace(fitted, values=(fitted.values * 255).round() / 255)
        return fitted, step


def images_in_a_step(shape: tuple[int, ...]) -> int:
    fewest, most = _BATCH_SIZES
    return min(max(_VALUES_IN_A_BATCH // math.prod(shape), fewest), most)


class _Ascent:
    def __init__(self, start: Perturbation, threat: Threat, eps: float) -> None:
        self.perturbation, self.threat, self.eps = start, threat, eps
        self.momentum = torch.zeros_like(start.values)

    def step(self, tasks: Iterable[AttackTask[Any]], progress: float) -> float:
        """Update the perturbation, and return the summed loss from before the update."""
        current, total = self.perturbation, 0.0
        gradient = torch.zeros_like(current.values)
        for task in tasks:
            losses, by_image = _loss_and_gradient(task, current.apply(task.images), progress)
            gradient += current.gradient(by_image)
            total += float(losses.sum())
        self.momentum = _MOMENTUM * self.momentum + unit_length(gradient[None])[0]
        share = _FIRST_STEP * (1 - progress)
        if isinstance(self.threat, Ball):
            moved = current.values + share * self.eps * self.threat.steepest(self.momentum[None])
            # Halving around grey lets `project` work on changes that span −1 to 1.
            grey = torch.full_like(moved, 0.5)
            values = 2 * (self.threat.project(grey + moved / 2, grey, self.eps / 2) - grey)[0]
        else:
            values = (current.values + share * self.momentum.sign()).clamp(0, 1)
        self.perturbation = replace(current, values=values)
        return total


def _loss_and_gradient(
    task: AttackTask[Any], images: Tensor, progress: float
) -> tuple[Tensor, Tensor]:
    function = task.model.task.losses()[0].function

    def untargeted(outputs: Tensor, truth: Tensor) -> Tensor:
        # The present outputs stand in for the clean ones, which would cost another pass.
        return function(outputs, truth, outputs.detach(), progress)

    def targeted(logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(-log_odds(logits, targets))

    if task.targets is None:
        return task.model.differentiate(images, untargeted, task.labels)[1:]
    return task.model.differentiate(images, targeted, task.targets)[1:]
