"""The option `loss` of FGSM and PGD."""

from typing import Literal

from torch import Tensor

from harness import AttackTask

Loss = Literal["cross-entropy", "training"]


def logits_and_gradient(
    task: AttackTask, images: Tensor, labels: Tensor, loss: Loss
) -> tuple[Tensor, Tensor]:
    """A model's own `attack_loss` takes the place of cross-entropy."""
    if loss == "training":
        return task.model.differentiate_training_loss(images, labels)
    logits, _, gradient = task.model.differentiate(images, None, labels)
    return logits, gradient
