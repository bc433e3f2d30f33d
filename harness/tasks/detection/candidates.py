"""A detector's rows for one image: those that it reports, and further candidates for attacks."""

import torch
from torch import Tensor

Detections = dict[str, Tensor]
"""One image's "boxes" (D×4 corners, in pixels), "scores", "labels" and perhaps "reported"."""

MAX_ROWS = 1000
"""Candidates fill an image's rows up to this number, which we chose to bound a loss's cost."""


def wants_candidates(images: Tensor) -> bool:
    return images.requires_grad and torch.is_grad_enabled()


def corners(boxes: Tensor) -> Tensor:
    """Turn each box's centre, width and height into its left, top, right and bottom."""
    centres, sides = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)
