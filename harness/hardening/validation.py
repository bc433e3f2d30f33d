"""Measuring weights on the validation images, with an attack that is stronger than training's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.core.losses import log_odds, margin, predicted
from harness.core.threat import Ball
from harness.data.splits import Indices
from harness.hardening.adversary import Adversary
from harness.hardening.images import Images
from harness.hardening.interval_bounds import worst_logits
from harness.hardening.losses import LogitsLoss, step_sizes
from harness.hardening.trainee import Trainee
from harness.records.hardening import Accuracies, Method
from harness.records.schema import Array
from harness.runtime.environment import seed_everything

_LEAST_STEPS = 10
"""Wong et al. (2020) find that even five steps of PGD reveal catastrophic overfitting."""


def validation_steps(training_steps: int) -> int:
    return max(_LEAST_STEPS, 2 * training_steps)


@dataclass(frozen=True)
class Outcome:
    """Whether each validation image is classified correctly, under each condition."""

    labels: Array
    clean: Array
    robust: Array
    """The condition is the validation attack at the full budget, or else the interval bounds."""
    under_training_attack: Array
    under_stronger_attack: Array
    """These two conditions are at the budget that training has reached."""

    @property
    def accuracies(self) -> Accuracies:
        return Accuracies(float(self.clean.mean()), float(self.robust.mean()))

    @property
    def beats_guessing(self) -> bool:
        """Whether the mean accuracy of the classes is two standard errors above chance.

        Plain accuracy would pass a model that always names the commonest class. Few images could
        put the bar out of reach, so halfway from chance to 100% is enough too.
        """
        classes, counts = np.unique(self.labels, return_counts=True)
        if len(classes) == 1:
            return bool(self.clean.mean() > 0.5)
        mean = np.mean([self.clean[self.labels == label].mean() for label in classes])
        chance = 1 / len(classes)
        error = math.sqrt(chance * (1 - chance) * (1 / counts).sum()) / len(classes)
        return bool(mean >= min(chance + 2 * error, (1 + chance) / 2))


@dataclass(frozen=True)
class Validator:
    trainee: Trainee
    adversaries: Sequence[Adversary]
    method: Method
    images: Images
    indices: Indices

    def measure(self, attack_steps: int, budget_share: float = 1) -> Outcome:
        """Measure the trainee's present weights, given how training now attacks."""
        seed_everything(0)  # All weights meet the same random starts.
        batches = self.images.batches(self.indices, self.trainee.eval_model.batch_size)
        parts = [self._measure_batch(x, y, attack_steps, budget_share) for x, y in batches]
        return Outcome(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))

    def _measure_batch(
        self, images: Tensor, labels: Tensor, attack_steps: int, budget_share: float
    ) -> tuple[Tensor, ...]:
        clean = predicted(self.trainee.eval_model.logits(images)) == labels
        if self.method == "certified":
            return labels, clean, clean & self._verified(images, labels), clean, clean

        def survivors(among: Tensor, loss: LogitsLoss, share: float, sizes: list[float]) -> Tensor:
            among = among.clone()
            for adversary in self.adversaries:
                if len(rows := among.nonzero()[:, 0]):
                    x, y = images[rows], labels[rows]
                    model, objective = self.trainee.eval_model, self._objective(loss, y)
                    attacked = adversary.attack(model, objective, x, y, share, sizes)
                    among[rows] = predicted(model.logits(attacked)) == y
            return among

        # The stronger attack has more steps, which shrink, and a loss that training does not use.
        steps = validation_steps(attack_steps)
        shrinking = [(steps - step) / steps for step in range(steps)]
        weak = survivors(clean, log_odds, budget_share, step_sizes(attack_steps))
        strong = survivors(weak, margin, budget_share, shrinking)
        robust = strong if budget_share == 1 else survivors(strong, margin, 1, shrinking)
        return labels, clean, robust, weak, strong

    def _objective(self, loss: LogitsLoss, labels: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda images: loss(self.trainee.eval_model._logits_with_graph(images), labels)

    @torch.no_grad()
    def _verified(self, images: Tensor, labels: Tensor) -> Tensor:
        (adversary,) = self.adversaries
        assert isinstance(adversary.threat, Ball)
        worst = worst_logits(
            self.trainee.eval_model, adversary.threat, images, labels, adversary.eps
        )
        return margin(worst, labels) < 0
