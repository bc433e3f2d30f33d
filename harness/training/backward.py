"""The forward and backward pass of one training batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter, logits_of
from harness.core.inference.torch_errors import out_of_memory
from harness.threats.linf import Linf
from harness.training.inner_attack import across_the_ball, maximise

BatchLoss = Callable[[Tensor, Tensor], Tensor]
"""A function from images and their labels to their mean loss."""
RECIPE_ATTACK_STEPS = 7
"""Madry et al. (2018) train their CIFAR-10 model against PGD with this many steps."""


@dataclass
class BackwardPass:
    """A call fills the model's gradients for one batch, and returns the loss.

    Whenever memory runs out, this and all later batches are cut into twice as many micro-batches,
    whose gradients are accumulated.
    """

    model: ModelAdapter
    bfloat16: bool
    micro_batches: int = 1

    def __call__(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        """Use the model's own loss, on images that are attacked within the ℓ∞ budget `eps`."""
        return self.with_loss(partial(self._recipe_loss, eps), images, labels)

    def with_loss(self, loss: BatchLoss, images: Tensor, labels: Tensor) -> Tensor:
        while True:
            self.model.zero_grad()
            count = self.micro_batches
            parts = zip(images.chunk(count), labels.chunk(count), strict=True)
            try:
                losses = [_accumulate(loss(x, y) * (len(x) / len(images))) for x, y in parts]
                return torch.stack(losses).sum()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or count >= len(images):
                    raise
                self.micro_batches *= 2

    def _recipe_loss(self, eps: float, images: Tensor, labels: Tensor) -> Tensor:
        def objective(attacked: Tensor) -> Tensor:
            logits = logits_of(self.model, attacked)
            return nn.functional.cross_entropy(logits, labels, reduction="none")

        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            if eps:
                steps = across_the_ball(RECIPE_ATTACK_STEPS)
                images = maximise(objective, Linf(), images, eps, steps)
            return self.model.training_loss(images, labels)


def _accumulate(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()
