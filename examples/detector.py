"""An adapter that brings a detector, a reconstruction, a loss and a training recipe."""

import math

from torch import Tensor, nn

import harness


@harness.register_model("guarded")
class Guarded(harness.ModelAdapter):
    """A classifier on an autoencoder's code. A poor reconstruction is suspicious."""

    def __init__(self, dataset: harness.DatasetInfo) -> None:
        super().__init__(dataset)
        pixels = math.prod(dataset.shape)
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU())
        self.classifier = nn.Linear(128, dataset.classes)
        self.decoder = nn.Sequential(nn.Linear(128, pixels), nn.Unflatten(1, dataset.shape))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.encoder(images))
        return logits

    def predict(self, images: Tensor) -> harness.Prediction:
        code = self.encoder(images)
        error = (self.decoder(code) - images).square().mean((1, 2, 3))
        return harness.Prediction(logits=self.classifier(code), signals={"error": error})

    def reconstruct(self, images: Tensor) -> Tensor:
        drawn: Tensor = self.decoder(self.encoder(images))
        return drawn.clamp(0, 1)

    def recipe(self) -> harness.Recipe:
        return harness.Recipe(epochs=30, batch_size=64)

    def training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        prediction = self.predict(images)
        error = prediction.signals["error"].mean()
        return nn.functional.cross_entropy(prediction.logits, labels) + 20 * error
