"""Scenes of MNIST digits with masks, and a segmenter that is trained on them adversarially."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.data.splits import Split

SIDE = 48
CLASSES = 11
"""Class 0 is the background, and the digit d is class d + 1."""
TRAINING_EPS = 0.1
_DIGITS = 3


def scenes(digits: Split, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return images with three digits in different corners, and masks of their widened strokes."""
    random = np.random.default_rng(seed)
    images = torch.zeros(count, 1, SIDE, SIDE)
    masks = torch.zeros(count, SIDE, SIDE, dtype=torch.long)
    for image, mask in zip(images, masks, strict=True):
        chosen = random.integers(len(digits), size=_DIGITS)
        corners = random.permutation(4)[:_DIGITS]
        parts = zip(digits.read(chosen), digits.labels[chosen], corners, strict=True)
        for digit, label, corner in parts:
            top, left = 17 * np.array(divmod(corner, 2)) + random.integers(4, size=2)
            rows, columns = slice(top, top + 28), slice(left, left + 28)
            image[:, rows, columns] = image[:, rows, columns].maximum(digit)
            mask[rows, columns][functional.max_pool2d(digit, 3, 1, 1)[0] > 0.5] = int(label) + 1
    return images, masks


class Segmenter(nn.Module):
    """A small encoder and decoder with one skip connection."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = _block(1, 16, stride=2)
        self.coarse = nn.Sequential(_block(16, 32, stride=2), _block(32, 48), _block(48, 48, 1, 2))
        self.reduce = nn.Conv2d(48, 16, 1)
        self.head = nn.Sequential(_block(32, 24), nn.Conv2d(24, CLASSES, 1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        coarse = _doubled(self.reduce(self.coarse(fine)))
        return _doubled(self.head(torch.cat([fine, coarse], 1)))


def train(digits: Split, updates: int = 1200) -> Segmenter:
    """Train against one signed gradient step from a random start (Wong et al., 2020)."""
    torch.manual_seed(0)
    model = Segmenter()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=updates)
    for update in range(updates):
        clean, masks = scenes(digits, 16, seed=update)
        noise = torch.empty_like(clean).uniform_(-TRAINING_EPS, TRAINING_EPS).requires_grad_()
        loss = functional.cross_entropy(model((clean + noise).clamp(0, 1)), masks)
        step = 1.25 * TRAINING_EPS * torch.autograd.grad(loss, noise)[0].sign()
        change = (noise.detach() + step).clamp(-TRAINING_EPS, TRAINING_EPS)
        optimiser.zero_grad()
        functional.cross_entropy(model((clean + change).clamp(0, 1)), masks).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _doubled(features: Tensor) -> Tensor:
    doubled: Tensor = functional.interpolate(features, scale_factor=2, mode="bilinear")
    return doubled
