"""Models of each task whose worst cases are known, and their data."""

import numpy as np
import torch
from torch import nn

SIDE = 24
COLOURS = ("red", "green", "blue")


def random_images(count, shape, seed=0):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def linear_labels(count=30, labels=4, seed=0):
    """A linear multi-label model, with truth that it gets right nine times in ten."""
    torch.manual_seed(seed)
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(48, labels)),
        random_images(count, (3, 4, 4)),
    )
    with torch.no_grad():
        model[1].weight.normal_()
        model[1].bias -= model(images).mean(0)
        truth = (model(images) > 0) ^ (torch.rand(count, labels) < 0.1)
    return model, (images, truth.long())


def worst_label_logits(model, images, truth, eps):
    """Under ℓ∞, each pixel goes to the end of its range that harms the label."""
    weight, bias, flat = model[1].weight.detach(), model[1].bias.detach(), images.flatten(1)
    towards_wrong = (1 - 2 * truth)[:, :, None] * weight.sign()
    return ((flat[:, None] + eps * towards_wrong).clamp(0, 1) * weight).sum(2) + bias


def per_pixel(count=12, classes=5, seed=0):
    """A linear segmenter that sees one pixel at a time, with some wrong and some ignored truth."""
    torch.manual_seed(seed)
    model, images = nn.Conv2d(3, classes, 1), random_images(count, (3, 6, 8))
    with torch.no_grad():
        model.weight.normal_(std=3)
        model.bias -= model(images).mean((0, 2, 3))
        masks = model(images).argmax(1)
    masks[torch.rand(masks.shape) < 0.05] = 0
    masks[torch.rand(masks.shape) < 0.1] = 255
    return model, (images, masks)


def robust_pixels(model, images, masks, eps):
    """Under ℓ∞, a pixel is robust if no class overtakes the true one at its own best corner."""
    weight, bias = model.weight.detach()[:, :, 0, 0], model.bias.detach()
    pixels, truth = images.movedim(1, -1)[masks != 255], masks[masks != 255]
    gaps = weight - weight[truth][:, None]
    corners = (pixels[:, None] + eps * gaps.sign()).clamp(0, 1)
    return int((((corners * gaps).sum(2) + bias - bias[truth][:, None]).amax(1) <= 0).sum())


class CellDetector(nn.Module):
    """Each cell of 8×8 pixels is a box of its brightest colour, scored by that colour's mean.

    An object of brightness b is therefore found under ℓ∞ exactly while b − ε ≥ 0.5.
    """

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(20.0))

    def forward(self, images):
        results = []
        for image in images:
            means, labels = nn.functional.avg_pool2d(image, 8).max(0)
            rows, columns = torch.meshgrid(*map(torch.arange, means.shape), indexing="ij")
            corners = 8.0 * torch.stack([columns, rows], -1).flatten(0, 1).to(image.device)
            scores = (self.gain * (means.flatten() - 0.5)).sigmoid()
            boxes = torch.cat([corners, corners + 8], 1)
            results.append({"boxes": boxes, "scores": scores, "labels": labels.flatten()})
        return results


def coloured_cells(count=12, seed=0):
    """Images of three sizes with up to three objects, and the brightness of every object."""
    random, images, truth, brightness = np.random.default_rng(seed), [], [], []
    for number in range(count):
        height, width = [(SIDE, SIDE), (16, 32), (32, 16)][number % 3]
        image, boxes, labels = torch.full((3, height, width), 0.1), [], []
        for cell in random.permutation(8)[: (number + 1) % 4]:
            top, left = 8 * np.array(divmod(cell, width // 8))
            labels.append(int(random.integers(3)))
            brightness.append(int(random.integers(115, 200)) / 255)
            image[labels[-1], top : top + 8, left : left + 8] = brightness[-1]
            boxes.append([left, top, left + 8, top + 8])
        images.append(image)
        boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
        truth.append({"boxes": boxes, "labels": torch.tensor(labels, dtype=torch.long)})
    return (images, truth), np.array(brightness)
