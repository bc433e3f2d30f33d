"""Gradient ascent on the content of a patch, inside a search for its place and its rival class.

Random starts come from the seed and the stage alone, and the runs of an image are made in waves
whose size depends on the image's size alone. So an image's result does not depend on its batch.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask, Traits
from harness.attacks.patch_windows import Windows, on_device_of
from harness.threats.patch import Patch
from harness.toolkit import (
    Best,
    SearchAttack,
    Walk,
    came_near,
    lead_gradient,
    require_counts,
    side_by_side,
)

_LATTICE_STEPS = 3
_SHORT_STEPS = 8
_PLACES_FOR_RIVALS = 6
_CLIMBERS = 3
_ROUNDS = 2
_FULL_RUNS = 3
_CLOSED_FOR_RIVALS = 0.0
_CLOSED_FOR_NEIGHBOURS = 0.0
_CLOSED_FOR_FULL_RUNS = 0.0
_LARGEST_WAVE = 32
_VALUES_IN_A_WAVE = 2**21
_MOST_RUNS_HELD = 128
_MOMENTUM = 0.5
_POWER = 1
_WARM = 0.5
_NOISE = 1.0
_AROUND = np.array([(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right])


class _Patches(NamedTuple):
    """Several for each image: every member is runs × images × …"""

    corner: Tensor
    content: Tensor
    aim: Tensor
    score: Tensor

    def joined(self, other: "_Patches") -> "_Patches":
        return _Patches(*(torch.cat(pair) for pair in zip(self, other, strict=True)))

    def of_images(self, kept: Tensor) -> "_Patches":
        return _Patches(*(member[:, kept] for member in self))

    def leaders(self, count: int, *, apart: int = 1, by_aim: bool = True) -> "_Patches":
        """The best of each image, with no two that are alike while there are others to take."""
        images = torch.arange(self.score.shape[1], device=self.score.device)
        score, chosen = self.score.double(), []
        for _ in range(min(count, len(score))):
            chosen.append(run := score.argmax(0))
            alike = (self.corner - self.corner[run, images]).abs().amax(2) < apart
            if by_aim:
                alike &= self.aim == self.aim[run, images]
            score = score.masked_fill(alike, -torch.inf)
        return _Patches(*(member[torch.stack(chosen), images] for member in self))


@dataclass
class _Ascent(Walk[float]):
    windows: Windows
    corner: Tensor
    content: Tensor
    aim: Tensor
    first_size: float
    heading: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        images = self.windows.paste(self.clean, self.corner, self.content)
        if step == self.steps:
            return images, self.goal.margin(self.task.model.logits(images))
        logits, _, gradient = lead_gradient(self.task, images, self.goal, self.aim)
        slope = self.windows.cut(gradient, self.corner)
        slope = slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
        self.heading = slope.add(self.heading, alpha=_MOMENTUM) if step else slope
        size = self.first_size * (1 - step / self.steps) ** _POWER
        self.content = self.content.add(self.heading.sign(), alpha=size).clamp_(0, 1)
        return images, self.goal.margin(logits)


@dataclass
class _Search:
    """The search on some images at one budget."""

    task: AttackTask[Patch]
    windows: Windows
    best: Best
    rows: Tensor
    rivals: Tensor
    """The classes to aim at, likeliest first: classes × images."""
    found: _Patches = field(init=False)

    def guess(self) -> None:
        """For each rival, the best patch if the model were linear."""
        task, windows = self.task, self.windows
        clean, goal, corners, contents = task.images[self.rows], task.goal[self.rows], [], []
        for aim in self.rivals:
            gradient = lead_gradient(task, clean, goal, aim)[2]
            change = task.threat.extreme(gradient, clean, windows.side) - clean
            corner = task.threat.best_corner(
                (change != 0).any(1, keepdim=True).to(clean), windows.side
            )
            corners.append(corner)
            contents.append(windows.cut(clean + change, corner).clamp(0, 1))
        self.found = self._run(
            torch.stack(corners), torch.stack(contents), self.rivals, _SHORT_STEPS, _WARM
        )

    def scan(self, places: int) -> None:
        """A very short run at each place of a lattice."""
        corners = on_device_of(self.task.images, self.windows.lattice(places))
        corners = corners[:, None].expand(-1, len(self.rows), -1)
        aims = self.task.goal.aim[self.rows].expand(len(corners), -1)
        self._try(corners, self._noise(len(corners), 0), aims, _LATTICE_STEPS, 1)

    def try_rivals(self) -> None:
        """Every rival at each of the best places."""
        places = self.found.leaders(_PLACES_FOR_RIVALS, by_aim=False).corner
        corners = places.repeat_interleave(len(self.rivals), 0)
        aims = self.rivals.repeat(len(places), 1)
        self._try(corners, self._noise(len(corners), 1), aims, _SHORT_STEPS, 1)

    def try_neighbours(self, distance: int, stream: int) -> None:
        """The best patches, moved this far in each direction."""
        leaders, windows = self.found.leaders(_CLIMBERS), self.windows
        shifts = on_device_of(self.task.images, distance * _AROUND)
        corners = windows.inside(leaders.corner[:, None] + shifts[:, None])
        clean, contents = self.task.images[self.rows], []
        for corner, content, around in zip(leaders.corner, leaders.content, corners, strict=True):
            patched = windows.paste(clean, corner, content)
            contents += [windows.cut(patched, moved) for moved in around]
        aims = leaders.aim.repeat_interleave(len(shifts), 0)
        self._try(corners.flatten(0, 1), torch.stack(contents), aims, _SHORT_STEPS, 1)

    def finish(self, steps: int) -> None:
        leaders = self.found.leaders(_FULL_RUNS)
        late = self._run(leaders.corner, leaders.content, leaders.aim, steps, 1, is_full=True)
        del late

    def narrow(self, closed: float) -> bool:
        """Keep the images that still call for work, and say whether there are any."""
        score, clean_score = self.best.score[self.rows], self.best.clean_score[self.rows]
        kept = self._open(came_near(closed, score, clean_score))
        self.rows, self.rivals = self.rows[kept], self.rivals[:, kept]
        self.found = self.found.of_images(kept)
        return len(kept) > 0

    def _open(self, wanted: Tensor | bool = True) -> Tensor:
        stands = self.best.score[self.rows] <= 0
        return ((stands | self.task.past_boundary) & wanted).nonzero().squeeze(1)

    def _noise(self, runs: int, stream: int) -> Tensor:
        images, side = self.task.images, self.windows.side
        random = np.random.default_rng([self.task.seed, stream])
        noise = random.random((runs, 1, images.shape[1], side, side), np.float32)
        noise = 0.5 + _NOISE * (noise - 0.5)
        return on_device_of(images, noise).to(images.dtype).expand(-1, len(self.rows), -1, -1, -1)

    def _try(self, corner: Tensor, content: Tensor, aim: Tensor, steps: int, size: float) -> None:
        self.found = self.found.joined(self._run(corner, content, aim, steps, size))

    def _run(
        self,
        corner: Tensor,
        content: Tensor,
        aim: Tensor,
        steps: int,
        size: float,
        is_full: bool = False,
    ) -> _Patches:
        task, windows, late = self.task, self.windows, self.best.late.clone()
        ends = _Patches(
            corner, content.clone(), aim, self.best.score.new_full(aim.shape, -torch.inf)
        )
        width = min(max(_VALUES_IN_A_WAVE // task.images[0].numel(), 1), _LARGEST_WAVE)
        for wave in torch.arange(len(aim), device=aim.device).split(width):
            for group in side_by_side(task, self._open(), len(wave)):
                at = wave[:, None].expand_as(group).flatten(), group.flatten()
                rows = self.rows[at[1]]
                clean = task.images[rows]
                walk = _Ascent(
                    task,
                    windows.side,
                    steps,
                    clean,
                    task.goal[rows],
                    clean,
                    windows,
                    corner[at],
                    content[at],
                    aim[at],
                    size,
                )
                reached = self.best.pursue(walk, rows, stop_early=not task.past_boundary)
                ends.content[at] = windows.cut(reached.images, corner[at])
                ends.score[at] = reached.score
        if not is_full:
            self.best.late = late  # the end of a short run says nothing about convergence
        return ends


class PatchPGD(SearchAttack):
    traits = Traits({"gradients"}, (Patch,), iterative=True, may_stop_early=True)
    passes = 2000

    def __init__(
        self, steps: int = 50, places: int = 200, targets: int = 9, exhaustive: bool = False
    ) -> None:
        super().__init__(exhaustive)
        require_counts(steps=steps, places=places, targets=targets)
        self.steps, self.places, self.targets = steps, places, targets

    def search(self, task: AttackTask[Patch], eps: float, best: Best) -> None:
        height, width = task.images.shape[2:]
        windows = Windows(height, width, task.threat.side(task.images, eps))
        rows = best.every_row() if task.past_boundary else best.standing()
        if not (windows.side and len(rows)):
            return
        images_held = math.ceil(_MOST_RUNS_HELD * windows.side**2 / (height * width))
        for group in side_by_side(task, rows, images_held):
            own = group[0]
            rivals = task.goal[own].aims(task.model.logits(task.images[own]), self.targets)
            self._carry_out(_Search(task, windows, best, own, rivals))

    def _carry_out(self, search: _Search) -> None:
        task = search.task
        search.guess()
        if search.narrow(0):
            search.scan(self.places)
        if search.narrow(self.needed(task, _CLOSED_FOR_RIVALS)):
            search.try_rivals()
        stride = search.windows.stride(self.places)
        for turn in range(_ROUNDS):
            if search.narrow(self.needed(task, _CLOSED_FOR_NEIGHBOURS)):
                search.try_neighbours(max(stride >> turn + 1, 1), 2 + turn)
        if search.narrow(self.needed(task, _CLOSED_FOR_FULL_RUNS)):
            search.finish(self.steps)
