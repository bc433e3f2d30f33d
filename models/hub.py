"""Pretrained models from timm, Hugging Face and torchvision, each with its own preprocessing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter, Normalize
from harness.core.errors import InputError, describe
from harness.core.extras import import_extra
from harness.core.info import DatasetInfo, Framing
from harness.models.preprocessing import (
    Preprocessing,
    hugging_face_framings,
    matching_preprocessing,
    timm_framing,
)


class Pretrained(ModelAdapter):
    def __init__(
        self,
        dataset: DatasetInfo,
        network: nn.Module,
        steps: Preprocessing,
        class_names: Sequence[str] | None,
        patch_size: int | None = None,
    ) -> None:
        """With a `patch_size`, the network takes a sequence of patches, as SigLIP 2 does."""
        super().__init__(dataset)
        self.network, self.framing, self.class_names = network, steps.framing, class_names
        self.order, self.patch_size = list(steps.order), patch_size
        self.normalize = Normalize(steps.mean, steps.std, steps.framing.size)

    def forward(self, images: Tensor) -> Any:
        # A grey image broadcasts against the three means.
        if images.shape[1] == 3 and self.order != sorted(self.order):
            images = images[:, self.order]
        inputs = self.normalize(images)
        if self.patch_size:
            return self.network(**_as_patches(inputs, self.patch_size))
        return self.network(inputs.contiguous(memory_format=torch.channels_last))


def _as_patches(images: Tensor, side: int) -> dict[str, Tensor]:
    grid = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    patches = grid.flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.int32),
        "spatial_shapes": torch.tensor([grid.shape[1:3]] * len(images), device=images.device),
    }


def _from_patches(inputs: Mapping[str, Tensor], side: int) -> Tensor:
    rows, columns = inputs["spatial_shapes"][0].tolist()
    grid = inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, -1)
    return grid.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)


def from_timm(identifier: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
    timm = import_extra("timm", "timm")
    name = identifier.removeprefix("timm/")
    with _hub_offline(offline):
        network = timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=True)
    if not network.num_classes:
        raise InputError(
            f"timm:{identifier} has no classification head, so it gives features and not class "
            "scores. Choose weights that were trained to classify, such as those tagged in1k."
        )
    config = timm.data.resolve_model_data_config(network)
    steps = matching_preprocessing(
        f"timm:{identifier}",
        timm.data.create_transform(**config),
        [timm_framing(config)],
        config["input_size"][0],
    )
    names = network.pretrained_cfg.get("label_names")
    if names is None and (subset := timm.data.infer_imagenet_subset(network)):
        imagenet = timm.data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(i, True) for i in range(imagenet.num_classes())]
        names = [name.partition(":")[0] for name in names]
    return Pretrained(dataset, network, steps, names)


def from_hugging_face(identifier: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
    transformers = import_extra("transformers", "hf")
    options = {"local_files_only": offline, "trust_remote_code": False}
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        identifier, output_loading_info=True, **options
    )
    if missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(
            f"hf:{identifier} has no trained weights for {sorted(missing)[0]}, so it would answer "
            "at random. Choose a model that was trained for image classification."
        )
    # Files are framed with Pillow, and so they are by this form of the processor.
    is_recent = int(transformers.__version__.partition(".")[0]) >= 5
    pillow: dict[str, object] = {"backend": "pil"} if is_recent else {"use_fast": False}
    processor = transformers.AutoImageProcessor.from_pretrained(identifier, **options, **pillow)
    config = processor.to_dict()
    patch_size = config["patch_size"] if "max_num_patches" in config else None

    def process(picture: Image.Image) -> Tensor:
        inputs = processor(picture, return_tensors="pt")
        return _from_patches(inputs, patch_size) if patch_size else inputs["pixel_values"][0]

    channels = getattr(network.config, "num_channels", 3)
    framings = hugging_face_framings(config, process, dataset.shape[1:], channels)
    steps = matching_preprocessing(f"hf:{identifier}", process, framings, channels)
    names = [name for _, name in sorted(network.config.id2label.items())]
    placeholders = names[0] == "LABEL_0"
    return Pretrained(dataset, network, steps, None if placeholders else names, patch_size)


def from_torchvision(identifier: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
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


HUBS: dict[str, Callable[[str, DatasetInfo, bool], Pretrained]] = {
    "timm": from_timm,
    "hf": from_hugging_face,
    "torchvision": from_torchvision,
}


def load_pretrained(name: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
    hub, _, identifier = name.partition(":")
    try:
        model = HUBS[hub](identifier, dataset, offline)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {name} ({describe(error)[:300]}). Check the spelling, and that the hub "
            "can be reached or the model is in its cache."
        ) from error
    return model.to(memory_format=torch.channels_last)


@contextmanager
def _hub_offline(offline: bool) -> Iterator[None]:
    """timm has no argument for this, and the hub client reads its variable only on import."""
    constants = import_extra("huggingface_hub.constants", "timm")
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or offline
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
