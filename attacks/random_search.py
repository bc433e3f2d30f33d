"""What Square and Sparse-RS share: try a random change, and keep it if the margin rises."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask
from harness.attacks.host_arrays import on_device_of
from harness.toolkit import Best, SearchAttack, Walk, allowed_calls, pick, require_counts

# The share of its gap that an image must have closed rises from the first value to the second.
_PACE = (0.1, 0.9)
_QUERIES_FOR_EVERY_IMAGE = 200
_QUERIES = 2000
_QUERIES_IF_MASKED = 5000


def allowed_steps(task: AttackTask[Any], wanted: int) -> int:
    """How many calls a walk may make, after those for the clean image and for its start."""
    return max(allowed_calls(task, wanted + 2) - 2, 0)


@dataclass
class RandomSearch(Walk[float]):
    random: np.random.Generator
    """One stream for all images. How much a step draws from it must not depend on them."""
    gives_up: bool
    score: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        if step == 0:
            self.current = self.first()
            self.score = self.goal.margin(self.task.model.logits(self.current))
            return self.current, self.score
        candidates = self.mutate(step)
        score = self.goal.margin(self.task.model.logits(candidates))
        better = score > self.score
        self.current = pick(better, candidates, self.current)
        self.score = torch.where(better, score, self.score)
        self.accept(better)
        return self.current, self.score

    def pace(self, step: int) -> float:
        if not self.gives_up or step * self.task.model.draws < _QUERIES_FOR_EVERY_IMAGE:
            return 0
        return float(np.interp(step, (0, self.steps), _PACE))

    def first(self) -> Tensor:
        raise NotImplementedError

    def mutate(self, step: int) -> Tensor:
        raise NotImplementedError

    def accept(self, better: Tensor) -> None:
        """For a search that keeps more than the images: these rows took their candidate."""

    def on_device(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return on_device_of(self.clean, values, dtype or self.clean.dtype)


class QueryAttack(SearchAttack):
    """One random search of `queries` on the images that stand."""

    passes = 1000

    def __init__(self, queries: int | None = None, exhaustive: bool = False) -> None:
        super().__init__(exhaustive)
        if queries is not None:
            require_counts(queries=queries)
        self.queries = queries

    def kind(self, task: AttackTask[Any]) -> type[RandomSearch]:
        raise NotImplementedError

    def search(self, task: AttackTask[Any], eps: float, best: Best) -> None:
        usual = _QUERIES_IF_MASKED if task.never_give_up else _QUERIES
        rows = best.standing()
        if walk := self.walk(task, eps, rows, self.queries or usual):
            best.pursue(walk, rows, stop_early=True)

    def walk(
        self, task: AttackTask[Any], eps: float, rows: Tensor, queries: int
    ) -> RandomSearch | None:
        """None if the cap on queries allows no step."""
        if not (steps := allowed_steps(task, math.ceil(queries / task.model.draws))):
            return None
        clean, random, kind = task.images[rows], np.random.default_rng(task.seed), self.kind(task)
        return kind(task, eps, steps, clean, task.goal[rows], clean, random, self.gives_up(task))

    def passes_for(self, budgets: int, past_boundary: bool) -> float:
        return budgets * self.passes * (self.queries or _QUERIES) / _QUERIES
