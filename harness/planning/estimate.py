"""`--dry-run`: the plan, with times scaled up from a few timed passes. Nothing is written."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from harness.core.attack import AttackTask
from harness.data.splits import shuffled
from harness.planning.inputs import Inputs
from harness.planning.model_plan import ModelPlan, Step
from harness.planning.models import build_models, for_each_model, probe_models
from harness.planning.plan import make_plan
from harness.planning.protocol import Protocol
from harness.runtime.journal import Journal
from harness.subjects.subject import Subject
from harness.training.augment import PGD_STEPS

_CORRUPTED_IMAGES = 2


@dataclass(frozen=True)
class Estimate:
    dataset: str
    model: str
    work: str
    seconds: float
    certain: bool = True
    """False for work that the first results may or may not call for."""


def estimate(inputs: Inputs, journal: Journal) -> list[Estimate]:
    estimates: list[Estimate] = []

    def add_training(subject: Subject, protocol: Protocol) -> None:
        estimates.extend(_training(subject, protocol))

    groups = for_each_model(build_models(inputs, journal), journal, add_training)
    for model in make_plan(inputs, probe_models(groups, journal), journal).models:
        timing = partial(estimates.extend, _attacks(model))
        journal.attempt(model.subject.name, model.protocol.name, timing)
    return estimates


def _training(subject: Subject, protocol: Protocol) -> Iterator[Estimate]:
    if not (job := subject.built.job):
        return
    if subject.weights.load_cached():
        yield Estimate(protocol.name, subject.name, "load cached weights", 0)
        return
    images, labels = _one_batch(subject)
    trainee = copy.deepcopy(subject.model.adapter).requires_grad_()
    update = _seconds(lambda: trainee.training_loss(images, labels).backward())
    if job.recipe.adversarial_eps:
        update += 2 * PGD_STEPS * _seconds(lambda: subject.model.logits(images).cpu())
    seconds = update / len(images) * job.epochs * len(job.fit)
    yield Estimate(protocol.name, subject.name, f"train {job.epochs} epochs", seconds)


def _attacks(plan: ModelPlan) -> Iterator[Estimate]:
    subject, protocol, model = plan.subject, plan.protocol, plan.subject.model
    images, count, budgets = _one_batch(subject)[0], len(protocol.indices), len(plan.sweep.budgets)
    forward = _seconds(lambda: model.logits(images).cpu()) / len(images)
    verdict = _seconds(lambda: model.predict(images).logits.cpu()) / len(images)
    # With few images, the fixed cost of a call outweighs that of the images in it.
    call = _seconds(lambda: model.logits(images[:1]).cpu())
    one_pass = count * forward + math.ceil(count / model.batch_size) * call
    for stage in plan.stages:
        for step in stage.steps:
            passes = step.attack.passes_for(
                plan.sweep.threat, plan.sweep.budgets, subject.past_boundary
            )
            which = f"the survivors of {count:,}" if step.cumulative else f"{count:,}"
            under = f" under {plan.threat.name}" * (len(protocol.sweeps) > 1)
            at = "1 budget" if budgets == 1 else f"{budgets} budgets"
            work = f"{step.attack.name}{under}: {which} images at {at}"
            seconds = count * budgets * verdict + passes * one_pass
            if not plan.threat.adversarial and subject is plan.group.subjects[0]:
                seconds += count * _corrupting(plan, step, images[:_CORRUPTED_IMAGES])
            yield Estimate(protocol.name, subject.name, work, seconds, stage.when is None)


def _corrupting(plan: ModelPlan, step: Step, images: Tensor) -> float:
    """The seconds for one image at all budgets. They are spent once, for all models."""
    labels, seeds = images.new_zeros(len(images)).long(), itertools.count()
    task = AttackTask(plan.subject.model, images, labels, plan.threat, shuffled(len(images), 0))

    def corrupt() -> None:
        sweep = step.attack.attack.sweep(replace(task, seed=next(seeds)), plan.sweep.budgets)
        for eps, proposal in zip(plan.sweep.budgets, sweep, strict=False):
            plan.threat.realize(images, proposal.images, eps)

    return _seconds(corrupt) / len(images)


def _one_batch(subject: Subject) -> tuple[Tensor, Tensor]:
    if subject.may_be_a_service:
        return subject.labelled_probe()
    view = subject.view(subject.data.test)
    indices = shuffled(len(view), 0)[: subject.model.batch_size]
    return view.read(indices).to(subject.device), subject.labels(view, indices).to(subject.device)


def _seconds(action: Callable[[], object]) -> float:
    action()  # the first call pays for warming up
    started = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started
