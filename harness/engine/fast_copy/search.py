"""Running an attack on a fast copy, and again more exactly wherever the copy is in doubt.

A float32 copy differs from the model only by rounding. If it differs by more during a search, it is
dropped. If it does at an image's result, that image is attacked again on the model itself.

A bfloat16 copy has noisy gradients, so an attack on it falls a little short: by a few per cent of
its gain in margin on a ResNet-18. The *shortfall* is measured for every image that stays unbroken:

1. A short run of PGD continues from the attack's result, once in float32 and once in bfloat16.
2. The shortfall is the margin by which the first run beats the second, plus the error of the copy's
   margin at the attack's result.
3. If three times the shortfall would carry that result over the decision boundary, the whole attack
   is repeated in float32, at that budget. The best of all these images is proposed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.errors import OutOfTime
from harness.core.inference.repeatability import differing_rows, rounding_tolerance
from harness.core.tensors import pick
from harness.engine.fast_copy.copies import FastCopies
from harness.engine.worker.subsets import copy_task, merge_proposals
from harness.toolkit.search import Best, Walk, rows_where

# We chose these values on training photos, with a ResNet-18 under ℓ∞ and ℓ2.
_SAFETY_FACTOR = 3
_MEASURING_STEPS = 6
_FIRST_STEP = 0.5  # This is a share of the budget.


@dataclass
class OnFloat32Copy(Attack):
    """An attack that searches on the float32 copy, or on the model if there is no such copy."""

    attack: Attack
    copies: FastCopies
    dtype = torch.float32

    def __post_init__(self) -> None:
        self.traits = self.attack.traits

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        done = 0
        if copy := self.copies.get(self.dtype, task.images.device):
            on_copy = replace(task, model=copy)
            try:
                for eps, proposal in zip(budgets, self.attack.sweep(on_copy, budgets), strict=True):
                    yield self.checked(task, on_copy, eps, proposal)
                    done += 1
            except OutOfTime:
                raise
            except Exception:  # If the fault is not the copy's, the fallback raises it again.
                self.copies.drop(self.dtype)
        if budgets[done:]:
            yield from self.fallback.sweep(task, budgets[done:])

    @property
    def fallback(self) -> Attack:
        """The attack in the next more exact form."""
        return self.attack

    def checked(
        self, task: AttackTask, on_copy: AttackTask, eps: float, proposal: Proposal
    ) -> Proposal:
        """Return the proposal, with new results for the images on which the copy is in doubt.

        `task` has the model itself, and `on_copy` is the same task with the copy.
        """
        logits, copied = (one.model.logits(proposal.images) for one in (task, on_copy))
        differs = differing_rows(logits, copied, rounding_tolerance(task.model))
        is_false_success = (task.goal.margin(copied) > 0) & ~task.goal.is_met(logits.argmax(1))
        return self.repeated(task, eps, proposal, rows_where(differs | is_false_success))

    def repeated(self, task: AttackTask, eps: float, proposal: Proposal, rows: Tensor) -> Proposal:
        """Return the proposal with the fallback's results in these rows."""
        if not len(rows):
            return proposal
        (again,) = self.fallback.sweep(copy_task(task, rows), [eps])
        return merge_proposals(proposal, again, rows)


class OnBfloat16Copy(OnFloat32Copy):
    """An attack that searches in bfloat16, except where that may cost it an image."""

    dtype = torch.bfloat16

    @property
    def fallback(self) -> Attack:
        return OnFloat32Copy(self.attack, self.copies)

    def checked(
        self, task: AttackTask, on_copy: AttackTask, eps: float, proposal: Proposal
    ) -> Proposal:
        def true_margin(images: Tensor, rows: Tensor) -> Tensor:
            """Return the model's margins in these rows, and −∞ in the others."""
            margins = torch.full_like(margin, -torch.inf)
            if len(rows):
                margins[rows] = task.goal[rows].margin(task.model.logits(images[rows]))
            return margins

        found = proposal.images
        margin = task.goal.margin(task.model.logits(found))
        copy_margin = task.goal.margin(on_copy.model.logits(found))
        unbroken = rows_where(margin <= 0)
        if not len(unbroken):
            return proposal

        # Step 1.
        exact = replace(task, model=self.copies.get(torch.float32, found.device) or task.model)
        continued = _continued(exact, eps, found, margin, unbroken)
        after_float32 = true_margin(continued, unbroken)
        rounded = _continued(on_copy, eps, found, copy_margin, unbroken)
        after_bfloat16 = true_margin(rounded, unbroken).maximum(margin)
        # Step 2.
        shortfall = (after_float32 - after_bfloat16).clamp_min(0) + (copy_margin - margin).abs()
        # Step 3.
        is_unbroken = margin.maximum(after_float32) <= 0
        near = rows_where(is_unbroken & (margin + _SAFETY_FACTOR * shortfall >= 0))
        repeated = self.repeated(task, eps, proposal, near)
        is_better = true_margin(repeated.images, near) > after_float32
        return replace(repeated, images=pick(is_better, repeated.images, continued))


def _continued(task: AttackTask, eps: float, start: Tensor, margin: Tensor, rows: Tensor) -> Tensor:
    """Return `start`, with these rows improved by a short run of PGD on their `margin`."""
    best = Best(task, margin)
    best.images = start.clone()
    walk = _MarginPGD.for_rows(task, rows, eps, _MEASURING_STEPS, start[rows])
    best.pursue(walk, rows, stop_early=False)
    return best.images


class _MarginPGD(Walk[float]):
    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, model, goal = self.current, self.task.model, self.goal
        if step == self.steps:
            return images, goal.margin(model.logits(images))
        rows = torch.arange(len(images), device=images.device)
        _, margin, gradient = model.differentiate(
            images, lambda logits, rows: goal[rows].margin(logits), rows
        )
        step_size = _FIRST_STEP * self.eps * (1 - step / self.steps)
        self.current = self.project(
            images + step_size * self.task.threat.steepest(gradient, images)
        )
        return images, margin
