"""The training loss of each method.

fast        Wong, Rice and Kolter (2020), https://arxiv.org/abs/2001.03994
pgd         Madry et al. (2018), https://arxiv.org/abs/1706.06083
trades      Zhang et al. (2019), https://arxiv.org/abs/1901.08573
certified   Gowal et al. (2018), https://arxiv.org/abs/1810.12715
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from harness.core.losses import log_odds
from harness.core.threat import Ball
from harness.hardening.adversary import Adversary
from harness.hardening.interval_bounds import worst_logits
from harness.hardening.trainee import Trainee
from harness.records.hardening import Method
from harness.training.inner_attack import across_the_ball

_FAST_STEP = 1.25
"""Wong et al. take their one step, after a random start, at this multiple of the budget."""
_TRADES_BETA = 6
"""Zhang et al. weight the divergence by this factor for their most robust models."""
_FINAL_Q = 0.5
"""We let q rise from 0 to this value. With a high q early on, whole classes are given up."""
_ATTACK_LEAD = 3
"""In certified training, we let the attack reach the full budget in a third of the ramp."""

LogitsLoss = Callable[[Tensor, Tensor], Tensor]
"""A function from logits and what they should be, to the loss of each image."""


def step_sizes(steps: int) -> list[float]:
    """Return the step sizes of the attack that training uses."""
    return [_FAST_STEP] if steps == 1 else across_the_ball(steps)


@dataclass(frozen=True)
class RobustLoss:
    """A call returns the mean training loss of a batch of clean images."""

    trainee: Trainee
    adversaries: Sequence[Adversary]
    method: Method
    attack_steps: int
    budget_share: float
    clean_weight: float = 0
    """The weight of the loss on clean images, beside 1 − `clean_weight` on the method's loss."""
    progress: float = 0
    """The share of the training that is done."""

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        losses = {"certified": self._certified, "trades": self._trades}
        loss = losses.get(self.method, self._adversarial)(images, labels)
        if not self.clean_weight:
            return loss
        clean = self.trainee.training_loss(images, labels)
        return (1 - self.clean_weight) * loss + self.clean_weight * clean

    def _adversarial(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss on attacked images, which gives less and less weight to hopeless ones.

        A model cannot be robust on every image, and cross-entropy pulls hardest on those where it
        is furthest from that. Weighting each image by p^q, where p is the probability of its label,
        gives the gradient of generalised cross-entropy (Zhang and Sabuncu, 2018,
        https://arxiv.org/abs/1805.07836).
        """
        attacked = self._attack(images, labels, log_odds, labels)
        if self.trainee.has_own_loss:
            return self.trainee.training_loss(attacked, labels)
        logits = self.trainee.training_logits(attacked)
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        weights = (-_FINAL_Q * self.progress * losses.detach()).softmax(0)
        return (weights * losses).sum()

    def _trades(self, images: Tensor, labels: Tensor) -> Tensor:
        trainee = self.trainee
        with torch.no_grad():
            reference = trainee.attacked_logits(images)
        attacked = self._attack(images, labels, _divergence, reference)
        clean = trainee.training_logits(images)
        if trainee.has_own_loss:
            natural = trainee.training_loss(images, labels)
        else:
            natural = nn.functional.cross_entropy(clean, labels)
        return natural + _TRADES_BETA * _divergence(trainee.training_logits(attacked), clean).mean()

    def _certified(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss on the bounds, which takes over from adversarial training in the ramp.

        Gowal et al. start from new weights. The bounds of trained weights are so wide that the
        quickest way to narrow them is to switch most ReLUs off for good. The adversarial loss keeps
        them in use meanwhile.
        """
        (adversary,) = self.adversaries
        assert isinstance(adversary.threat, Ball)
        eps = self.budget_share * adversary.eps
        worst = worst_logits(self.trainee.eval_model, adversary.threat, images, labels, eps)
        verified = nn.functional.cross_entropy(worst, labels)
        if self.budget_share == 1:
            return verified
        weight = math.sqrt(self.budget_share)
        attacking = replace(self, budget_share=min(1, _ATTACK_LEAD * weight), progress=0)
        return weight * verified + (1 - weight) * attacking._adversarial(images, labels)

    def _attack(self, images: Tensor, labels: Tensor, loss: LogitsLoss, truth: Tensor) -> Tensor:
        """Attack a part of the batch under each threat, so that several cost no more than one."""

        def objective(part: Tensor, attacked: Tensor) -> Tensor:
            return loss(self.trainee.attacked_logits(attacked), part)

        count, sizes = len(self.adversaries), step_sizes(self.attack_steps)
        # The order is random, since a small batch may not have an image for every threat.
        order = (self.adversaries[index] for index in torch.randperm(count).tolist())
        parts = zip(order, *(each.chunk(count) for each in (images, labels, truth)), strict=False)
        model, share = self.trainee.eval_model, self.budget_share
        return torch.cat(
            [
                adversary.attack(model, partial(objective, part), x, y, share, sizes)
                for adversary, x, y, part in parts
            ]
        )


def _divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return KL(softmax(reference) ‖ softmax(logits)) for each image."""
    log_p, log_q = reference.log_softmax(1), logits.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)
