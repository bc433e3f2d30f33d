"""The two-layer CNN: the surrogate of transfer attacks, and a robust control."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from harness import DatasetInfo, ModelAdapter, Recipe
from harness.models.recipes import cnn_recipe
from harness.toolkit import Normalize


class CNN(ModelAdapter):
    """Two convolutions with max pooling, then two linear layers."""

    def __init__(self, dataset: DatasetInfo) -> None:
        super().__init__(dataset)
        channels = dataset.shape[0]
        side, pooled = (28, 4) if channels == 1 else (32, 5)
        self.normalize = Normalize(dataset.mean, dataset.std, (side, side))
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * pooled**2, 256),
            nn.ReLU(),
            nn.Linear(256, dataset.classes),
        ).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        normalized = self.normalize(images).contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.layers(normalized)
        return logits

    def recipe(self) -> Recipe:
        return cnn_recipe(self.dataset)


class AdversarialCNN(CNN):
    """The CNN trained on PGD images (Madry et al., 2018), at the field's usual budget."""

    def recipe(self) -> Recipe:
        budget = 0.3 if self.dataset.name in ("mnist", "digits") else 8 / 255
        return replace(super().recipe(), shift=0, adversarial_eps=budget)
