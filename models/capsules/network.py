"""The base of CapsNet, KCN-GP and KCN: a capsule encoder, a head and an optional decoder.

The sizes are those of appendix A.1 of Killian, Goodwin, Brown and Son, "Kernelized Capsule
Networks" (2019), https://arxiv.org/abs/1906.03164.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from harness import DatasetInfo, ModelAdapter, Prediction, Recipe
from harness.models.capsules.layers import Decoder, PrimaryCapsules, RoutedCapsules
from harness.models.capsules.patch_convolution import NarrowConvolution
from harness.models.recipes import RecipeName, kcn_paper_recipe, tuned_capsule_recipe
from harness.toolkit import Normalize, resize

CAPSULE_SIZE = 16
"""A class capsule has this dimension in both Sabour et al. (2017) and Killian et al. (2019)."""


@dataclass(frozen=True)
class Trunk:
    """The `layers` map a `side`×`side` image to `count` primary capsules of dimension `size`."""

    layers: nn.Sequential
    side: int
    count: int
    size: int


def small_trunk(channels: int) -> Trunk:
    """Build the paper's layers for MNIST if the images are grey, and else those for CIFAR-10."""
    side, first, second, padding = (28, 12, 16, 3) if channels == 1 else (32, 64, 64, 1)
    convolution = NarrowConvolution if channels == 1 else partial(nn.Conv2d, stride=2)
    layers = nn.Sequential(
        convolution(channels, first, 4, padding=padding),
        nn.ReLU(),
        convolution(first, second, 3, padding=1),
        nn.ReLU(),
        PrimaryCapsules(second, kinds=8, size=32, kernel=8),
    )
    return Trunk(layers, side, count=8, size=32)


class CapsuleNetwork(ModelAdapter):
    """Subclasses supply the head, by defining `classify` and `classification_loss`.

    A network with a decoder has the signal "l2", which is the reconstruction error from the capsule
    of the predicted class (Frosst, Sabour and Hinton, 2018, https://arxiv.org/abs/1811.06969).

    Args:
        dataset: The data to classify. Its images are resized to the trunk's side.
        trunk: The layers up to the primary capsules.
        decoder: Whether the network has a decoder.
        routing: The number of routing iterations.
        recipe: "paper" trains as the KCN paper does, and "tuned" uses our own recipe.
    """

    reconstruction_weight = 1.0
    """The training loss adds this multiple of the mean squared reconstruction error."""

    def __init__(
        self,
        dataset: DatasetInfo,
        trunk: Trunk,
        *,
        decoder: bool,
        routing: int,
        recipe: RecipeName = "tuned",
    ) -> None:
        super().__init__(dataset)
        self.follows_paper = recipe == "paper"
        self.pixels = dataset.shape[0] * trunk.side**2
        self.normalize = Normalize(dataset.mean, dataset.std, (trunk.side, trunk.side))
        self.trunk = trunk.layers.to(memory_format=torch.channels_last)
        self.routing = RoutedCapsules(
            trunk.count, trunk.size, dataset.classes, CAPSULE_SIZE, routing
        )
        shape = (dataset.shape[0], trunk.side, trunk.side)
        self.decoder = Decoder(dataset.classes, CAPSULE_SIZE, shape) if decoder else None

    def classify(self, capsules: Tensor) -> Tensor:
        """Return the logits for these class capsules."""
        raise NotImplementedError

    def classification_loss(self, capsules: Tensor, labels: Tensor) -> Tensor:
        """Return the head's training loss, averaged over the batch."""
        raise NotImplementedError

    def head_signals(self, logits: Tensor) -> dict[str, Tensor]:
        """Return the detection signals that the head adds."""
        return {}

    def capsules(self, images: Tensor) -> Tensor:
        """Return the class capsules, as N × classes × `CAPSULE_SIZE`."""
        normalized = self.normalize(images).contiguous(memory_format=torch.channels_last)
        capsules: Tensor = self.routing(self.trunk(normalized))
        return capsules

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.capsules(images))

    def predict(self, images: Tensor) -> Prediction:
        capsules = self.capsules(images)
        logits = self.classify(capsules)
        signals = self.head_signals(logits)
        if self.decoder is not None:
            signals["l2"] = self._squared_error(self.decoder(capsules, logits.argmax(1)), images)
        return Prediction(logits, signals)

    def reconstruct(self, images: Tensor) -> Tensor | None:
        capsules = self.capsules(images)
        return self.decode(capsules, self.classify(capsules).argmax(1))

    def decode(self, capsules: Tensor, classes: Tensor) -> Tensor | None:
        """Decode the capsule of each given class to an image in [0, 1], at the data's size."""
        if self.decoder is None:
            return None
        images = self.normalize.invert(self.decoder(capsules, classes))
        return resize(images, self.dataset.shape[1:]).clamp(0, 1)

    def recipe(self) -> Recipe:
        return (kcn_paper_recipe if self.follows_paper else tuned_capsule_recipe)(self.dataset)

    def training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        capsules = self.capsules(images)
        with torch.autocast(images.device.type, enabled=False):
            loss = self.classification_loss(capsules, labels)
        if self.decoder is None:
            return loss
        error = self._squared_error(self.decoder(capsules, labels), images)
        return loss + self.reconstruction_loss(error.mean())

    def reconstruction_loss(self, mean_error: Tensor) -> Tensor:
        """Return the decoder's term of the training loss."""
        return self.reconstruction_weight * mean_error

    def _squared_error(self, reconstructions: Tensor, images: Tensor) -> Tensor:
        """Return the mean squared error of each normalised image.

        The KCN paper reports an "ℓ2" without defining it, and this is our reading.
        """
        error: Tensor = (reconstructions - self.normalize(images)).square().mean((1, 2, 3))
        return error
