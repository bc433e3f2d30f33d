"""`torchvision:ID` loads a pretrained model, or builds its architecture for a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness import DatasetInfo, Framing, InputError
from harness.models.declarations import parse_declaration
from harness.models.hubs.fine_tuned import (
    HubSettings,
    assumed_preprocessing,
    require_side,
    side_of_positions,
)
from harness.models.hubs.new_heads import fit_to_checkpoint
from harness.models.hubs.preprocessing import matching_preprocessing
from harness.models.hubs.pretrained import Pretrained, hub_loader

_AUXILIARY = {"inception_v3": "AuxLogits.", "googlenet": "aux1."}
"""These two architectures have auxiliary heads, whose keys start with these prefixes."""


@hub_loader("torchvision")
def load(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> Pretrained:
    """Load a model such as `resnet18`, or `resnet18.IMAGENET1K_V1` to choose its weights."""
    import torchvision

    title = f"torchvision:{identifier}"
    name, _, version = identifier.lower().partition(".")
    # The subpackage of a builder, such as "detection", gives its task.
    family = torchvision.models.get_model_builder(name).__module__.split(".")[2]
    parse_declaration({"task": family}).require_task(title, dataset)
    weights = torchvision.models.get_model_weights(name)[version.upper() or "DEFAULT"]
    file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if offline and not settings.tensors_for and not file.exists():
        raise InputError(f"Downloads are off, and {file} is missing. Fetch {weights.url} to there.")
    transform, names = weights.transforms(), weights.meta["categories"]
    size = (transform.crop_size[0],) * 2
    framing = Framing(size, transform.resize_size[0], transform.interpolation.value)
    preprocessing = matching_preprocessing(title, transform, [framing], channels=3)
    if not settings.tensors_for:
        network = torchvision.models.get_model(name, weights=weights)
        return Pretrained(dataset, network, preprocessing, names)

    defaults = {"init_weights": False} if name in _AUXILIARY else {}
    network = torchvision.models.get_model(name, **defaults | options)
    state = settings.tensors_for(network)
    arguments, saved_side = _checkpoint_arguments(name, network, state)
    require_side(title, saved_side, settings.side)
    if name == "maxvit_t" and (side := settings.side or state.side):
        arguments["input_size"] = (side, side)
    if arguments:
        network = torchvision.models.get_model(name, **defaults | arguments | options)
    changes = fit_to_checkpoint(network, state, title)
    notes = changes.notes
    if name in _AUXILIARY and "transform_input" not in options and not changes.channels:
        network.transform_input = True
        notes += (
            "rescales its normalised input, as torchvision's pretrained one does. If it was "
            f"trained from scratch, name it {title},transform_input=false.",
        )
    preprocessing = assumed_preprocessing(
        preprocessing, settings.side, changes.channels, saved_side
    )
    names = names if changes.classes == len(names) else None
    return Pretrained(dataset, network, preprocessing, names, notes)


def _checkpoint_arguments(
    name: str, network: Any, state: Mapping[str, Tensor]
) -> tuple[dict[str, Any], int | None]:
    """Return the builder arguments that the checkpoint needs, and any image side that it fixes."""
    if name in _AUXILIARY and not any(key.startswith(_AUXILIARY[name]) for key in state):
        return {"aux_logits": False}, None
    if not name.startswith("vit_"):
        return {}, None
    side, built = network.image_size, network.encoder.pos_embedding
    grid = [side // network.patch_size] * 2
    saved = side_of_positions(state.get("encoder.pos_embedding"), built, grid, side)
    return {} if saved in (None, side) else {"image_size": saved}, saved
