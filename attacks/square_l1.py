"""Square Attack in the ℓ1 ball, after Croce and Hein (2021)."""

import math

import numpy as np
import torch
from torch import Tensor

from harness.attacks.random_search import RandomSearch
from harness.toolkit import per_image

P = dict(first=0.5, drop=0.5, near=0.3, pw=2, amp=1.0, ch=0.5)


class L1Squares(RandomSearch):
    def first(self) -> Tensor:
        noise = self.on_device(self.random.uniform(-1, 1, self.clean.shape[1:]).astype(np.float32))
        return self.project(self.clean + 3 * noise)

    def mutate(self, step: int) -> Tensor:
        random = self.random
        channels, height, width = self.clean.shape[1:]
        delta = self.current - self.clean
        share = P["first"] * (1 - step / self.steps) ** P["pw"]
        largest = max(math.sqrt(self.eps * share) * 2, 1)
        side = min(math.ceil(largest * (1 - random.random())), height, width)
        mass = delta.abs().sum(1).flatten(1).cumsum(1)

        def at_mass():
            place = (mass < mass[:, -1:] * random.random()).sum(1)
            return place // width, place % width

        def square(row, column):
            rows = torch.arange(height, device=mass.device) - (row[:, None] - side // 2)
            columns = torch.arange(width, device=mass.device) - (column[:, None] - side // 2)
            return ((rows >= 0) & (rows < side))[:, None, :, None] & ((columns >= 0) & (columns < side))[:, None, None]

        row, column = at_mass()
        if random.random() < P["near"]:
            row, column = row + int(random.integers(-2, 3)), column + int(random.integers(-2, 3))
        else:
            row, column = row * 0 + int(random.integers(height)), row * 0 + int(random.integers(width))
        filled = square(row.clamp(0, height - 1), column.clamp(0, width - 1))
        if random.random() < P["drop"]:
            delta = delta * ~square(*at_mass())
        draws = random.random((channels, 1, 1), np.float32)
        on = random.random((channels, 1, 1)) < P["ch"]
        on[random.integers(channels)] = True
        mean = (self.clean * filled).sum((2, 3), keepdim=True) / filled.sum((2, 3), keepdim=True)
        sign = torch.where(self.on_device(draws) >= mean, 1.0, -1.0) * self.on_device(on.astype(np.float32))
        amp = P["amp"] * (0.3 + 1.2 * random.random())
        return self.project(self.clean + P.get("up", 1.2) * delta + amp * sign * filled)
