"""One perturbation or patch for all images, fitted by stochastic gradient ascent.

Shafahi et al. (2020), "Universal adversarial training": https://arxiv.org/abs/1811.11304. Brown et
al. (2017), "Adversarial patch": https://arxiv.org/abs/1712.09665.

Departures from the papers:

- The loss is the first of `Task.losses`. For a classifier it is a smooth count of the errors, since
  under a clipped cross-entropy the gradients of different classes cancel.
- The ascent goes on from the best of several short ones. For a classifier each of those aims at one
  class, since a strong universal perturbation usually sends most images to the same class.
- A patch keeps one place, the best of nine, and is not rotated or scaled. Brown's moves at random.
- Where image sizes vary, an image gets the top left of the perturbation, and a patch keeps its
  relative place.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask
from harness.core.errors import AttackError
from harness.core.losses import log_odds, rivals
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
_SHORT_STEPS = 6
"""The length of the short ascent that tries one place or one start."""
_TARGETED_STARTS = 10
"""A classifier gets a start towards each of this many classes."""
_RANDOM_STARTS = 3
"""Other tasks get this many random starts on the surface of the ball."""
_SCORING_BATCHES = 3
"""Perturbations are compared on this many batches of training images."""
_SHARE_FOR_STARTS = 0.4
"""Once this share of a time limit is over, the remaining places and starts are skipped."""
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

        def share_of_time() -> float:
            return (time.time() - started) / seconds

        def best_of(trials: Iterable[_Ascent]) -> _Ascent:
            harms = {}
            for trial in trials:
                for step in range(_SHORT_STEPS):
                    trial.step(batches(step), progress=0)
                harms[trial] = _harm(trial.perturbation, batches)
                if share_of_time() > _SHARE_FOR_STARTS:
                    break
            return max(harms, key=harms.__getitem__)

        start = Perturbation(blank)
        if isinstance(threat, Patch):
            grey = blank[:, : int(eps), : int(eps)] + 0.5
            placed = best_of(_Ascent(Perturbation(grey, place), threat, eps) for place in _PLACES)
            start = Perturbation(grey, placed.perturbation.place)
        best_start = best_of(_starts(start, next(iter(batches(0))), eps)).perturbation
        ascent, step, progress = _Ascent(best_start, threat, eps), 0, 0.0
        while progress < 1:
            ascent.step(batches(step), progress)
            step += 1
            progress = max(step / self.steps, share_of_time())
        fitted = max(ascent.perturbation, best_start, key=lambda p: _harm(p, batches))
        if fitted.place:  # With 8 bits, the saved picture is exactly the patch that is scored.
            fitted = replace(fitted, values=(fitted.values * 255).round() / 255)
        return fitted, step


def images_in_a_step(shape: tuple[int, ...]) -> int:
    fewest, most = _BATCH_SIZES
    return min(max(_VALUES_IN_A_BATCH // math.prod(shape), fewest), most)


def _starts(start: Perturbation, task: AttackTask[Any], eps: float) -> Iterator["_Ascent"]:
    """Yield ascents that set off in different directions."""
    threat = task.threat
    yield _Ascent(start, threat, eps)
    if task.targets is not None:
        return
    if task.labels.ndim == 1:
        runners_up = rivals(task.model.logits(task.images), task.labels).argmax(1)
        counts = runners_up.bincount(minlength=int(task.labels.max()) + 1)
        for target in counts.argsort(descending=True, stable=True)[:_TARGETED_STARTS].tolist():
            yield _Ascent(start, threat, eps, target)
    elif isinstance(threat, Ball):
        for _ in range(_RANDOM_STARTS):
            noise = torch.randn(start.values.shape).to(start.values)
            yield _Ascent(Perturbation(eps * threat.steepest(noise[None])[0]), threat, eps)


def _harm(perturbation: Perturbation, batches: Batches) -> tuple[int, float]:
    """Return the units lost on some training images, and the sum of the margins to break ties."""
    lost, total = 0, 0.0
    for task in chain.from_iterable(map(batches, range(_SCORING_BATCHES))):
        outputs = task.model.logits(perturbation.apply(task.images))
        by_image = task.goal.margin(outputs)
        margins = (
            task.model.task.margins(outputs, task.labels) if task.targets is None else by_image
        )
        lost += int(((margins > 0) & margins.isfinite()).sum())
        total += float(by_image.sum())
    return lost, total


class _Ascent:
    """Gradient ascent with momentum. With a `target`, it sends every image to that class."""

    def __init__(
        self, start: Perturbation, threat: Threat, eps: float, target: int | None = None
    ) -> None:
        self.perturbation, self.threat, self.eps, self.target = start, threat, eps, target
        self.momentum = torch.zeros_like(start.values)

    def step(self, tasks: Iterable[AttackTask[Any]], progress: float) -> None:
        current = self.perturbation
        gradient = torch.zeros_like(current.values)
        for task in tasks:
            targets = task.targets
            if self.target is not None:
                targets = torch.full_like(task.labels, self.target)
            by_image = _gradient(task, current.apply(task.images), targets, progress)
            gradient += current.gradient(by_image)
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


def _gradient(
    task: AttackTask[Any], images: Tensor, targets: Tensor | None, progress: float
) -> Tensor:
    function = task.model.task.losses()[0].function

    def untargeted(outputs: Tensor, truth: Tensor) -> Tensor:
        # The present outputs stand in for the clean ones, which would cost another pass.
        return function(outputs, truth, outputs.detach(), progress)

    def targeted(logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(-log_odds(logits, targets))

    if targets is None:
        return task.model.differentiate(images, untargeted, task.labels)[2]
    return task.model.differentiate(images, targeted, targets)[2]
