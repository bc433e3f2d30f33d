"""σ-zero (Cinà et al., 2025), for whole pixels and a fixed budget."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask, Traits
from harness.attacks.sparse_runs import Loss, SparseRuns, cooling, jitter, peak_scaled
from harness.toolkit import Best, PixelSet, SearchAttack, Walk, per_image, pick, require_counts

P = dict(keep=1.0, keep2=0.6, tf=0.03, b1=0.9, b2=0.99, end=0.3, short=4, ex=0.25, noise=0.5, a=0.5, share=0.4, rs=3, near=2)


@dataclass
class _Pruning(Walk[float]):
    task: AttackTask[PixelSet]
    loss: Loss
    aims: Tensor
    keep_share: float
    mean: Tensor = field(init=False)
    square: Tensor = field(init=False)
    threshold: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, clean = self.current, self.clean
        if step == 0:
            self.mean, self.square = torch.zeros_like(images), torch.zeros_like(images)
            self.threshold = images.new_full((len(images),), 0.3)
        logits, _, gradient = self.task.model.differentiate(
            images, self.loss, self.goal.labels, self.aims
        )
        hit, delta = self.goal.margin(logits) > 0, images - clean
        squares = delta.square().sum(1, keepdim=True)
        score = (self.eps + 0.5 - (squares > 0).sum((1, 2, 3))).masked_fill(~hit, -torch.inf)
        gradient = peak_scaled(gradient)
        pull = peak_scaled(delta / (squares + 1e-3)) * per_image(hit / self.keep_share)
        gradient = peak_scaled(gradient - pull)
        self.mean.lerp_(gradient, 1 - P["b1"])
        self.square.lerp_(gradient.square(), 1 - P["b2"])
        rate = cooling(step, self.steps, P["end"])
        spread = (self.square / (1 - P["b2"] ** (step + 1))).sqrt_().add_(1e-8)
        moved = images.addcdiv(self.mean, spread, value=rate / (1 - P["b1"] ** (step + 1))).clamp_(0, 1)
        self.threshold = (self.threshold + P["tf"] * rate * (2 * hit - 1)).clamp_(0, 1)
        large = (moved - clean).square_().mean(1, keepdim=True) >= per_image(self.threshold.square())
        self.current = torch.where(large, moved, clean)
        return images, score


@dataclass
class _Exchange(Walk[float]):
    task: AttackTask[PixelSet]
    loss: Loss
    aims: Tensor
    random: np.random.Generator
    peak: Tensor = field(init=False)
    peak_loss: Tensor = field(init=False)
    peak_gradient: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images = self.current
        logits, loss, gradient = self.task.model.differentiate(
            images, self.loss, self.goal.labels, self.aims
        )
        if step == 0:
            self.peak, self.peak_loss, self.peak_gradient = images, loss, gradient
        higher = loss > self.peak_loss
        self.peak = pick(higher, images, self.peak)
        self.peak_gradient = pick(higher, gradient, self.peak_gradient)
        self.peak_loss = torch.where(higher, loss, self.peak_loss)
        self.current = self._exchanged(step)
        return images, self.goal.margin(logits)

    def _exchanged(self, step: int) -> Tensor:
        threat, clean, peak, gradient = self.task.threat, self.clean, self.peak, peak_scaled(self.peak_gradient)
        ends = (clean + gradient.sign()).clamp_(0, 1)
        worth = (gradient * (ends - clean)).sum(1, keepdim=True)
        held = (peak != clean).any(1, keepdim=True)
        use = (gradient * (peak - clean)).sum(1, keepdim=True)
        swaps = math.ceil(P["share"] * self.eps * (1 - step / self.steps) ** 2) if step else 0
        if step:
            worth = worth * jitter(self.random, worth, P["noise"])
            use = use * jitter(self.random, worth, 2 * P["noise"])
        kept = held & threat.choose(use.masked_fill(~held, -torch.inf), max(self.eps - swaps, 0))
        chosen = threat.choose(worth.masked_fill(held, -1).masked_fill(kept, torch.inf), self.eps)
        recoloured = (peak + P["a"] * self.random.random() * gradient.sign()).clamp_(0, 1)
        return torch.where(kept, recoloured, torch.where(chosen, ends, clean))


@dataclass
class _PixelRuns(SparseRuns):
    hits: Best = field(init=False)

    def __post_init__(self) -> None:
        self.hits = Best(self.task, torch.full_like(self.best.score, -torch.inf))

    def came_near(self, closed: float) -> Tensor:
        fewest = self.eps + 0.5 - self.hits.score
        return super().came_near(closed) | (fewest <= self.eps * (1 + P["near"] * (1 - closed)) + 1)

    def short_run(self, rows: Tensor, loss: Loss, aims: Tensor) -> Tensor:
        return self._exchange(rows, loss, aims, self.task.images[rows], min(P["short"], self.steps), 0)

    def full_run(self, rows: Tensor, loss: Loss, aims: Tensor, stream: int) -> None:
        task = self.task
        clean, goal = task.images[rows], task.goal[rows]
        start = task.threat.extreme(task.uniform(stream, rows), clean, P["rs"] * self.eps) if stream and P["rs"] else clean
        walk = _Pruning(task, self.eps, self.steps, clean, goal, start, loss, aims, P["keep2"] if stream % 2 else P["keep"])
        sparsest = self.hits.pursue(walk, rows, stop_early=True).images
        start = task.threat.project(sparsest, clean, self.eps)
        self._exchange(rows, loss, aims, start, math.ceil(P["ex"] * self.steps), stream)

    def _exchange(self, rows, loss, aims, start, steps, stream):
        task = self.task
        walk = _Exchange(task, self.eps, steps, task.images[rows], task.goal[rows], start, loss, aims, self.random(stream))
        return self.best.pursue(walk, rows, stop_early=not task.past_boundary).score


class SigmaZero(SearchAttack):
    traits = Traits({"gradients"}, ("l0",), iterative=True, may_stop_early=True)
    passes = 800

    def __init__(self, steps: int = 100, targets: int = 9, restarts: int = 2, exhaustive: bool = False) -> None:
        super().__init__(exhaustive)
        require_counts(steps=steps, targets=targets, restarts=restarts)
        self.steps, self.targets, self.restarts = steps, targets, restarts

    def search(self, task: AttackTask[PixelSet], eps: float, best: Best) -> None:
        _PixelRuns(task, eps, best, self.steps, self.gives_up(task)).search(self.targets, self.restarts)
