"""`hf:ID`: a model of Hugging Face transformers, from the hub or from a folder."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from harness import DatasetInfo, Framing, InputError
from harness.models.fine_tuned import Tuning, assumed
from harness.models.new_heads import BUILT_CLASSES, refit
from harness.models.preprocessing import (
    Preprocessing,
    hugging_face_framings,
    matching_preprocessing,
)
from harness.models.pretrained import Pretrained, hub_loader
from harness.toolkit import import_extra

_IMAGENET = Preprocessing(
    Framing((224, 224), (224, 224)), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (0, 1, 2)
)


@hub_loader("hf")
def load(
    dataset: DatasetInfo, identifier: str, offline: bool, tuning: Tuning, options: dict[str, Any]
) -> Pretrained:
    transformers, title = import_extra("transformers", "hf"), f"hf:{identifier}"
    if tuning.folder:
        _refuse_code(transformers, tuning.folder)
    place, kind = str(tuning.folder or identifier), transformers.AutoModelForImageClassification
    safely = {"local_files_only": offline or bool(tuning.folder), "trust_remote_code": False}
    if tuning.tensors_for:
        config = transformers.AutoConfig.from_pretrained(place, **safely, **options)
        names, config.num_labels = _names(config), BUILT_CLASSES
        network = kind.from_config(config, trust_remote_code=False).float()
        fit = refit(network, tuning.tensors_for(network), title)
        names, notes = names if fit.classes == len(names or ()) else None, fit.notes
    else:
        network, loading = kind.from_pretrained(place, output_loading_info=True, **safely)
        if missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
            raise InputError(
                f"{title} has no trained weights for {sorted(missing)[0]}, so it would answer "
                "at random. Choose a model that was trained for image classification."
            )
        names = _names(network.config)
        notes = _unused_weights(title, network, loading["unexpected_keys"]) if tuning.folder else ()
    channels = getattr(network.config, "num_channels", 3)
    if tuning.folder and not _has_processor(tuning.folder, network.config):
        side = getattr(network.config, "image_size", None)
        own = side if isinstance(side, int) else None
        steps = assumed(_IMAGENET, tuning.side, channels if channels != 3 else None, own)
        return Pretrained(dataset, network, steps, names, notes)
    steps, patch_size = _steps(transformers, title, place, safely, dataset, channels)
    if tuning.tensors_for:
        steps = assumed(steps, tuning.side, fit.channels)
    return Pretrained(dataset, network, steps, names, notes, patch_size)


def _unused_weights(title: str, network: Any, keys: Collection[str]) -> tuple[str, ...]:
    """transformers drops them. Further blocks of a kind that the network has are no side part."""

    def stack(key: str) -> str:
        return re.sub(r"\.\d+\..*", ".", key)

    stacks = {stack(key) for key in network.state_dict()}
    if further := sorted(key for key in keys if stack(key) in stacks):
        raise InputError(
            f"{title} has weights for more layers than its config.json gives, such as "
            f"{further[0]}. Save both again with save_pretrained."
        )
    return (
        (f"has weights that its architecture does not use, such as {min(keys)}.",) if keys else ()
    )


def _refuse_code(transformers: Any, folder: Path) -> None:
    def refuse_kernels(entries: dict[str, Any]) -> dict[str, Any]:
        # transformers would fetch a kernel of this name from the hub, and import it.
        if any("_implementation" in key and "/" in str(value) for key, value in entries.items()):
            raise InputError(
                f"{folder / 'config.json'} names a kernel from the hub, which is never run. Remove "
                "its attn_implementation."
            )
        return entries

    config = json.loads((folder / "config.json").read_bytes(), object_hook=refuse_kernels)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"The model in {folder} needs its own code, which is never run. If you trust it, "
            "register a function that loads it with --plugin."
        )


def _has_processor(folder: Path, config: Any) -> bool:
    """The model's `save_pretrained` does not save it. A wrapped timm model has it in its config."""
    return any(folder.glob("*processor_config.json")) or hasattr(config, "pretrained_cfg")


def _names(config: Any) -> list[str] | None:
    names = [name for _, name in sorted(config.id2label.items())]
    return None if names[:1] == ["LABEL_0"] else names


def _steps(
    transformers: Any,
    title: str,
    place: str,
    safely: Mapping[str, bool],
    dataset: DatasetInfo,
    channels: int,
) -> tuple[Preprocessing, int | None]:
    """Also the side of a patch, if the network takes a sequence of them."""
    # Files are framed with Pillow, and so they are by this form of the processor.
    is_recent = int(transformers.__version__.partition(".")[0]) >= 5
    pillow: dict[str, object] = {"backend": "pil"} if is_recent else {"use_fast": False}
    processor = transformers.AutoImageProcessor.from_pretrained(place, **safely, **pillow)
    config = processor.to_dict()
    patch_size = config["patch_size"] if "max_num_patches" in config else None

    def process(picture: Image.Image) -> Tensor:
        inputs = processor(picture, return_tensors="pt")
        return _from_patches(inputs, patch_size) if patch_size else inputs["pixel_values"][0]

    framings = hugging_face_framings(config, process, dataset.shape[1:], channels)
    return matching_preprocessing(title, process, framings, channels), patch_size


def _from_patches(inputs: Mapping[str, Tensor], side: int) -> Tensor:
    rows, columns = inputs["spatial_shapes"][0].tolist()
    grid = inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, -1)
    return grid.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)
