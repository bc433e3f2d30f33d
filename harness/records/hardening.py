"""The record of a hardening. The weights file holds it, and a run's manifest has a copy.

The fields are a stored format. They may be added to, but never renamed or removed.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

FORMAT = 1
WEIGHTS_FILE = "hardened.safetensors"
MODEL_FOLDER = "hardened"
CHECKPOINT_FILE = "hardening.checkpoint"
HARDENING_FILES = (WEIGHTS_FILE, MODEL_FOLDER, CHECKPOINT_FILE)
"""These are the names of all that `harden` adds to a run folder."""

Method = Literal["fast", "pgd", "trades", "certified"]
Problem = Literal["divergence", "collapse", "catastrophic overfitting"]


def hardened_name(model: str) -> str:
    return f"{model}-hardened"


@dataclass(frozen=True)
class Accuracies:
    """One set of weights on the validation images."""

    clean: float
    robust: float
    """The accuracy at the full budget, under the validation attack or by interval bounds."""


@dataclass(frozen=True)
class Validation:
    """The state of training at one point. The first validation is of the original weights."""

    epoch: float
    """The epochs of training so far, including any that a recovery has discarded."""
    budget_share: float
    """The share of the full budget at which training has just attacked."""
    loss: float | None
    """The mean training loss since the previous validation, or None if there is no finite one."""
    current: Accuracies
    averaged: Accuracies | None
    """The running average of the weights. It is None at the start, and after a problem."""
    under_training_attack: float | None
    """The accuracy under the attack that training uses, at the budget that training has reached."""

    def accuracies(self, *, is_averaged: bool) -> Accuracies:
        return self.averaged if is_averaged and self.averaged else self.current


@dataclass(frozen=True)
class Recovery:
    """A problem that a validation found, after which training went back to earlier weights."""

    epoch: float
    problem: Problem
    evidence: str
    remedy: str
    """The words that complete the sentence "Training …"."""

    @property
    def description(self) -> str:
        found = f"At epoch {self.epoch:.3g} there was {self.problem}: {self.evidence}."
        return f"{found} Training {self.remedy}."


@dataclass(frozen=True)
class LongerAttack:
    """A point at which `auto` found its attack too weak, and gave it more steps."""

    epoch: float
    steps: int

    @property
    def description(self) -> str:
        return f"From epoch {self.epoch:.3g}, the attack was PGD with {self.steps} steps."


@dataclass(frozen=True)
class Plan:
    """The choices that are made before training. A recovery may change some of them later."""

    method: Method
    attack_steps: int
    learning_rate: float
    weight_decay: float
    ramp: float
    """The share of the training over which the budget rises from 0."""
    epochs: int
    seconds: float | None
    """Under a time limit, the time for training. The schedules then end early if they must."""
    batch_size: int
    validations: int
    validation_images: int
    training_images: int
    flip: bool
    shift: int
    """The most pixels by which a training image is shifted."""
    reweights: bool
    """Whether the loss is generalised cross-entropy, which gives hopeless images less weight."""
    freezes_batch_norm: bool
    """Whether batch normalisation keeps the original's statistics."""
    bfloat16: bool
    channels_last: bool


@dataclass(frozen=True)
class Hardening:
    model: str
    """The name of the original model."""
    dataset: str
    request: dict[str, Any]
    """The options that decide the training, and hashes of the model and the training images."""
    budgets: dict[str, float]
    """The budget that was trained for, by the threat's name."""
    plan: Plan
    validations: list[Validation]
    recoveries: list[Recovery]
    kept: int
    """The index of the validation whose weights were kept. 0 stands for the original weights."""
    is_averaged: bool
    """Whether the kept weights are the running average."""
    seconds: float
    longer_attacks: list[LongerAttack]
    format: int = FORMAT

    @property
    def hardened(self) -> str:
        return hardened_name(self.model)

    @property
    def kept_original(self) -> bool:
        return self.kept == 0

    def as_json(self) -> str:
        return _ADAPTER.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "Hardening":
        return _ADAPTER.validate_json(text)


_ADAPTER = TypeAdapter(Hardening)
