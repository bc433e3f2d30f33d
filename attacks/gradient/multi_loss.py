"""PGD on each of the losses that suit a task, with the worst case taken for each image.

This is the strong attack on multi-label models, segmenters and object detectors. Taking the worst
of several losses follows Croce, Singh and Hein (2024), "Towards reliable evaluation and fast
training of robust semantic segmentation models": https://arxiv.org/abs/2306.12941.

Departures from the paper:

- The losses are those of `Task.losses`, and may sharpen during a run.
- A step follows a running mean of the gradients, as in Dong et al. (2018), and shrinks
  linearly from ε to 0. The paper uses APGD, in a ball that shrinks from 2ε.
- A patch is tried in several places, where the gradient is largest and at random.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness import Attack, AttackTask, InputError, Proposal, Traits
from harness.threats.patch import Patch
from harness.toolkit import Best, TaskLoss, Walk, require_counts, unit_length

_MOMENTUM = 0.75
"""We chose this decay of the running mean on images that no published figure uses."""
_SHORT_STEPS = 10
"""The length of a run that refines the best image, or that tries one place for a patch."""


class MultiLoss(Attack):
    """A run on each loss. The first starts from the best image so far, and others at random.

    Args:
        steps: The length of each run.
        losses: The most losses to use. The default is all that the task has.
        places: The number of places in which a patch is tried, before the runs in the best one.
    """

    traits = Traits(
        {"gradients"}, ("linf", "l2", Patch), iterative=True, stops_at_boundary=True, any_task=True
    )

    def __init__(self, steps: int = 100, losses: int | None = None, places: int = 12) -> None:
        require_counts(steps=steps, losses=1 if losses is None else losses, places=places)
        self.steps, self.losses, self.places = steps, losses, places
        # The task is not known yet, so this estimate counts its two long runs and no short ones.
        self.passes = 2 * steps * min(losses or 2, 2)

    def check_goal(self, is_targeted: bool) -> None:
        if is_targeted:
            raise InputError("multi-loss cannot aim at a --target. Choose another attack.")

    def sweep(self, task: AttackTask[Any], budgets: Sequence[float]) -> Iterator[Proposal]:
        search = _Search(task, self.steps)
        losses = task.model.task.losses()[: self.losses]
        for eps in budgets:
            if isinstance(task.threat, Patch):
                search.try_places(eps, losses[0], self.places)
            for number, loss in enumerate(losses):
                search.run(eps, loss, restart=0 if loss.refines else number)
            if task.past_boundary and search.stops_early:
                search.go_past_the_boundary(eps, losses[0])
            yield Proposal(search.best.images.clone())


class ShortMultiLoss(MultiLoss):
    """Ten steps on the first loss, which `standard` gives every image."""

    def __init__(self) -> None:
        super().__init__(_SHORT_STEPS, losses=1, places=2)


class _Search:
    """The runs on one task, which share the best image so far across losses and budgets."""

    def __init__(self, task: AttackTask[Any], steps: int) -> None:
        self.task, self.steps, self.short_steps = task, steps, min(steps, _SHORT_STEPS)
        self.clean_outputs = task.model.logits(task.images)
        self.best = Best(task, task.goal.margin(self.clean_outputs))
        # A run usually drops an image once no unit is left. Average precision can fall further, so
        # with `past_boundary` the first gradient attack keeps such images in its runs, and a later
        # one gives them only `go_past_the_boundary`.
        self.stops_early = task.after_gradients or not task.past_boundary

    def run(self, eps: float, loss: TaskLoss, restart: int) -> None:
        """Run from the best images so far, or for a `restart` above 0 from random ones."""
        task, rows = self.task, self._rows()
        start, window = self.best.images[rows], self._best_windows(rows, eps)
        if restart and window is not None:
            start = task.images[rows].where(~window, (task.uniform(restart, rows) + 1) / 2)
        elif restart and len(rows):
            start = task.random_start(eps, restart, rows)
        steps = self.short_steps if loss.refines else self.steps
        self._pursue(rows, eps, loss, steps, start, window, stop_early=self.stops_early)

    def go_past_the_boundary(self, eps: float, loss: TaskLoss) -> None:
        """Give the broken images a short run, since average precision can still fall there."""
        rows = (self.best.score > 0).nonzero()[:, 0]
        start, window = self.best.images[rows], self._best_windows(rows, eps)
        self._pursue(rows, eps, loss, self.short_steps, start, window, stop_early=False)

    def try_places(self, eps: float, loss: TaskLoss, places: int) -> None:
        """Give a patch a short run in each place. Every third place is a random one."""
        task = self.task
        gradient = task.model.differentiate(
            task.images,
            loss.at(0),
            task.labels,
            self.clean_outputs,
        )[2]
        extremes = (task.images + gradient.sign()).clamp(0, 1)
        gain = (gradient * (extremes - task.images)).sum(1, keepdim=True)
        for place in range(1, places + 1):
            is_random = place % 3 == 0
            window = task.threat.choose(task.uniform(place)[:, :1] if is_random else gain, eps)
            gain = gain if is_random else gain * ~window
            rows = self._rows()
            start, steps = task.images[rows], self.short_steps
            self._pursue(rows, eps, loss, steps, start, window[rows], stop_early=self.stops_early)

    def _best_windows(self, rows: Tensor, eps: float) -> Tensor | None:
        """Return a window around each best patch so far, or None under a norm."""
        if not (isinstance(self.task.threat, Patch) and len(rows)):
            return None
        change = self.best.images[rows] - self.task.images[rows]
        return self.task.threat.choose(change.square().sum(1, keepdim=True), eps)

    def _rows(self) -> Tensor:
        return self.best.standing() if self.stops_early else self.best.every_row()

    def _pursue(
        self,
        rows: Tensor,
        eps: float,
        loss: TaskLoss,
        steps: int,
        start: Tensor,
        window: Tensor | None,
        *,
        stop_early: bool,
    ) -> None:
        state = {"clean_outputs": self.clean_outputs[rows], "momentum": torch.zeros_like(start)}
        walk = _Run.for_rows(self.task, rows, eps, steps, start, loss=loss, window=window, **state)
        self.best.pursue(walk, rows, stop_early=stop_early)


@dataclass
class _Run(Walk[float]):
    loss: TaskLoss
    window: Tensor | None
    """The pixels that a patch covers, as N×1×H×W, or None under a norm."""
    clean_outputs: Tensor
    momentum: Tensor

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, model, progress = self.current, self.task.model, step / self.steps
        if step == self.steps:  # The last iterate needs no gradient.
            return images, self.goal.margin(model.logits(images))
        outputs, _, gradient = model.differentiate(
            images,
            self.loss.at(progress),
            self.goal.labels,
            self.clean_outputs,
        )
        self.momentum = _MOMENTUM * self.momentum + unit_length(gradient)
        share = 1 - progress
        if self.window is None:
            direction = self.task.threat.steepest(self.momentum, images)
            self.current = self.project(images + share * self.eps * direction)
        else:
            self.current = (images + share / 2 * self.momentum.sign() * self.window).clamp(0, 1)
        return images, self.goal.margin(outputs)
