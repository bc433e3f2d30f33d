"""The fast gradient sign method (FGSM): x + ε sign(∇L).

Goodfellow, Shlens and Szegedy (2015), "Explaining and harnessing adversarial examples":
https://arxiv.org/abs/1412.6572. Under ℓ2 the step is ε ∇L / ‖∇L‖₂.

Departures from the paper:

- Cross-entropy is replaced by the log-odds against the label. The gradient has the same direction,
  but cannot round to zero on a confident image. A model's own `attack_loss` takes precedence.
- The result is clipped to [0, 1], so that it is still an image.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness import Attack, AttackTask, Proposal, Traits
from harness.attacks.common.loss_choice import Loss, logits_and_gradient
from harness.toolkit import unit_length


def fgsm_step(task: AttackTask, loss: Loss = "cross-entropy") -> Tensor:
    """Return the perturbation for ε = 1, in pixel units. Other budgets are multiples of it."""
    _, gradient = logits_and_gradient(task, task.images, task.labels, task.targets, loss)
    gradient = task.threat.to_pixels(gradient)  # This is the gradient in the budget's units.
    direction = gradient.sign() if task.threat.norm == "linf" else unit_length(gradient)
    return task.threat.to_pixels(direction)


class FGSM(Attack):
    """One gradient step. Its direction does not depend on ε, so one gradient serves all budgets.

    Args:
        loss: "cross-entropy", or "training" for the model's own `training_loss`.
    """

    traits = Traits({"gradients"})
    passes = 0.1

    def __init__(self, loss: Loss = "cross-entropy") -> None:
        self.loss = loss

    def step(self, task: AttackTask) -> Tensor:
        """Return the perturbation for ε = 1, in pixel units."""
        return fgsm_step(task, self.loss)

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        step = self.step(task)
        for eps in budgets:
            yield Proposal(task.images.add(step, alpha=eps).clamp_(0, 1))


class TransferFGSM(FGSM):
    """FGSM on a surrogate. Consecutive models that get the same images share one gradient."""

    traits = Traits({"surrogate"})

    def __init__(self) -> None:
        self._last: tuple[AttackTask, Tensor] | None = None

    def step(self, task: AttackTask) -> Tensor:
        surrogate = task.surrogate
        assert surrogate is not None, "the plan gives every transfer attack a surrogate"
        if self._last is None or not _is_same_task(self._last[0], surrogate):
            self._last = surrogate, fgsm_step(surrogate)
        return self._last[1]


def _is_same_task(one: AttackTask, other: AttackTask) -> bool:
    return (
        one.model is other.model
        and one.threat == other.threat
        and torch.equal(one.labels, other.labels)
        and torch.equal(one.goal.aim, other.goal.aim)
        and torch.equal(one.images, other.images)
    )
