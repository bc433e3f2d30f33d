"""The training loop of `harden`. Each update is seeded by its number, so resuming changes nothing.

Training is cut into equal stretches, each of which ends in a validation. A sound validation makes
its weights the ones to fall back on, and may make them the best so far. A validation that shows a
problem sends training back to the previous one, with changed hyperparameters.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.config.settings import HardenSettings
from harness.core.info import Recipe
from harness.data.splits import Indices, shuffled
from harness.hardening.adversary import Adversary
from harness.hardening.images import Images
from harness.hardening.losses import RobustLoss
from harness.hardening.optimiser import make_optimisers
from harness.hardening.planning import backward_pass
from harness.hardening.recovery import (
    Hyperparameters,
    auto_attack_steps,
    diagnose,
    remedy,
    steer_budget,
)
from harness.hardening.state import STATE, State
from harness.hardening.trainee import Trainee, Weights
from harness.hardening.validation import Outcome, Validator
from harness.records.hardening import LongerAttack, Plan, Problem, Recovery
from harness.runtime.environment import seed_everything
from harness.runtime.progress import Messenger
from harness.training.augment import augment
from harness.training.checkpoints import write_saved
from harness.training.loop import has_bfloat16, one_cycle

# These constants are our choice.
_WARM_UP = 0.1
"""The learning rate rises over this share of the training, and then falls linearly to 0."""
_AVERAGED_SHARE = 0.05
"""The running average of the weights spans about this share of the training."""
_STEERING_STARTS = 0.5
"""`--max-clean-loss` acts from this point on. Before it, the high learning rate costs accuracy."""
_MOST_RECOVERIES = 8
_SECONDS_BETWEEN_SAVES = 60


class Training:
    """One hardening of a trainee. `run` leaves the trainee with the best weights.

    Args:
        trainee: The model, with its original weights.
        images: The training and validation images.
        adversaries: The threats to train against.
        plan: The choices that were made before training.
        settings: The options of the command.
        messenger: Where progress and recoveries are shown.
    """

    def __init__(
        self,
        trainee: Trainee,
        images: Images,
        adversaries: Sequence[Adversary],
        plan: Plan,
        settings: HardenSettings,
        messenger: Messenger,
    ) -> None:
        self.trainee, self.images, self.adversaries, self.plan = trainee, images, adversaries, plan
        self.settings, self.messenger = settings, messenger
        trainee.use_precision(bfloat16=plan.bfloat16, channels_last=plan.channels_last)
        trainee.freezes_batch_norm = plan.freezes_batch_norm
        self.state = State(plan, Hyperparameters.of(plan), settings.max_clean_loss)
        self.backward = backward_pass(trainee, plan.batch_size, settings)
        validation = images.validation[: plan.validation_images]
        self.validator = Validator(trainee, adversaries, plan.method, images, validation)
        self.original = self.best = self.fallback = trainee.copy_weights()
        self._start_from_fallback()

    def resume(self, saved: dict[str, Any]) -> None:
        self.state = STATE.validate_python(saved["state"])
        self.best, self.fallback = saved["best"], saved["fallback"]
        self.average = {
            key: value.to(self.trainee.device) for key, value in saved["average"].items()
        }
        self.trainee.load_weights(saved["current"])
        for optimiser, state in zip(self.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    def run(self, checkpoint: Path, request: dict[str, Any], title: str) -> State:
        """Train to the end, and write `checkpoint` on the way. `request` is stored in it."""
        state = self.state
        started = last_save = time.monotonic()
        earlier_seconds = state.seconds
        if not state.validations:
            original = self.validator.measure(self.plan.attack_steps)
            state.record(original, budget_share=0, averaged=None)
            state.has_learned = original.beats_guessing
            state.fallback_robust = original.accuracies.robust
            state.seconds = state.start_seconds = time.monotonic() - started
        with self.messenger.progress(title, 1) as show:
            while state.stretches < self.plan.validations and not state.gave_up:
                budget_share = self._update()
                state.seconds = earlier_seconds + time.monotonic() - started
                has_diverged = not math.isfinite(state.losses[-1])
                is_due = has_diverged or state.stretches_done > state.stretches
                if is_due:
                    self._validate(budget_share)
                    state.stretches = state.stretches_done
                if is_due or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
                    self._save(checkpoint, request)
                    last_save = time.monotonic()
                show(state.progress, self._status())
        self.trainee.load_weights(self.best)
        return state

    def _update(self) -> float:
        """Train on one batch, and return the share of the budget at which it was attacked."""
        state, plan, values = self.state, self.plan, self.state.hyperparameters
        # The schedules are read at the middle of the update, so that none has a rate of 0.
        done = min(1, state.progress + 0.5 / (plan.epochs * state.updates_per_epoch))
        rate = values.learning_rate * one_cycle(done, _WARM_UP)
        # Interval bounds of an ordinary model are vast at even a small budget, so it starts slowly.
        exponent = 2 if plan.method == "certified" else 1
        budget_share = min((done / values.ramp) ** exponent, values.most_budget)

        epoch, index = divmod(state.updates, state.updates_per_epoch)
        order = _order(len(self.images.training), self._seed(epoch))
        batch = order[index * plan.batch_size : (index + 1) * plan.batch_size]
        images, labels = self.images.read(self.images.training[batch])
        seed_everything(self._seed(state.updates))
        images = augment(images, Recipe(shift=plan.shift, flip=plan.flip))
        loss = RobustLoss(
            self.trainee,
            self.adversaries,
            plan.method,
            values.attack_steps,
            budget_share,
            values.clean_weight,
            progress=done,
        )
        state.losses.append(self.backward.with_loss(loss, images, labels).item())
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
        state.updates += 1
        state.surviving_updates += 1
        self._update_average()
        return budget_share

    def _seed(self, number: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, number]).generate_state(1)[0])

    def _update_average(self) -> None:
        span = _AVERAGED_SHARE * self.state.surviving_updates / self.state.progress
        for key, value in self.trainee.adapter.state_dict().items():
            if value.is_floating_point():
                self.average[key].lerp_(value, min(1, 1 / span))
            else:
                self.average[key].copy_(value)

    def _validate(self, budget_share: float) -> None:
        state, values = self.state, self.state.hyperparameters
        self.trainee.adapter.zero_grad()
        current_weights = self.trainee.copy_weights()
        current = self.validator.measure(values.attack_steps, budget_share)
        problem = diagnose(
            current,
            is_finite=math.isfinite(sum(state.losses)),
            has_learned=state.has_learned,
            last_robust=state.fallback_robust,
            attack_steps=values.attack_steps,
        )
        if problem:
            state.record(current, budget_share, averaged=None)
            self._recover(*problem)
            return
        self.trainee.load_weights(self.average)
        averaged = self.validator.measure(values.attack_steps)
        state.record(current, budget_share, averaged)
        if state.is_best(averaged):
            self._keep(self.trainee.copy_weights(), is_averaged=True)
        if state.is_best(current):
            self._keep(current_weights, is_averaged=False)
        self.trainee.load_weights(current_weights)
        self.fallback, state.fallback_updates = current_weights, state.surviving_updates
        state.fallback_robust = current.accuracies.robust
        state.has_learned |= current.beats_guessing
        self._adapt(current, averaged, budget_share)

    def _adapt(self, current: Outcome, averaged: Outcome, budget_share: float) -> None:
        """Change the budget or the attack, if a sound validation calls for that."""
        state, values = self.state, self.state.hyperparameters
        if state.max_clean_loss is not None and state.progress >= _STEERING_STARTS:
            is_within = state.is_within_clean_loss(current) or state.is_within_clean_loss(averaged)
            state.hyperparameters = steer_budget(values, budget_share, is_within=is_within)
        steps = auto_attack_steps(current, values.attack_steps)
        if self.settings.method == "auto" and steps > values.attack_steps and state.progress < 1:
            state.hyperparameters = replace(state.hyperparameters, attack_steps=steps)
            state.longer_attacks.append(LongerAttack(state.epoch, steps))
            self.messenger.say(state.longer_attacks[-1].description)

    def _keep(self, weights: Weights, *, is_averaged: bool) -> None:
        self.best = weights
        self.state.kept, self.state.is_averaged = len(self.state.validations) - 1, is_averaged

    def _recover(self, problem: Problem, evidence: str) -> None:
        state = self.state
        is_out_of_time = state.seconds >= (self.plan.seconds or math.inf)
        state.gave_up = is_out_of_time or len(state.recoveries) == _MOST_RECOVERIES
        state.hyperparameters, change = remedy(problem, state.hyperparameters)
        # Weights that collapse twice may be damaged already, although they passed a validation.
        if problem == "collapse" and any(old.problem == problem for old in state.recoveries):
            self.fallback, state.fallback_updates = self.original, 0
            state.fallback_robust = state.validations[0].current.robust
        where = "last sound" if state.fallback_updates else "original"
        change = f"went back to the {where} weights, and on with {change}"
        recovery = Recovery(
            state.epoch, problem, evidence, "ended there" if state.gave_up else change
        )
        state.recoveries.append(recovery)
        self.messenger.say(recovery.description)
        state.surviving_updates = state.fallback_updates
        self._start_from_fallback()

    def _start_from_fallback(self) -> None:
        trainee = self.trainee
        trainee.load_weights(self.fallback)
        self.average = trainee.copy_weights()
        self.optimisers = make_optimisers(
            trainee.adapter,
            trainee.parameters,
            self.plan.weight_decay,
            bfloat16=has_bfloat16(trainee.device),
        )

    def _save(self, checkpoint: Path, request: dict[str, Any]) -> None:
        weights = {"best": self.best, "fallback": self.fallback, "average": self.average}
        content = {
            "request": request,
            "state": STATE.dump_python(self.state),
            "current": self.trainee.adapter.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }
        write_saved(checkpoint, content | weights)

    def _status(self) -> str:
        latest = self.state.validations[-1].current
        accuracies = f"{latest.clean:.1%} clean, {latest.robust:.1%} robust"
        return f"epoch {self.state.epoch:.1f}, validation {accuracies}"


@lru_cache(maxsize=1)
def _order(count: int, seed: int) -> Indices:
    return shuffled(count, seed)
