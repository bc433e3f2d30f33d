"""`--dry-run`: the plan, with times scaled up from a few timed passes. Nothing is written."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from harness.data.splits import shuffled
from harness.planning.ensemble import attacks_in_reserve, attacks_on
from harness.planning.setup import DatasetModels, Setup
from harness.subjects.subject import Subject
from harness.training.augment import PGD_STEPS


@dataclass(frozen=True)
class Step:
    dataset: str
    model: str
    work: str
    seconds: float
    certain: bool = True
    """False for work that the first results may or may not call for."""


def estimate(setup: Setup) -> Iterator[Step]:
    for arena in setup.arenas:
        for subject in arena.everyone:
            steps: list[Step] = []
            timing = partial(steps.extend, _steps(setup, arena, subject))
            setup.attempt(subject.name, arena.data.info.name, timing)
            yield from steps


def _steps(setup: Setup, arena: DatasetModels, subject: Subject) -> Iterator[Step]:
    step = partial(Step, arena.data.info.name, subject.name)
    view, model = subject.view(arena.data.test), subject.model
    indices = shuffled(len(view), 0)[: model.batch_size]
    images = view.read(indices).to(setup.device)
    forward = _seconds(lambda: model.logits(images).cpu()) / len(images)
    verdict = _seconds(lambda: model.predict(images).logits.cpu()) / len(images)
    if job := subject.built.job:
        if subject.weights.load_cached():
            yield step("load cached weights", 0)
        else:
            trainee = copy.deepcopy(model.adapter).requires_grad_()
            labels = subject.labels(view, indices).to(setup.device)
            update = _seconds(lambda: trainee.training_loss(images, labels).backward()) / len(
                images
            )
            update += 2 * PGD_STEPS * forward * bool(job.recipe.adversarial_eps)
            yield step(f"train {job.epochs} epochs", update * job.epochs * len(job.fit))
    if subject in arena.subjects:
        subject.examine(arena.protocol.threat)
        count, budgets = len(arena.protocol.indices), len(arena.protocol.budgets)
        # With few images, the fixed cost of a call outweighs that of the images in it.
        call = _seconds(lambda: model.logits(images[:1]).cpu())
        one_pass = count * forward + math.ceil(count / model.batch_size) * call
        planned = attacks_on(setup, arena, subject)
        for name, attack in (planned | attacks_in_reserve(setup, subject)).items():
            searching = attack.passes_for(budgets, subject.thorough) * one_pass
            work = f"{name}: {count:,} images at {budgets} budgets"
            yield step(work, count * budgets * verdict + searching, name in planned)


def _seconds(action: Callable[[], object]) -> float:
    action()  # the first call pays for warming up
    started = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started
