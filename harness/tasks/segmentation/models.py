"""Loading segmenters, and adapting any of them to whole images."""

from collections.abc import Callable
from typing import Any

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.input_spec import InputSpec
from harness.models.hubs.fine_tuned import HubSettings
from harness.tasks.hub_models import (
    factory,
    load_torchvision,
    load_transformers,
    torchvision_weights,
)
from harness.tasks.onnx_files import onnx_factory
from harness.tasks.preprocessing import OWN, Steps
from harness.tasks.resizing import ShorterSide
from harness.tasks.segmentation import onnx_file
from harness.tasks.segmentation.adapter import MASK_SIZES, Segmenter
from harness.tasks.whole_images import LoadedNetwork


def adapt(bare: ModelAdapter, spec: InputSpec) -> Segmenter:
    """Return an adapter that takes whole images, and returns scores for their pixels."""
    return Segmenter(bare, spec.over(bare._declared))


def _load_hugging_face(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> LoadedNetwork:
    auto_classes = ("AutoModelForSemanticSegmentation", "AutoModelForUniversalSegmentation")
    loaded, _ = load_transformers(dataset, identifier, offline, settings, options, auto_classes)
    network: Any = loaded.network
    kind = type(network).__name__
    if not (kind.endswith("SemanticSegmentation") or network.config.model_type in MASK_SIZES):
        raise InputError(
            f"hf:{identifier} is a {kind}, whose masks the harness cannot combine. Register a "
            "harness.ModelAdapter that returns N × classes × H × W scores, with --plugin."
        )
    return loaded


def _load_torchvision(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> LoadedNetwork:
    name, weights = torchvision_weights(dataset, identifier, offline, settings)
    own = weights.transforms()
    sizing, mean, std = ShorterSide(own.resize_size[0]), tuple(own.mean), tuple(own.std)
    steps = Steps(sizing, own.interpolation.value, mean=mean, std=std, channels=3)
    steps = steps.attributed_to(OWN)
    loaded = load_torchvision(dataset, name, weights, settings, options, steps)
    # Only training uses the auxiliary head, but a checkpoint that has one must find it built.
    if hasattr(loaded.network, "aux_classifier"):
        if not settings.tensors_for:
            loaded.network.register_module("aux_classifier", None)
        elif any("aux_classifier." in key for key in settings.tensors_for(loaded.network)):
            options = {"aux_loss": True, **options}
            return load_torchvision(dataset, name, weights, settings, options, steps)
    return loaded


LOADERS: dict[str, Callable[..., ModelAdapter]] = {
    "hf:*": factory("hf", _load_hugging_face),
    "torchvision:*": factory("torchvision", _load_torchvision),
    "*.onnx": onnx_factory(onnx_file.read),
}
