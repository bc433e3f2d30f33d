"""Square Attack (Andriushchenko, Croce, Flammarion and Hein, 2020): random search on scores.

A step's squares and signs come from the seed and the step alone. They are the same for every
image, so an image's result does not depend on its batch.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from harness.attacks.pgd import PGD
from harness.core.attack import AttackTask, Proposal
from harness.core.losses import margin
from harness.core.search import Best, SearchAttack, Walk, require_counts
from harness.core.threat import pick, unit_length

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
# The share of its gap that an image must have closed rises from the first value to the second.
_PACE = (0.1, 0.9)
_QUERIES_FOR_EVERY_IMAGE = 200
_QUERIES = 2000
_QUERIES_IF_MASKED = 5000


@dataclass
class _Squares(Walk[float]):
    random: np.random.Generator
    gives_up: bool
    score: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        if step == 0:
            self.current = self.first()
            self.score = margin(self.task.model.logits(self.current), self.labels)
            return self.current, self.score
        height, width = self.clean.shape[2:]
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, step / self.steps)
        candidates = self.mutate(
            min(max(round(math.sqrt(area * height * width)), 1), height, width)
        )
        score = margin(self.task.model.logits(candidates), self.labels)
        better = score > self.score
        self.current = pick(better, candidates, self.current)
        self.score = torch.where(better, score, self.score)
        return self.current, self.score

    def pace(self, step: int) -> float:
        if not self.gives_up or step * self.task.model.draws < _QUERIES_FOR_EVERY_IMAGE:
            return 0
        return float(np.interp(step, (0, self.steps), _PACE))

    def first(self) -> Tensor:
        raise NotImplementedError

    def mutate(self, side: int) -> Tensor:
        raise NotImplementedError

    def window(self, side: int) -> tuple[slice, slice, slice, slice]:
        top, left = (int(self.random.integers(size - side + 1)) for size in self.clean.shape[2:])
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)

    def signs(self, width: int = 1) -> Tensor:
        signs = 2 * self.random.integers(2, size=(self.clean.shape[1], 1, width)) - 1
        return torch.from_numpy(signs).to(self.clean, non_blocking=True)


class _LinfSquares(_Squares):
    def first(self) -> Tensor:
        stripes = self.task.threat.to_pixels(self.eps * self.signs(self.clean.shape[3]))
        return (self.clean + stripes).clamp_(0, 1)

    def mutate(self, side: int) -> Tensor:
        window, shift = self.window(side), self.task.threat.to_pixels(self.eps * self.signs())
        patch = (self.clean[window] + shift).clamp_(0, 1)
        # A square that is already in place would waste the query, so it takes the other sign.
        unchanged = (patch == self.current[window]).flatten(1).all(1)
        candidates = self.current.clone()
        candidates[window] = pick(unchanged, (self.clean[window] - shift).clamp_(0, 1), patch)
        return candidates


class _L2Squares(_Squares):
    def first(self) -> Tensor:
        height, width = self.clean.shape[2:]
        side = max(min(height, width) // 5, 1)
        delta = torch.zeros_like(self.clean[:1])
        for top in range(0, height - side + 1, side):
            for left in range(0, width - side + 1, side):
                delta[..., top : top + side, left : left + side] = self._pattern(side)
        return self.project(self.clean + self.eps * self.task.threat.steepest(delta))

    def mutate(self, side: int) -> Tensor:
        """Empty one square, and spend all of the budget that is then free in another."""
        threat = self.task.threat
        side = min(max(side, 3), *self.clean.shape[2:])
        filled, emptied = self.window(side), self.window(side)
        delta = self.current - self.clean
        patch = unit_length(self._pattern(side)[None]) + unit_length(delta[filled])
        delta[filled] = delta[emptied] = 0
        free = (self.eps**2 - threat.size(delta).square()).clamp_min(0).sqrt()
        delta[filled] = threat.to_pixels(unit_length(patch)) * free.view(-1, 1, 1, 1)
        return self.project(self.clean + delta)

    def _pattern(self, side: int) -> Tensor:
        pattern = _twin_peaks(side, self.clean.device)
        return (pattern.T if self.random.integers(2) else pattern) * self.signs()


@cache
def _twin_peaks(side: int, device: torch.device) -> Tensor:
    """The paper's η: a peak above a trough, each falling off in concentric rectangles."""

    def peak(rows: int) -> np.ndarray:
        down, across = np.ogrid[:rows, :side]
        ring = np.maximum(abs(down - rows // 2), abs(across - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1]
        return np.asarray(heights[ring])

    pattern = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return torch.from_numpy(pattern).to(device, torch.float32)


class Square(SearchAttack):
    """One run of `queries`, which an image leaves when it is broken or falls behind."""

    family = "query"
    passes = 1000

    def __init__(
        self, queries: int | None = None, exhaustive: bool = False, after_pgd: bool = False
    ) -> None:
        super().__init__(exhaustive)
        if queries is not None:
            require_counts(queries=queries)
        self.queries = queries
        self.after_pgd = after_pgd
        """Spend queries only on the images that PGD leaves. The result is that of both."""

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        if not self.after_pgd:
            yield from super().sweep(task, budgets)
            return
        best = Best(task, margin(task.model.logits(task.images), task.labels))
        first = PGD().sweep(replace(task, thorough=False), budgets)
        for eps, proposal in zip(budgets, first, strict=True):
            best.consider(proposal.images, margin(task.model.logits(proposal.images), task.labels))
            yield self.propose(task, eps, best)

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        kind = _LinfSquares if task.threat.norm == "linf" else _L2Squares
        queries = self.queries or (_QUERIES_IF_MASKED if task.exhaustive else _QUERIES)
        steps, rows = math.ceil(queries / task.model.draws), best.standing()
        clean, random = task.images[rows], np.random.default_rng(task.seed)
        walk = kind(task, eps, steps, clean, task.labels[rows], clean, random, self.gives_up(task))
        best.pursue(walk, rows, stop_early=True)

    def passes_for(self, budgets: int, thorough: bool) -> float:
        return budgets * self.passes * (self.queries or _QUERIES) / _QUERIES

    def full_effort(self, thorough: bool) -> bool:
        return False
