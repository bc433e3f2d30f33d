"""The training loop. Each epoch is seeded and checkpointed, so resuming changes nothing."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.info import Recipe
from harness.core.losses import predicted
from harness.core.outputs import as_logits, output_kind
from harness.data.splits import Indices, Split, hold_out, shuffled
from harness.training.augment import augment
from harness.training.backward import BackwardPass
from harness.training.checkpoints import resume, save_checkpoint
from harness.training.counters import read_counters
from harness.training.stored import History, State, TrainingFingerprint


@dataclass(frozen=True)
class TrainingJob:
    """A training job holds everything but the model that decides the trained weights."""

    recipe: Recipe
    split: Split
    """A part of this training split is held out for validation."""
    seed: int
    max_images: int | None = None

    @cached_property
    def train_indices(self) -> Indices:
        return hold_out(self.split)[0][: self.max_images]

    @cached_property
    def validation_indices(self) -> Indices:
        return hold_out(self.split)[1]

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.train_indices) // self.recipe.batch_size)

    @property
    def epochs(self) -> int:
        """Return the recipe's epochs, or more if a small data set would get too few steps."""
        return max(self.recipe.epochs, math.ceil(self.recipe.min_steps / self.steps_per_epoch))

    def batch(self, indices: Indices, device: torch.device) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(self.split.labels[indices])
        return self.split.read(indices).to(device), labels.to(device)


def train(
    model: ModelAdapter,
    job: TrainingJob,
    device: torch.device,
    checkpoint: Path,
    report: Callable[[int, History], None],
    fingerprint_of: Callable[[State], TrainingFingerprint | None],
) -> History:
    """Train `model` in place, and return the history of its epochs.

    Args:
        model: The untrained model.
        job: The recipe, the data and the seed.
        device: The device to train on.
        checkpoint: The file to resume from, if it exists, and to write after each epoch.
        report: A function that is called after each step, with the steps and epochs done so far.
        fingerprint_of: A function that gives the training fingerprint for a checkpoint's weights.
    """
    recipe, train_indices, steps = job.recipe, job.train_indices, job.steps_per_epoch
    total_steps = steps * job.epochs
    model.to(device).start_training(len(train_indices))
    optimizer = _optimizer(model, recipe)
    initial_counters = read_counters(model)
    history = resume(checkpoint, model, optimizer)
    backward = BackwardPass(model, recipe.bfloat16 and has_bfloat16(device))
    for epoch in range(len(history), job.epochs):
        started = time.perf_counter()
        epoch_seed = (job.seed * 100_003 + epoch) % 2**32
        torch.manual_seed(epoch_seed)
        model.train()
        total_loss = torch.zeros((), device=device)
        batches = np.array_split(train_indices[shuffled(len(train_indices), epoch_seed)], steps)
        for step, indices in enumerate(batches, start=epoch * steps):
            done = (step + 0.5) / total_steps
            for group in optimizer.param_groups:
                group["lr"] = _learning_rate(recipe, done)
            images, labels = job.batch(indices, device)
            if epoch < job.epochs - recipe.plain_epochs:
                images = augment(images, recipe)
            # The budget grows over the first third of the steps. The full budget from the start
            # makes small networks predict a single class.
            loss = backward(images, labels, recipe.adversarial_eps * min(1, 3 * done))
            optimizer.step()
            # Inside an outer autocast block, torch would keep using its copies of the old weights.
            torch.clear_autocast_cache()
            total_loss += loss
            report(step + 1, history)
        flush_subnormal_momentum(optimizer)
        if not total_loss.isfinite():
            checkpoint.unlink(missing_ok=True)
            raise ModelError(
                f"training diverged in epoch {epoch + 1}: the loss is not finite. Nothing was "
                "cached. Lower the recipe's learning rate, or try another --seed."
            )
        history.append(
            {
                "epoch": epoch + 1,
                "loss": total_loss.item() / steps,
                "validation_accuracy": float(validate(model, job, device).mean()),
                "seconds": time.perf_counter() - started,
            }
        )
        changed_counters = dict(read_counters(model).items() - initial_counters.items())
        fingerprint = fingerprint_of(model.state_dict())
        save_checkpoint(checkpoint, model, optimizer, history, changed_counters, fingerprint)
    model.zero_grad()
    accuracy = history[-1]["validation_accuracy"]
    if not _beats_guessing(accuracy, job):
        checkpoint.unlink(missing_ok=True)
        raise ModelError(
            f"it failed to learn: {accuracy:.1%} on the validation images is not clearly "
            "better than guessing. Nothing was cached. Check the labels, or raise --epochs."
        )
    return history


def _learning_rate(recipe: Recipe, done: float) -> float:
    """Return the learning rate once the share `done` of the steps is over."""
    if recipe.schedule == "constant":
        return recipe.learning_rate
    return recipe.learning_rate * one_cycle(done, warm_up=0.15)  # The share is our choice.


def one_cycle(done: float, warm_up: float) -> float:
    """Return a factor that rises linearly to 1 over the share `warm_up`, and then falls to 0."""
    return min(done / warm_up, (1 - done) / (1 - warm_up))


def _optimizer(model: ModelAdapter, recipe: Recipe) -> torch.optim.Optimizer:
    """Return AdamW with weight decay on weight matrices, but not on biases or a GP's parameters."""
    decayed: dict[str, Any] = {"params": [], "weight_decay": recipe.weight_decay}
    others: dict[str, Any] = {"params": [], "weight_decay": 0}
    for name, parameter in model.named_parameters():
        group = decayed if name.endswith("weight") and parameter.ndim > 1 else others
        group["params"].append(parameter)
    return torch.optim.AdamW([decayed, others], betas=recipe.betas, fused=True)


def flush_subnormal_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Set to zero the momentum that is too small to move a weight, and that slows a CPU down.

    The momentum of a dead ReLU's weights decays to a subnormal number, and rounding keeps it there.
    """
    for state in optimizer.state.values():
        momentum = state["exp_avg"]
        momentum.masked_fill_(momentum.abs() < torch.finfo(torch.float32).smallest_normal, 0)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 natively, and not by slow emulation."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def validate(model: ModelAdapter, job: TrainingJob, device: torch.device) -> NDArray[np.bool_]:
    """Return whether each validation image is classified correctly."""
    frozen = FrozenModel(model.eval(), job.recipe.batch_size)
    indices = job.validation_indices
    parts = np.array_split(indices, math.ceil(len(indices) / job.recipe.batch_size))
    scores = torch.cat([frozen.scores(job.split.read(part).to(device)).cpu() for part in parts])
    predictions = predicted(as_logits(scores, output_kind(scores)))
    return (predictions == torch.from_numpy(job.split.labels[indices])).numpy()


def _beats_guessing(accuracy: float, job: TrainingJob) -> bool:
    """Return whether the accuracy exceeds the share of the commonest class by two standard errors.

    A tiny validation split could make that impossible, so halfway to 100% is enough too.
    """
    labels = job.split.labels[job.validation_indices]
    guess = np.bincount(labels).max() / len(labels)
    standard_error = math.sqrt(guess * (1 - guess) / len(labels))
    return bool(accuracy >= min(guess + 2 * standard_error, (1 + guess) / 2))
