"""A corruption's counterpart of an attack. It searches nothing, and never asks the model."""

import numpy as np
import torch
from torch import Tensor

from harness import Attack, AttackTask, Traits
from harness.threats.corruptions import Corruption


class Corrupt(Attack):
    """A seed for each image, from the run's seed and the image's place in the data."""

    traits = Traits(needs=(), threats=(Corruption,))
    passes = 0

    def perturb(self, task: AttackTask[Corruption], eps: float) -> Tensor:
        sequences = (np.random.SeedSequence([task.seed, index]) for index in task.indices.tolist())
        return torch.tensor([int(sequence.generate_state(1)[0]) for sequence in sequences])
