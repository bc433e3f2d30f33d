"""A model that trains, as the run beside this file used it."""

import torch

import harness


@harness.register_model("taught")
class Taught(harness.ModelAdapter):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, images):
        return self.layer(images.flatten(1) - 0.5)

    def recipe(self):
        return harness.Recipe(epochs=20, learning_rate=0.1)
