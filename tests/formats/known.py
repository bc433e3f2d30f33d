"""The known-answer model with a signal, as the run beside this file used it."""

import torch

import harness


@harness.register_model("known")
class Known(harness.ModelAdapter):
    def forward(self, images):
        lead = 10 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([torch.zeros_like(lead), lead], 1)

    def predict(self, images):
        return harness.Prediction(self(images), {"brightness": images.mean((1, 2, 3))})
