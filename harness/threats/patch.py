"""A patch: one square of side ε pixels, anywhere inside the image, with any content."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness import DatasetInfo, InputError
from harness.threats.image_sizes import is_small
from harness.toolkit import PixelSet


class Patch(PixelSet):
    label = "patch"
    description = "paint anything on one square of side ε pixels, anywhere in the image"
    attacks = ("patch-pgd", "patch-rs")

    def size(self, delta: Tensor) -> Tensor:
        changed = (delta != 0).any(1)
        return _extent(changed.any(2)).maximum(_extent(changed.any(1))).to(delta)

    def side(self, images: Tensor, eps: float) -> int:
        """The side of the largest square that fits the budget and these images."""
        return int(min(eps, *images.shape[2:]))

    def best_corner(self, worth: Tensor, side: int) -> Tensor:
        """The top row and left column of each image's window with the most `worth`: N×2."""
        # Differences of running sums would lose a small window's worth beside a large one's.
        sums = worth[:, 0].unfold(1, side, 1).sum(3).unfold(2, side, 1).sum(3)
        place = sums.flatten(1).argmax(1)
        return torch.stack([place // sums.shape[2], place % sums.shape[2]], 1)

    def choose(self, worth: Tensor, eps: float) -> Tensor:
        side, (height, width) = self.side(worth, eps), worth.shape[2:]
        lines = torch.arange(max(height, width), device=worth.device)
        offsets = lines - self.best_corner(worth, side)[:, :, None]
        inside = (offsets >= 0) & (offsets < side)
        return inside[:, :1, :height, None] & inside[:, 1:, None, :width]

    def default_budgets(self, data: DatasetInfo) -> Sequence[float]:
        return (min(5 if is_small(data) else 20, *data.shape[1:]),)

    def check_budget(self, eps: float, data: DatasetInfo) -> None:
        height, width = data.shape[1:]
        if eps > (shorter := min(height, width)):
            raise InputError(
                f"A patch of side {eps:g} does not fit in the {height}×{width} images of "
                f"{data.name}. The budget is the square's side in pixels, not its area: give "
                f"{shorter} or less."
            )
        super().check_budget(eps, data)


def _extent(marked: Tensor) -> Tensor:
    """How many places of each row lie from its first mark to its last."""
    return ((marked.cumsum(1) > 0) & (marked.flip(1).cumsum(1).flip(1) > 0)).sum(1)
