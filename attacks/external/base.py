"""The base of all other libraries' attacks, which handles budgets, batches, seeds and queries."""

import logging
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from harness import Attack, InputError, Proposal
from harness.attacks.external.catalog import Method
from harness.attacks.external.model import FEWEST_CLASSES, LibraryModel, OutOfQueries, Task
from harness.attacks.external.results import confirm_minimal, find_starts, meets_goal, repair
from harness.toolkit import likeliest_rivals, pick

_NOISY_STARTS = 100  # We try this many draws of noise as starts, as ART's HopSkipJump does.


@dataclass(frozen=True)
class Batch:
    """One call of a library's attack, in the units that the library sees."""

    model: LibraryModel
    images: Tensor
    classes: Tensor
    """The labels, or the targets if `is_targeted`."""
    is_targeted: bool
    eps: float | None
    """The budget, or None for a minimum-norm attack."""
    starts: Tensor | None
    class_count: int | None
    """The model's number of classes, or None for an attack that never queries the model."""

    @property
    def threat(self) -> str:
        return self.model.task.threat.name

    @property
    def columns(self) -> int:
        """The number of scores that `model` returns for an image."""
        return max(self.class_count or 0, FEWEST_CLASSES)


class LibraryAttack(Attack):
    """An attack of another library. Subclasses define `run`."""

    def __init__(self, name: str, method: Method, package: str) -> None:
        self.name, self.method = name, method
        self.traits, self.passes = method.traits, method.passes
        # The version is part of the attack's identity, so an upgrade reuses no records.
        self.library_version = version(package)

    @property
    def _is_universal(self) -> bool:
        return self.method.universal

    def run(self, batch: Batch) -> Tensor:
        """Call the library, and return its images in the library's units."""
        raise NotImplementedError

    def most_queries(self) -> int | None:
        """Return a cap on the queries for one image, if the attack could otherwise run for ever."""
        return None

    def check_goal(self, is_targeted: bool) -> None:
        if is_targeted and self.method.targeting == "never":
            raise InputError(
                f"The attack '{self.name}' has no targeted version, so it does not work with "
                "--target. Choose a targeted attack, or remove --target."
            )

    def sweep(self, task: Task, budgets: Sequence[float]) -> Iterator[Proposal]:
        logits = None if self.method.needs == "nothing" else task.model.logits(task.images)
        calls = None if task.most_queries is None else task.most_queries // task.model.draws
        if self.method.result == "smallest":
            assert logits is not None
            total = None if calls is None else calls * len(budgets)
            yield from self._sweep_minimum_norm(task, budgets, logits, total)
            return
        # The wrapper needs one call for the clean image, and one to check each budget's result.
        most_calls = None if calls is None else calls - 2
        images, unbroken = task.images, torch.ones_like(task.labels, dtype=torch.bool)
        # An attack that stops at its first success need not attack that image at larger budgets.
        keeps_successes = self.method.result == "hit"
        if keeps_successes:
            assert logits is not None
            unbroken = ~task.goal.is_met(logits.argmax(1))
        for eps in budgets:
            rows = unbroken.nonzero().squeeze(1)
            if eps and len(rows):
                found = self._attack_rows(task, rows, logits, eps, most_calls)
                images = pick(unbroken, repair(task, found, eps), images)
                if keeps_successes:
                    unbroken = unbroken & ~meets_goal(task, images, rows)
            yield Proposal(images)

    def _sweep_minimum_norm(
        self, task: Task, budgets: Sequence[float], logits: Tensor, total: int | None
    ) -> Iterator[Proposal]:
        attacked = unbroken = ~task.goal.is_met(logits.argmax(1))
        starts, tries = None, 0
        if self.method.needs_start:
            tries = _NOISY_STARTS if total is None else min(_NOISY_STARTS, total // 10)
            starts, has_start = find_starts(task, logits, unbroken, tries)
            attacked = unbroken & has_start
        # The wrapper needs calls for the clean image, the starts and `confirm_minimal`.
        most_calls = None if total is None else total - (1 + tries + 2 + len(budgets))
        rows = attacked.nonzero().squeeze(1)
        found = self._attack_rows(task, rows, logits, None, most_calls, starts)
        images, radius = confirm_minimal(task, found, attacked, budgets)
        radius = radius.masked_fill(~unbroken, 0)
        for eps in budgets:
            yield Proposal(pick(radius <= eps, images, task.images), radius=radius)

    def _attack_rows(
        self,
        task: Task,
        rows: Tensor,
        logits: Tensor | None,
        eps: float | None,
        most_calls: int | None,
        starts: Tensor | None = None,
    ) -> Tensor:
        """Return the library's images for these rows, and the clean images for the other rows."""
        most_calls = self.most_queries() if most_calls is None else most_calls
        classes, is_targeted = task.goal.aim, task.targets is not None
        if self.method.targeting == "must" and not is_targeted and logits is not None:
            classes, is_targeted = likeliest_rivals(logits, task.labels, 1)[0], True
        found = task.images.clone()
        if not len(rows):
            return found
        # Under a cap, images go one at a time, so that each query is charged to the right one.
        size = task.model.batch_size if most_calls is None and self.method.batched else 1
        if self.method.universal:  # The model still splits each pass into batches.
            size = len(rows)
        for part in rows.split(size):
            subtask = _subtask(task, part)
            model = LibraryModel(subtask, self.method.probabilities, most_calls)
            batch = Batch(
                model=model,
                images=model.to_library(subtask.images),
                classes=classes[part],
                is_targeted=is_targeted,
                eps=None if eps is None else float(eps * model.unit),
                starts=None if starts is None else model.to_library(starts[part]),
                class_count=None if logits is None else logits.shape[1],
            )
            try:
                with _seeded_and_quiet(task.seed + int(subtask.indices[0])):
                    found[part] = model.from_library(self.run(batch).detach())
            except OutOfQueries:
                found[part] = model.smallest_adversarial
                if eps is not None:
                    found[part] = task.threat.project(found[part], subtask.images, eps)
        return found


def _subtask(task: Task, rows: Tensor) -> Task:
    goal, indices = task.goal[rows], task.indices[rows.cpu().numpy()]
    return replace(
        task, images=task.images[rows], labels=goal.labels, targets=goal.targets, indices=indices
    )


@contextmanager
def _seeded_and_quiet(seed: int) -> Iterator[None]:
    """Silence a library, and seed the global generators so that no call depends on another."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        logging.disable(disabled)
