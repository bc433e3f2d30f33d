"""An attack of your own. Its options are set by name, as in --attacks momentum:steps=20."""

import torch
from torch import Tensor

import harness


@harness.register_attack("momentum")
class Momentum(harness.Attack):
    """Iterative FGSM with momentum (Dong et al., 2018)."""

    def __init__(self, steps: int = 10) -> None:
        self.steps = steps

    def perturb(self, task: harness.AttackTask, eps: float) -> Tensor:
        images, velocity = task.images, torch.zeros_like(task.images)
        for _ in range(self.steps):
            gradient = task.model.gradient(images, task.labels)
            velocity += gradient / gradient.abs().sum((1, 2, 3), keepdim=True).clamp_min(1e-30)
            step = 2 * eps / self.steps * task.threat.steepest(velocity)
            images = task.threat.project(images + step, task.images, eps)
        return images
