"""`torchvision:ID`: a pretrained model from torchvision."""

from pathlib import Path

import torch

from harness import DatasetInfo, Framing, InputError
from harness.models.preprocessing import (
    matching_preprocessing,
)
from harness.models.pretrained import Pretrained, hub_loader


@hub_loader("torchvision")
def load(dataset: DatasetInfo, identifier: str, offline: bool) -> Pretrained:
    """`identifier` is `resnet18`, or `resnet18.IMAGENET1K_V1` to choose among its weights."""
    import torchvision

    name, _, version = identifier.partition(".")
    weights = torchvision.models.get_model_weights(name)[version.upper() or "DEFAULT"]
    file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if offline and not file.exists():
        raise InputError(f"Downloads are off, and {file} is missing. Fetch {weights.url} to there.")
    own = weights.transforms()
    framing = Framing((own.crop_size[0],) * 2, own.resize_size[0], own.interpolation.value)
    steps = matching_preprocessing(f"torchvision:{identifier}", own, [framing], channels=3)
    network = torchvision.models.get_model(name, weights=weights)
    return Pretrained(dataset, network, steps, weights.meta["categories"])
