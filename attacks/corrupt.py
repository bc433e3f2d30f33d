"""The "attack" for common corruptions, which searches nothing and never queries the model.

The corruptions are those of Hendrycks and Dietterich (2019): https://arxiv.org/abs/1903.12261. The
threat model applies them, in harness/threats/corruptions.py.
"""

import numpy as np
import torch
from torch import Tensor

from harness import Attack, AttackTask, Traits
from harness.threats.corruptions import Corruption


class Corrupt(Attack):
    """Propose a seed for each image, made from the run's seed and the image's index in the data."""

    traits = Traits(needs=(), threats=(Corruption,), any_task=True)
    passes = 0

    def perturb(self, task: AttackTask[Corruption], eps: float) -> Tensor:
        sequences = (np.random.SeedSequence([task.seed, index]) for index in task.indices.tolist())
        return torch.tensor([int(sequence.generate_state(1)[0]) for sequence in sequences])
