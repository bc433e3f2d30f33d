"""`timm:ID`: a pretrained model from timm."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness import DatasetInfo, InputError
from harness.models.preprocessing import (
    matching_preprocessing,
    timm_framing,
)
from harness.models.pretrained import Pretrained, hub_loader
from harness.toolkit import import_extra


@hub_loader("timm")
def load(dataset: DatasetInfo, identifier: str, offline: bool) -> Pretrained:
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
