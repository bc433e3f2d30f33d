"""A detector that is fitted to a trained model: the distance to the nearest class's mean image."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import harness


@harness.register_model("prototypes")
class Prototypes(harness.ModelAdapter):
    def __init__(self, dataset: harness.DatasetInfo) -> None:
        super().__init__(dataset)
        self.classifier = nn.Linear(math.prod(dataset.shape), dataset.classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(images.flatten(1))
        return logits

    def recipe(self) -> harness.Recipe:
        return harness.Recipe(epochs=10, batch_size=64)

    def fit_detector(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        sums = torch.zeros_like(self.classifier.weight)
        counts = sums.new_zeros(len(sums), 1)
        for images, labels in batches:
            members = nn.functional.one_hot(labels, len(sums)).T.to(images)
            sums += members @ images.flatten(1)
            counts += members.sum(1, keepdim=True)
        # As a buffer, it follows the model to another device.
        self.means = nn.Buffer(sums / counts.clamp_min(1), persistent=False)

    def predict(self, images: Tensor) -> harness.Prediction:
        distances = (images.flatten(1)[:, None] - self.means).square().mean(2)
        return harness.Prediction(self(images), {"distance": distances.amin(1)})
