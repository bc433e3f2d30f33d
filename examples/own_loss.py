"""An attack that differentiates its own loss, and shares its work between budgets."""

from collections.abc import Iterator, Sequence

import torch

import harness


@harness.register_attack("margin-ascent")
class MarginAscent(harness.Attack):
    """Raises the best rival's lead over the true class, the loss of Carlini and Wagner (2017)."""

    traits = harness.Traits(needs={"gradients"}, threats=[harness.Ball], iterative=True)

    def __init__(self, steps: int = 20) -> None:
        self.steps = steps

    def sweep(
        self, task: harness.AttackTask, budgets: Sequence[float]
    ) -> Iterator[harness.Proposal]:
        images, model = task.images, task.model.module
        for eps in budgets:  # each budget goes on from where the smaller one ended
            for step in range(self.steps):
                images = images.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(task.goal.margin(model(images)).sum(), images)
                stride = eps * (1 - step / self.steps) * task.threat.steepest(gradient, images)
                images = task.threat.project(images.detach() + stride, task.images, eps)
            yield harness.Proposal(images)
