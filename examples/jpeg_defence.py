"""A defence that hides its gradients: JPEG at a random quality, in front of a small network."""

import math

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import jpeg

import harness


def compress(images: Tensor) -> Tensor:
    quality = int(torch.randint(50, 90, ()))
    compressed: Tensor = jpeg((images * 255).round().byte().cpu(), quality)
    return compressed.to(images) / 255


@harness.register_model("jpeg")
class JpegDefence(harness.ModelAdapter):
    def __init__(self, dataset: harness.DatasetInfo, bpda: bool = True) -> None:
        super().__init__(dataset)
        self.defence = harness.bpda(compress) if bpda else compress
        pixels = math.prod(dataset.shape)
        self.network = nn.Sequential(
            nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, dataset.classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images if self.training else self.defence(images))
        return logits

    def recipe(self) -> harness.Recipe:
        return harness.Recipe(epochs=10, batch_size=64)
