"""Projected gradient descent (PGD).

Madry, Makelov, Schmidt, Tsipras and Vladu (2018), "Towards deep learning models resistant to
adversarial attacks": https://arxiv.org/abs/1706.06083. A step is x ← Π(x + α sign(∇L)), where Π
projects onto the ball and [0, 1]. Under other norms, `threat.steepest` replaces the sign.

Departures from the paper:

- The step size is α = ε (1 − k / steps)² at step k, where the paper's is fixed. Long steps cross
  the ball and short ones converge, so there is no step size to tune.
- The first run starts from the clean image, or from the best iterate at a smaller budget, so that
  budgets share work. Only the restarts begin at random.
- The result is the iterate with the highest margin and not the last one, which may be weaker.
- An image leaves its run once it is misclassified, unless `task.past_boundary` is set.
- Cross-entropy is replaced by the log-odds against the label. The gradient has the same direction,
  but cannot round to zero on a confident image. A model's own `attack_loss` takes precedence.
"""

from dataclasses import dataclass

from torch import Tensor

from harness import AttackTask, Ball, Traits
from harness.attacks.common.loss_choice import Loss, logits_and_gradient
from harness.toolkit import Best, SearchAttack, Walk, require_counts


class PGD(SearchAttack):
    """One run from the best image so far, and then runs from random starts on the unbroken images.

    Args:
        steps: The length of each run.
        restarts: The number of runs, including the first.
        loss: "cross-entropy", or "training" for the model's own `training_loss`.
    """

    traits = Traits({"gradients"}, (Ball,), iterative=True, may_stop_early=True, any_task=True)
    _is_by_image = True

    def __init__(self, steps: int = 40, restarts: int = 2, loss: Loss = "cross-entropy") -> None:
        super().__init__()
        require_counts(steps=steps, restarts=restarts)
        self.steps, self.restarts, self.loss = steps, restarts, loss
        self.passes = 2 * steps * restarts

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        for restart in range(self.restarts):
            rows = best.every_row() if task.past_boundary and restart == 0 else best.standing()
            start = task.random_start(eps, restart, rows) if restart else best.images[rows]
            walk = _PGDRun.for_rows(task, rows, eps, self.steps, start, loss=self.loss)
            best.pursue(walk, rows, stop_early=not task.past_boundary)


@dataclass
class _PGDRun(Walk[float]):
    loss: Loss

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, task = self.current, self.task
        if step == self.steps:  # The last iterate needs no gradient.
            return images, self.goal.margin(task.model.logits(images))
        logits, gradient = logits_and_gradient(
            task, images, self.goal.labels, self.goal.targets, self.loss
        )
        step_size = self.eps * (1 - step / self.steps) ** 2
        self.current = self.project(images + step_size * task.threat.steepest(gradient, images))
        return images, self.goal.margin(logits)
