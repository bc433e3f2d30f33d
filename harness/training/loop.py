"""The training loop. Each epoch is seeded and checkpointed, so resuming changes nothing."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError
from harness.core.info import Recipe
from harness.core.losses import predicted
from harness.core.target import Target, out_of_memory
from harness.data.splits import Indices, Split, hold_out, shuffled
from harness.training.augment import augment, perturb
from harness.training.checkpoints import load_checkpoint, save_checkpoint

History = list[dict[str, float]]


@dataclass(frozen=True)
class Job:
    """One model's training: `fit` indexes the images of `split` that it may learn from."""

    recipe: Recipe
    split: Split
    seed: int
    most_images: int | None = None

    @property
    def fit(self) -> Indices:
        return hold_out(self.split)[0][: self.most_images]

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.fit) // self.recipe.batch_size)

    @property
    def epochs(self) -> int:
        return max(self.recipe.epochs, math.ceil(self.recipe.min_steps / self.steps_per_epoch))


def train(
    model: ModelAdapter,
    job: Job,
    device: torch.device,
    checkpoint: Path,
    report: Callable[[int, History], None],
) -> History:
    """Train `model` in place. `report` hears the number of steps done after each one."""
    recipe, fit, steps = job.recipe, job.fit, job.steps_per_epoch
    total = steps * job.epochs
    model.to(device).start_training(len(fit))
    optimizer = _optimizer(model, recipe)
    history: History = load_checkpoint(checkpoint, model, optimizer)
    backward = _Backward(model, recipe.bfloat16 and _has_bfloat16(device))
    for epoch in range(len(history), job.epochs):
        started = time.perf_counter()
        epoch_seed = (job.seed * 100_003 + epoch) % 2**32
        torch.manual_seed(epoch_seed)
        model.train()
        summed = torch.zeros((), device=device)
        batches = np.array_split(fit[shuffled(len(fit), epoch_seed)], steps)
        for step, indices in enumerate(batches, start=epoch * steps):
            done = (step + 0.5) / total
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate * _one_cycle(done)
            images = job.split.read(indices).to(device)
            if epoch < job.epochs - recipe.plain_epochs:
                images = augment(images, recipe)
            labels = torch.from_numpy(job.split.labels[indices]).to(device)
            # The full budget from the first step makes small networks predict one class.
            loss = backward(images, labels, recipe.adversarial_eps * min(1, 3 * done))
            optimizer.step()
            # Inside an outer autocast block, torch would keep using its copies of the old weights.
            torch.clear_autocast_cache()
            summed += loss
            report(step + 1, history)
        if not summed.isfinite():
            checkpoint.unlink(missing_ok=True)
            raise ModelError(
                f"training diverged in epoch {epoch + 1}: the loss is not finite. Nothing was "
                "cached. Lower the recipe's learning rate, or try another --seed."
            )
        history.append(
            {
                "epoch": epoch + 1,
                "loss": summed.item() / steps,
                "validation_accuracy": _validation_accuracy(model, job, device),
                "seconds": time.perf_counter() - started,
            }
        )
        save_checkpoint(checkpoint, model, optimizer, history)
    model.zero_grad()
    return history


@dataclass
class _Backward:
    """Fills the gradients for one batch, in smaller pieces from when memory first runs out."""

    model: ModelAdapter
    bfloat16: bool
    pieces: int = 1

    def __call__(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        while True:
            self.model.zero_grad()
            parts = zip(images.chunk(self.pieces), labels.chunk(self.pieces), strict=True)
            try:
                return torch.stack([self._piece(*part, eps, len(images)) for part in parts]).sum()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or self.pieces >= len(images):
                    raise
                self.pieces *= 2

    def _piece(self, images: Tensor, labels: Tensor, eps: float, whole: int) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            if eps:
                images = perturb(self.model, images, labels, eps)
            loss = self.model.training_loss(images, labels) * (len(images) / whole)
        loss.backward()
        return loss.detach()


def _one_cycle(done: float) -> float:
    """A linear rise over the first 15% of the steps, then a linear fall to zero."""
    return min(done / 0.15, (1 - done) / 0.85)


def _optimizer(model: ModelAdapter, recipe: Recipe) -> torch.optim.Optimizer:
    """AdamW that decays weight matrices only, and not biases or a GP's parameters."""
    decayed: list[Any] = []
    others: list[Any] = []
    for name, parameter in model.named_parameters():
        (decayed if name.endswith("weight") and parameter.ndim > 1 else others).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": recipe.weight_decay},
        {"params": others, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _validation_accuracy(model: ModelAdapter, job: Job, device: torch.device) -> float:
    target, held = Target(model.eval(), job.recipe.batch_size), hold_out(job.split)[1]
    predictions = [
        predicted(target.logits(job.split.read(part).to(device))).cpu().numpy()
        for part in np.array_split(held, math.ceil(len(held) / job.recipe.batch_size))
    ]
    return float(np.mean(np.concatenate(predictions) == job.split.labels[held]))
