"""A model and images on which the smallest error of a fast copy changes a count."""

import numpy as np
import torch
from torch import nn

from harness.engine.fast_copy import copies
from harness.protocol import attack_choice
from harness.protocol.presets import Stage

COUNT, EPS = 120, 0.01
OPTIONS = {"eps": EPS, "no_detection": True, "layout": "nchw"}


def copy_small_models(monkeypatch):
    """Copy any model, emulate bfloat16 where it is missing, and keep `standard` to one attack."""
    monkeypatch.setattr(copies, "FEWEST_MULTIPLICATIONS", {torch.float32: 0, torch.bfloat16: 0})
    monkeypatch.setattr(copies, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(attack_choice, "preset_stages", lambda *_: [Stage(("short-search",))])


class Affine(nn.Module):
    """An affine classifier, whose least margin in a ball has a closed form."""

    def __init__(self, interfere=lambda images, logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.interfere = interfere
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.Flatten()
        ).extend([nn.Linear(128, 32), nn.Linear(32, 2)])
        self.eval().requires_grad_(False)
        self.layers[-1].weight *= 100
        self.layers[-1].bias -= self.layers(torch.full((1, 1, 8, 8), 0.5))[0]

    def forward(self, images):
        return self.interfere(images, self.layers(images))


def near_the_boundary(spread):
    """Return images of class 0, of which exactly half can be broken, all by at most `spread`."""
    network = Affine().double()
    images = 0.4 + 0.2 * torch.rand(COUNT, 1, 8, 8, dtype=torch.float64).requires_grad_()
    margins = network(images).diff()[:, 0]
    slope = torch.autograd.grad(margins[0], images)[0][0]
    reach = EPS * slope.abs().sum()
    wanted = reach * (spread * torch.linspace(-1, 1, COUNT) - 1)
    images = images + (wanted - margins).view(-1, 1, 1, 1) * slope / slope.square().sum()
    return images.detach().float().numpy(), np.zeros(COUNT, int)
