"""One threat model at the budget that is trained for, with the attack that searches it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask
from harness.core.inference.frozen_model import FrozenModel
from harness.core.threat import Threat
from harness.training.inner_attack import Objective, maximise


@dataclass(frozen=True)
class Adversary:
    threat: Threat
    eps: float
    own_attack: Attack | None = None
    """The attack that a plugin's threat names, if the threat is of no kind that training knows."""

    def attack(
        self,
        model: FrozenModel,
        objective: Objective,
        images: Tensor,
        labels: Tensor,
        budget_share: float,
        step_sizes: Sequence[float],
    ) -> Tensor:
        """Return the attacked images. A threat's own attack chooses its loss and steps itself."""
        eps = budget_share * self.eps
        if self.own_attack is None:
            return maximise(objective, self.threat, images, eps, step_sizes)
        seed = int(torch.randint(2**31, ()))
        task = AttackTask(
            model, images, labels, self.threat, np.arange(len(images)), seed, past_boundary=True
        )
        (proposal,) = self.own_attack.sweep(task, [eps])
        return self.threat.realize(images, proposal.images.detach(), eps).images
