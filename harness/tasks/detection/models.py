"""Loading object detectors, and adapting any of them to whole images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.core.adapter import ModelAdapter
from harness.core.info import DatasetInfo
from harness.core.input_spec import InputSpec
from harness.models.hubs.fine_tuned import HubSettings
from harness.tasks.detection import torchvision_models, yolo_onnx
from harness.tasks.detection.adapter import Detector
from harness.tasks.detection.queries import rule_of_processor
from harness.tasks.hub_models import factory, load_transformers
from harness.tasks.onnx_files import onnx_factory
from harness.tasks.whole_images import LoadedNetwork, network_of


def adapt(bare: ModelAdapter, spec: InputSpec) -> Detector:
    """Return an adapter that takes whole images, and returns boxes in their pixels."""
    spec = spec.over(bare._declared)
    if torchvision_models.is_torchvision_detector(network_of(bare)):
        return torchvision_models.TorchvisionDetector(bare, spec)
    return Detector(bare, spec)


def _load_hugging_face(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> LoadedNetwork:
    auto_classes = ("AutoModelForObjectDetection",)
    loaded, processor = load_transformers(
        dataset, identifier, offline, settings, options, auto_classes
    )
    if processor:
        vars(loaded)["query_rule"] = rule_of_processor(processor, f"hf:{identifier}")
    if any(loaded.steps.sizing.place((300, 500)).padding):
        note = "has its boxes read as shares of the padded image, as its processor labels them."
        notes = (*loaded.model_traits.notes, note)
        loaded.model_traits = replace(loaded.model_traits, notes=notes)
    return loaded


LOADERS: dict[str, Callable[..., ModelAdapter]] = {
    "hf:*": factory("hf", _load_hugging_face),
    "torchvision:*": factory("torchvision", torchvision_models.load),
    "*.onnx": onnx_factory(yolo_onnx.read),
}
