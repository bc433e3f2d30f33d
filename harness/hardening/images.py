"""The training split as hardening reads it, with a part held out. No test image is read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from harness.data.splits import Indices, Split, hold_out, shuffled
from harness.loading.loaded_model import LoadedModel

_WANTED_VALIDATION_IMAGES = 100
"""A small split gives up to a fifth of its images towards this number, which is our choice."""
_IMAGES_OF_EACH_CLASS = 5
"""We hold out at least this many images of each class, or a third of a smaller class."""
_QUICK_TRAINING_IMAGES = 5000
"""`--quick` trains on at most this many images. We chose it to take seconds on a small model."""


@dataclass(frozen=True)
class Images:
    loaded: LoadedModel
    split: Split
    training: Indices
    validation: Indices
    """Both are in a fixed random order, but `validation` starts with a few images of each class."""

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Images":
        """Hold out at least the images on which the harness trains none of its own models."""
        assert loaded.data.train is not None
        split = loaded.view(loaded.data.train)
        count = max(len(hold_out(split)[1]), min(_WANTED_VALIDATION_IMAGES, len(split) // 5))
        order = shuffled(len(split), 0)
        # Without images of a rare class, no validation could see the model give that class up.
        by_class = pd.Series(order).groupby(split.labels[order])
        quota = np.minimum(_IMAGES_OF_EACH_CLASS, by_class.transform("size") // 3)
        is_in_quota = (by_class.cumcount() < quota).to_numpy()
        is_in_sample = np.arange(len(order)) < count
        validation = np.concatenate([order[is_in_quota], order[is_in_sample & ~is_in_quota]])
        training = order[~(is_in_quota | is_in_sample)]
        most = _QUICK_TRAINING_IMAGES if loaded.settings.quick else None
        return cls(loaded, split, training[:most], validation)

    def read(self, indices: Indices) -> tuple[Tensor, Tensor]:
        """Return these images and their labels, on the model's device."""
        labels, device = self.loaded.labels(self.split, indices), self.loaded.device
        return self.split.read(indices).to(device), labels.to(device)

    def batches(self, indices: Indices, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.read, np.array_split(indices, math.ceil(len(indices) / size)))
