"""Training images are shifted and mirrored at random."""

import torch
from torch import Tensor, nn

from harness.core.info import Recipe


def augment(images: Tensor, recipe: Recipe) -> Tensor:
    """Shift and mirror each image at random, as the recipe says."""
    count, _, height, width = images.shape
    device = images.device
    if recipe.shift:
        mode = {"edge": "replicate", "black": "constant"}[recipe.shift_fill]
        padded = nn.functional.pad(images, [recipe.shift] * 4, mode=mode)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        down, right = torch.randint(2 * recipe.shift + 1, (2, count), device=device)
        images = windows[torch.arange(count, device=device), :, down, right]
    if recipe.flip:
        mirrored = torch.rand(count, 1, 1, 1, device=device) < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    return images
