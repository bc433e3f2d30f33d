"""Estimates the time of each step of a plan, for `--dry-run` and the announcements.

A pilot is a real run of the attacks on a few images, whose times are scaled up. Where no pilot can
run, a few timed passes are multiplied by each attack's usual number of passes.
"""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from harness.core.attack import AttackTask
from harness.core.threat import Ball
from harness.data.splits import shuffled
from harness.loading.groups import for_each_model
from harness.loading.loaded_model import LoadedModel
from harness.loading.models import add_smoothed_models, build_models, probe_models
from harness.loading.run_inputs import RunInputs
from harness.planning.budget_search import search_budgets
from harness.planning.model_plan import ModelPlan, PlannedAttack
from harness.planning.plan import Plan, make_plan, one_plan_per_model
from harness.protocol.data_protocol import Protocol
from harness.records.manifest import AUDIT_SIZE
from harness.records.schema import CLEAN, NO_THREAT
from harness.runtime.journal import Journal
from harness.training.backward import RECIPE_ATTACK_STEPS, BackwardPass
from harness.training.loop import has_bfloat16
from harness.training.universal import images_in_a_step
from harness.verification.contract import VerificationQuery

# The constants below are our rough choices. They affect only estimates of time.
_CORRUPTED_IMAGES = 2
_CERTIFIED_IMAGES = 4
"""Corruptions and certifiers are slow, so they are timed on only this many images."""
_SECONDS_FOR_A_REPORT = 3
_SECONDS_FOR_EACH_PLAN = 2
"""The report takes this much longer for each model under each threat, mostly for its figures."""
_PILOT_SECONDS = 8
"""A pilot gets as many images as fit in this time, if each takes `_PILOT_PASSES` passes."""
_PILOT_PASSES = 500
PILOT_IMAGES = (4, 100)
"""These are the fewest and the most images of a pilot."""
_GROWTH_OF_CALLS = 0.5
"""A slice's calls are taken to grow as this power of its size, because a larger slice is likelier
to hold an image that needs many steps."""


@dataclass(frozen=True)
class Estimate:
    dataset: str
    model: str
    work: str
    seconds: float
    certain: bool = True
    """False for work that the first results may or may not call for."""
    is_rough: bool = False
    """True if the time comes from an attack's usual number of passes, and not from a pilot."""
    attack: str = ""
    """The name of the attack, if a pilot can time it."""
    is_training: bool = False


class PilotCost(NamedTuple):
    seconds: float
    forward: int
    backward: int


@dataclass(frozen=True)
class PilotResult:
    images: int
    slice_size: int
    spent: Mapping[tuple[str, str], PilotCost]
    """The cost of each attack, by the names of the threat and the attack."""


Pilot = Callable[[Plan, list[ModelPlan], int], PilotResult | None]
"""A pilot runs these plans of one model on this many images. The engine provides it."""


def estimate(inputs: RunInputs, journal: Journal, pilot: Pilot) -> list[Estimate]:
    estimates: list[Estimate] = []

    def add_training(loaded: LoadedModel, protocol: Protocol) -> None:
        estimates.extend(training_time(loaded, protocol))

    groups = for_each_model(build_models(inputs, journal), journal, add_training)
    groups = add_smoothed_models(inputs, probe_models(groups, journal), journal)
    if all(loaded.weights.load_cached() for group in groups for loaded in group.loaded_models):
        groups = search_budgets(inputs, groups)
    plan = make_plan(inputs, groups, journal)
    seconds = time.time() - journal.started + report_seconds(plan)
    for first in one_plan_per_model(plan.models):
        timing = partial(estimates.extend, _model_times(plan, first.loaded, pilot))
        journal.attempt(first.loaded.name, first.protocol.name, timing)
    for model in plan.models:
        timing = partial(estimates.extend, _certifier_times(model))
        journal.attempt(model.loaded.name, model.protocol.name, timing)
        for name, cause in model.uncertified.items():
            journal.note(f"{model.loaded.name} gets no certificate from {name}: {cause}.")
    for method in inputs.certifiers:
        if method.certifier.seconds and any(method in model.certifiers for model in plan.models):
            estimates.append(Estimate("", "", method.name, method.certifier.seconds, certain=False))
    return [*estimates, Estimate("", "", "start, probe and report", seconds)]


def report_seconds(plan: Plan) -> float:
    """Return roughly how long the report takes, which hardly depends on the number of images."""
    return _SECONDS_FOR_A_REPORT + _SECONDS_FOR_EACH_PLAN * len(plan.models)


def _model_times(plan: Plan, loaded: LoadedModel, pilot: Pilot) -> Iterator[Estimate]:
    models = [model for model in plan.models if model.loaded is loaded]
    protocol = models[0].protocol
    total = len(protocol.indices)
    piloted = None
    if protocol.fitting:
        yield from (_fitting_time(model) for model in models)
    # An untrained model breaks at once, and a service's queries may cost money.
    if loaded.weights.load_cached() and not (loaded.may_be_a_service or protocol.fitting):
        speed = _measure_speed(loaded)
        piloted = pilot(plan, models, min(total, speed.pilot_images))
    if not piloted:
        for model in models:
            yield from attack_times(model)
        return
    clean = speed.scaled(piloted.spent[NO_THREAT, CLEAN], piloted, total)
    yield Estimate(protocol.name, loaded.name, f"clean: {total:,} images", clean)
    for model in models:
        # Only the built-in attacks are known to share their overhead among the images of a slice.
        built_in = {
            step.attack.name
            for step in model.steps
            if step.attack.is_built_in and model.threat.adversarial
        }
        for rough in attack_times(model):
            spent = piloted.spent.get((model.threat.name, rough.attack))
            if not rough.attack:  # The step is part of the audit, which a pilot does not run.
                yield rough
            elif spent:
                seconds = spent.seconds * total / piloted.images
                if rough.attack in built_in:
                    seconds = speed.scaled(spent, piloted, total)
                yield replace(rough, seconds=seconds, certain=True, is_rough=False)
            else:
                yield replace(rough, certain=False, is_rough=False)


def _fitting_time(plan: ModelPlan) -> Estimate:
    speed, steps = _measure_speed(plan.loaded), cast(int, plan.steps[0].attack.options["steps"])
    passes = len(plan.sweep.budgets) * steps * images_in_a_step(plan.loaded.image_shape)
    seconds = passes * (speed.forward + speed.backward)
    return Estimate(plan.protocol.name, plan.loaded.name, "fit the perturbations", seconds)


@dataclass(frozen=True)
class _Speed:
    """The seconds of a forward and of a backward pass, for one image in a full batch."""

    forward: float
    backward: float

    @property
    def pilot_images(self) -> int:
        return int(np.clip(_PILOT_SECONDS / (_PILOT_PASSES * self.forward), *PILOT_IMAGES))

    def scaled(self, spent: PilotCost, piloted: PilotResult, total: int) -> float:
        """Scale a pilot's time up. Passes grow with the images, which share the calls' overhead."""
        passes = min(spent.forward * self.forward + spent.backward * self.backward, spent.seconds)
        slices = math.ceil(total / piloted.slice_size)
        calls = slices * (total / slices / piloted.images) ** _GROWTH_OF_CALLS
        return float(passes * total / piloted.images + (spent.seconds - passes) * calls)


def _measure_speed(loaded: LoadedModel) -> _Speed:
    images, labels = _one_batch(loaded)
    model = loaded.model
    forward = both = _seconds(loaded.device, lambda: model.logits(images).cpu())
    if not (loaded.is_black_box or loaded.diagnosis.gradient_error):
        both = max(forward, _seconds(loaded.device, lambda: model.gradient(images, labels).cpu()))
    passes = len(images) * model.draws
    return _Speed(forward / passes, (both - forward) / passes)


def training_time(loaded: LoadedModel, protocol: Protocol) -> Iterator[Estimate]:
    if not (job := loaded.built.job):
        return
    if loaded.weights.load_cached():
        yield Estimate(protocol.name, loaded.name, "load cached weights", 0)
        return
    images, labels = (each[: job.recipe.batch_size] for each in _one_batch(loaded))
    trainee = copy.deepcopy(loaded.model.adapter).requires_grad_()
    backward = BackwardPass(trainee, job.recipe.bfloat16 and has_bfloat16(loaded.device))
    update = _seconds(loaded.device, lambda: backward(images, labels, eps=0))
    if job.recipe.adversarial_eps:
        forward = _seconds(loaded.device, lambda: loaded.model.logits(images).cpu())
        update += 2 * RECIPE_ATTACK_STEPS * forward
    seconds = update / len(images) * job.epochs * len(job.train_indices)
    work = f"train {job.epochs} epochs"
    yield Estimate(protocol.name, loaded.name, work, seconds, is_training=True)


def attack_times(plan: ModelPlan) -> Iterator[Estimate]:
    """Yield a rough time for each attack, from a few timed passes."""
    loaded, protocol, model = plan.loaded, plan.protocol, plan.loaded.model
    images, truth = _one_batch(loaded)
    searches = len([*model.task.searches(truth)])
    count = len(protocol.indices)
    budgets = len(plan.sweep.budgets)
    forward = _seconds(loaded.device, lambda: model.logits(images).cpu()) / len(images)
    verdict = forward
    if loaded.scoring.has_one_class:
        verdict = _seconds(loaded.device, lambda: model.predict(images).logits.cpu()) / len(images)
    # With few images, the fixed cost of a call outweighs that of the images in it.
    call = _seconds(loaded.device, lambda: model.logits(images[:1]).cpu())
    one_pass = count * forward + math.ceil(count / model.batch_size) * call
    under = _under_threat(plan)
    at_budgets = "1 budget" if budgets == 1 else f"{budgets} budgets"
    audited: list[tuple[bool, PlannedAttack]] = []
    for stage in plan.stages:
        for step in stage.steps:
            certain = stage.when is None
            if plan.is_audited(step):
                audited.append((certain, step))
                continue
            passes = step.attack.passes_for(plan.threat, plan.sweep.budgets, loaded.past_boundary)
            which = f"the survivors of {count:,}" if step.cumulative else f"{count:,}"
            work = f"{step.attack.name}{under}: {which} images at {at_budgets}"
            seconds = count * budgets * verdict + searches * passes * one_pass
            if not plan.threat.adversarial and loaded is plan.group.loaded_models[0]:
                seconds += count * _corruption_seconds(plan, step, images[:_CORRUPTED_IMAGES])
            step_time = Estimate(protocol.name, loaded.name, work, seconds, certain)
            yield replace(step_time, is_rough=True, attack=step.attack.name)

    survivors = [count * _share_of_survivors(plan, eps) for eps in plan.sweep.budgets if eps]
    if plan.audit_shares_budgets:
        survivors = [max(more - fewer, 0) for more, fewer in itertools.pairwise([*survivors, 0])]
    sampled = sum(min(number, AUDIT_SIZE) for number in survivors)
    on_one_image = 0.0
    for certain, step in audited:
        passes = step.attack.passes_for(plan.threat, [plan.sweep.budgets[-1]], False)
        passes *= searches * _share_of_targets(step, len(loaded.classes.names))
        on_one_image += passes * forward
        work = f"{step.attack.name}{under}: an audit of {sampled:.0f} survivors, over {at_budgets}"
        seconds = passes * (sampled * forward + np.count_nonzero(survivors) * call)
        yield Estimate(protocol.name, loaded.name, work, seconds, certain)
    if audited and (others := sum(survivors) - sampled):
        work = f"the same attacks{under} on all other survivors"
        yield Estimate(protocol.name, loaded.name, work, others * on_one_image, certain=False)


def _under_threat(plan: ModelPlan) -> str:
    return f" under {plan.threat.name}" if len(plan.protocol.sweeps) > 1 else ""


def _share_of_targets(step: PlannedAttack, classes: int) -> float:
    """Return the share of an attack's usual passes that a model with few classes needs."""
    targets = step.attack.options.get("targets")
    return min(classes, targets + 1) / (targets + 1) if isinstance(targets, int) else 1


def _share_of_survivors(plan: ModelPlan, eps: float) -> float:
    """Return the share that survived the budget search, or 1 if there was no search."""
    return plan.group.budget_search_accuracy.get((plan.loaded.name, plan.threat.name, eps), 1)


def _certifier_times(plan: ModelPlan) -> Iterator[Estimate]:
    """Yield the time of each certifier that has no time limit, as if no image were broken."""
    loaded, budgets = plan.loaded, plan.sweep.budgets
    count = len(plan.protocol.indices)
    for method in plan.certifiers:
        if method.certifier.seconds:
            continue
        assert isinstance(plan.threat, Ball)
        images, labels = (part[:_CERTIFIED_IMAGES] for part in loaded.labelled_probe_images())
        asked = np.ones((len(budgets), len(images)), bool)
        query = VerificationQuery(
            loaded.model,
            None if method.smoothing else loaded.network,
            images,
            labels.tolist(),
            shuffled(len(images), 0),
            plan.threat,
            budgets,
            asked,
            0.0 * asked,
        )
        started = time.perf_counter()
        method.certifier.certify(query)
        seconds = (time.perf_counter() - started) * count / len(images)
        work = f"{method.name}{_under_threat(plan)}: certificates for up to {count:,} images"
        yield Estimate(plan.protocol.name, loaded.name, work, seconds)


def _corruption_seconds(plan: ModelPlan, step: PlannedAttack, images: Tensor) -> float:
    """Return the seconds to corrupt one image at all budgets, which is done once for all models."""
    labels = images.new_zeros(len(images)).long()
    seeds = itertools.count()
    task = AttackTask(plan.loaded.model, images, labels, plan.threat, shuffled(len(images), 0))

    def corrupt() -> None:
        sweep = step.attack.attack.sweep(replace(task, seed=next(seeds)), plan.sweep.budgets)
        for eps, proposal in zip(plan.sweep.budgets, sweep, strict=False):
            plan.threat.realize(images, proposal.images, eps)

    return _seconds(images.device, corrupt) / len(images)


def _one_batch(loaded: LoadedModel) -> tuple[Tensor, Tensor]:
    if loaded.may_be_a_service or not loaded.scoring.has_one_class:
        return loaded.labelled_probe_images()
    view = loaded.view(loaded.data.test)
    indices = shuffled(len(view), 0)[: loaded.model.batch_size]
    return view.read(indices).to(loaded.device), loaded.labels(view, indices).to(loaded.device)


def _seconds(device: torch.device, action: Callable[[], object]) -> float:
    for _ in range(2):  # Only the second call counts, since the first pays for warming up.
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter() - started
