"""How far a hardening has come, what its validations have shown, and which weights are the best."""

import math
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from harness.hardening.recovery import Hyperparameters
from harness.hardening.validation import Outcome
from harness.records.hardening import Accuracies, LongerAttack, Plan, Recovery, Validation


@dataclass
class State:
    """All that a checkpoint holds beside tensors."""

    plan: Plan
    hyperparameters: Hyperparameters
    max_clean_loss: float | None
    updates: int = 0
    """All updates so far, including those that a recovery has discarded."""
    surviving_updates: int = 0
    """The updates that have led to the current weights."""
    fallback_updates: int = 0
    """The updates that have led to the weights to fall back on."""
    fallback_robust: float = 0
    """The robust accuracy of those weights."""
    seconds: float = 0
    start_seconds: float = 0
    """The time that passed before the first update, which the schedules leave out."""
    stretches: int = 0
    """The stretches of the training that lie behind the last validation."""
    losses: list[float] = field(default_factory=list)
    """The training losses since the last validation."""
    has_learned: bool = False
    """Whether any validated weights were better than guessing."""
    validations: list[Validation] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)
    kept: int = 0
    """The index of the validation with the best weights so far."""
    is_averaged: bool = False
    longer_attacks: list[LongerAttack] = field(default_factory=list)
    gave_up: bool = False

    @property
    def best(self) -> Accuracies:
        return self.validations[self.kept].accuracies(is_averaged=self.is_averaged)

    @property
    def updates_per_epoch(self) -> int:
        return self.plan.training_images // self.plan.batch_size

    @property
    def epoch(self) -> float:
        return self.updates / self.updates_per_epoch

    @property
    def progress(self) -> float:
        """The share of the training that is done, by updates or by time, whichever is more."""
        by_updates = self.surviving_updates / (self.plan.epochs * self.updates_per_epoch)
        if self.plan.seconds is None:
            return by_updates
        # Even with no time left, we train for a second.
        allowed = max(self.plan.seconds - self.start_seconds, 1)
        return min(1, max(by_updates, (self.seconds - self.start_seconds) / allowed))

    @property
    def stretches_done(self) -> int:
        return math.floor(self.progress * self.plan.validations)

    def record(self, current: Outcome, budget_share: float, averaged: Outcome | None) -> None:
        losses, is_attacked = self.losses, self.plan.method != "certified"
        validation = Validation(
            epoch=self.epoch,
            budget_share=budget_share,
            loss=sum(losses) / len(losses) if losses and math.isfinite(sum(losses)) else None,
            current=current.accuracies,
            averaged=averaged.accuracies if averaged else None,
            under_training_attack=float(current.under_training_attack.mean())
            if is_attacked and losses
            else None,
        )
        self.validations.append(validation)
        losses.clear()

    def is_within_clean_loss(self, outcome: Outcome) -> bool:
        loss = self.validations[0].current.clean - outcome.accuracies.clean
        most = self.max_clean_loss
        return most is None or loss <= most or math.isclose(loss, most)

    def is_best(self, outcome: Outcome) -> bool:
        """Prefer the more robust weights, unless chance could explain their lead.

        Within one standard error, the higher sum of clean and robust accuracy decides. Under
        `--max-clean-loss` the user has said what clean accuracy is worth, so any lead counts.
        """
        # A constant answer is robust on the images of its class, so it must never be the best.
        if not (outcome.beats_guessing and self.is_within_clean_loss(outcome)):
            return False
        new, old = outcome.accuracies, self.best
        if new.robust <= self.validations[0].current.robust:
            return False
        error = math.sqrt(old.robust * (1 - old.robust) / len(outcome.robust))
        if abs(new.robust - old.robust) > (error if self.max_clean_loss is None else 0):
            return new.robust > old.robust
        return new.robust + new.clean >= old.robust + old.clean


STATE = TypeAdapter(State)
