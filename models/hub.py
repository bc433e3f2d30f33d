"""Pretrained models from timm, Hugging Face and torchvision, each with its own preprocessing."""

import math
from collections.abc import Callable, Iterator, Sequence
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


class Pretrained(ModelAdapter):
    def __init__(
        self,
        dataset: DatasetInfo,
        network: nn.Module,
        framing: Framing,
        statistics: tuple[Sequence[float], Sequence[float]],
        class_names: Sequence[str] | None,
    ) -> None:
        super().__init__(dataset)
        self.network, self.framing, self.class_names = network, framing, class_names
        self.normalize = Normalize(*statistics, framing.size)

    def forward(self, images: Tensor) -> Any:
        # A grey image broadcasts against the three means.
        return self.network(self.normalize(images).contiguous(memory_format=torch.channels_last))


def from_timm(identifier: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
    timm = import_extra("timm", "timm")
    name = identifier.removeprefix("timm/")
    with _hub_offline(offline):
        network = timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    size = tuple(config["input_size"][1:])
    scaled = tuple(math.floor(side / config["crop_pct"]) for side in size)
    keeps_shape = config["crop_mode"] == "center" and scaled[0] == scaled[1]
    resize: Any = scaled[0] if keeps_shape else scaled
    names = network.pretrained_cfg.get("label_names")
    if names is None and (subset := timm.data.infer_imagenet_subset(network)):
        imagenet = timm.data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(i, True) for i in range(imagenet.num_classes())]
        names = [name.partition(":")[0] for name in names]
    framing = Framing((size[0], size[1]), resize, config["interpolation"])
    return Pretrained(dataset, network, framing, (config["mean"], config["std"]), names)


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
    config = transformers.AutoImageProcessor.from_pretrained(identifier, **options).to_dict()
    statistics = ([0.0], [1.0])
    if config.get("do_normalize", True):
        statistics = (config["image_mean"], config["image_std"])
    names = [name for _, name in sorted(network.config.id2label.items())]
    placeholders = names[0] == "LABEL_0"
    return Pretrained(
        dataset, network, _hf_framing(config), statistics, None if placeholders else names
    )


def _hf_framing(config: dict[str, Any]) -> Framing:
    size, method = config["size"], Image.Resampling(int(config.get("resample", 2))).name.lower()
    edge = size.get("shortest_edge")
    resize = edge or (size["height"], size["width"])
    crop = (edge, edge) if edge else resize
    if config.get("do_center_crop"):
        crop = (config["crop_size"]["height"], config["crop_size"]["width"])
    elif edge and config.get("crop_pct"):  # ConvNeXt's processor, which the ResNets use too
        resize = int(edge / config["crop_pct"]) if edge < 384 else crop
    return Framing(crop, resize, method, round_down=True)


def from_torchvision(identifier: str, dataset: DatasetInfo, offline: bool) -> Pretrained:
    """`identifier` is `resnet18`, or `resnet18.IMAGENET1K_V1` to choose among its weights."""
    import torchvision

    name, _, version = identifier.partition(".")
    weights = torchvision.models.get_model_weights(name)[version.upper() or "DEFAULT"]
    file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if offline and not file.exists():
        raise InputError(f"Downloads are off, and {file} is missing. Fetch {weights.url} to there.")
    steps = weights.transforms()
    framing = Framing((steps.crop_size[0],) * 2, steps.resize_size[0], steps.interpolation.value)
    network = torchvision.models.get_model(name, weights=weights)
    return Pretrained(
        dataset, network, framing, (steps.mean, steps.std), weights.meta["categories"]
    )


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
