"""A plugin with Wong and Kolter's small MNIST network, which is within the solver's reach."""

from torch import Tensor, nn

import harness


@harness.register_model("two-conv")
class TwoConv(harness.ModelAdapter):
    def __init__(self, dataset: harness.DatasetInfo) -> None:
        super().__init__(dataset)
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images)
        return logits

    def recipe(self) -> harness.Recipe:
        return harness.Recipe(epochs=1, min_steps=200)
