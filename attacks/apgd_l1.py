"""APGD in the ℓ1 ball, after Croce and Hein (2021): sparse steps in a ball that shrinks to ε."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask
from harness.attacks.sparse_runs import Loss, SparseRuns, cooling, jitter, peak_scaled
from harness.toolkit import Walk, movable, per_image

P = dict(wide=24, noise=2.5, lr=1.5, end=0.03, shrink=0.75, sup=1.5, short=10, slr=0.5, pol=0.3, plr=0.3, alt=3)
_FAR = 1e4


@dataclass
class _SparseAscent(Walk[float]):
    task: AttackTask
    loss: Loss
    aims: Tensor
    random: np.random.Generator
    widest: float
    noise: float
    stride: float
    from_vertex: bool = False
    velocity: Tensor = field(init=False)

    def radius(self, step: int) -> float:
        return float(self.eps * self.widest ** max(1 - step / (P["shrink"] * self.steps), 0))

    def is_late(self, step: int) -> bool:
        return step > 0.95 * self.steps

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images, radius = self.current, self.radius(step + 1)
        logits, _, gradient = self.task.model.differentiate(
            images, self.loss, self.goal.labels, self.aims
        )
        gradient = peak_scaled(gradient)
        self.velocity = gradient.lerp(self.velocity, 0.5) if step else gradient
        cool = cooling(step, self.steps, P["end"])
        if self.from_vertex and step == 0:
            move = _FAR * gradient
        else:
            slopes = movable(self.velocity, images)
            if self.noise:
                slopes *= jitter(self.random, slopes, self.noise * cool)
            move = self.stride * radius * cool * self._sparse_signs(slopes, radius)
        self.current = self.task.threat.project(images + move, self.clean, radius)
        score = self.goal.margin(logits)
        return images, score if self.radius(step) <= self.eps else torch.full_like(score, -torch.inf)

    def _sparse_signs(self, slopes: Tensor, radius: float) -> Tensor:
        flat = slopes.flatten(1)
        most = min(math.ceil(3 * radius) + 2, flat.shape[1])
        changed = (self.current != self.clean).flatten(1).sum(1, keepdim=True)
        count = (changed / P["sup"]).ceil().clamp(1, most)
        places = flat.abs().topk(most).indices
        shares = (torch.arange(most, device=flat.device) < count) / count
        step = torch.zeros_like(flat).scatter_(1, places, flat.gather(1, places).sign() * shares)
        return step.view_as(slopes)


class L1Runs(SparseRuns):
    def short_run(self, rows: Tensor, loss: Loss, aims: Tensor) -> Tensor:
        steps = min(P["short"], self.steps)
        return self._run(rows, loss, aims, self.task.images[rows], steps, 0, 1, 0, P["slr"], True)

    def full_run(self, rows: Tensor, loss: Loss, aims: Tensor, stream: int) -> None:
        clean = self.task.images[rows]
        widest = max(min(P["wide"], math.prod(clean.shape[1:]) / 4 / self.eps), 1)
        noise = P["noise"]
        if stream % 2 == 0 and stream and P["alt"]:
            widest, noise = min(widest, P["alt"]), 0.5
        start = self.task.threat.project(clean + 3 * self.task.uniform(stream, rows), clean, widest * self.eps)
        self._run(rows, loss, aims, start, self.steps, stream, widest, noise, P["lr"], False)

    def _run(self, rows, loss, aims, start, steps, stream, *style):
        task = self.task
        walk = _SparseAscent(task, self.eps, steps, task.images[rows], task.goal[rows], start, loss, aims, self.random(stream), *style)
        return self.best.pursue(walk, rows, stop_early=not task.past_boundary).score
