"""torchvision's detectors, which resize and normalise in a transform of their own."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.input_spec import FROM_TRANSFORM, InputSpec
from harness.core.task import BackgroundClass
from harness.models.hubs.fine_tuned import HubSettings
from harness.models.hubs.preprocessing import describe_normalisation
from harness.tasks.detection.adapter import Detector
from harness.tasks.detection.candidates import wants_candidates
from harness.tasks.detection.torchvision_candidates import WithCandidates, unpack
from harness.tasks.hub_models import load_torchvision, torchvision_weights
from harness.tasks.preprocessing import OWN, Steps, origin_of
from harness.tasks.whole_images import LoadedNetwork, network_of

_WITHOUT_EPS = tuple(
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "keypointrcnn", "maskrcnn", "retinanet")
)
"""torchvision sets the eps of batch norm to 0 when it gives these models their COCO weights."""

_THRESHOLDS = ("score_thresh", "nms_thresh", "detections_per_img", "topk_candidates")


def load(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> LoadedNetwork:
    name, weights = torchvision_weights(dataset, identifier, offline, settings)
    eps = options.pop("eps", None)
    loaded = load_torchvision(dataset, name, weights, settings, options, Steps(channels=3))
    if eps is None and settings.tensors_for and name in _WITHOUT_EPS:
        # A frozen batch norm counts no batches, and shows that training began from given weights.
        saved = settings.tensors_for(loaded.network)
        if not any(key.endswith("num_batches_tracked") for key in saved):
            eps = 0
            note = (
                "is taken as fine-tuned from torchvision's COCO weights, whose batch norm has an "
                f"eps of 0. If it was not, name it torchvision:{identifier},eps=1e-5."
            )
            loaded.model_traits = replace(loaded.model_traits, notes=(note,))
    if eps is not None:
        loaded.options += f" eps={eps}"
        for layer in loaded.modules():
            if isinstance(layer, nn.BatchNorm2d):  # Unlike the frozen layer, it refuses exactly 0.
                layer.eps = max(float(eps), torch.finfo(torch.float32).tiny)
    return loaded


def is_torchvision_detector(network: nn.Module) -> bool:
    """Return whether its `forward` is torchvision's, so that only its transform sees the image."""
    forward = getattr(type(network), "forward", None)  # A scripted module's class has none.
    return str(getattr(forward, "__module__", "")).startswith("torchvision.models.detection.")


class TorchvisionDetector(Detector):
    """The spec changes the transform of a copy of the network, which shares the weights."""

    def __init__(self, bare: ModelAdapter, spec: InputSpec) -> None:
        network = _shallow_copy(network_of(bare))
        network.transform = transform = _shallow_copy(network.transform)
        # A user's module or transform= says what their own code does before the model's transform.
        overrules = isinstance(bare, LoadedNetwork) and spec.origin("mean") != FROM_TRANSFORM
        inside = spec if overrules else InputSpec()
        words = [_set_size(transform, spec), _set_normalisation(transform, inside)]
        heads = network
        if hasattr(network, "roi_heads"):
            network.roi_heads = heads = _shallow_copy(network.roi_heads)
            # Only boxes are scored, and without their pooling the other heads are not run.
            heads.mask_roi_pool = heads.keypoint_roi_pool = None
        if hasattr(heads, "score_thresh") and "postprocess_detections" not in vars(heads):
            heads.postprocess_detections = WithCandidates(heads)
        changed = _shallow_copy(bare)
        setattr(changed, bare._network_name, network)
        changed.model_traits = replace(bare.model_traits, preprocessing="; ".join(words))
        details = [transform.min_size, transform.max_size, transform.fixed_size]
        details += [transform.image_mean, transform.image_std]
        details += [getattr(heads, name, None) for name in _THRESHOLDS]
        outside = spec.without(["image_size", "mean", "std"] if overrules else ["image_size"])
        outside = outside if spec.crop_share else outside.without(["resize"])
        super().__init__(changed, outside, str(details))
        self.channels = len(transform.image_mean)
        self.background_class = _background_class(network)

    def forward(self, images: Tensor) -> Any:
        return [unpack(found, wants_candidates(images)) for found in super().forward(images)]

    def input_forms(self, inputs: Tensor) -> list[Any]:
        return [list(inputs.expand(-1, max(inputs.shape[1], self.channels), -1, -1))]


def _background_class(network: Any) -> BackgroundClass | None:
    """R-CNN and SSD drop class 0. RetinaNet and FCOS usually have it too, and leave it unused."""
    for part in network.modules():
        if isinstance(scores := getattr(part, "cls_score", None), nn.Linear):
            return BackgroundClass(scores.out_features, is_certain=True)
        if head := getattr(part, "classification_head", None):
            if hasattr(head, "num_columns"):
                return BackgroundClass(head.num_columns, is_certain=True)
            if hasattr(head, "num_classes"):
                return BackgroundClass(head.num_classes, is_certain=False)
    return None


def _shallow_copy(module: nn.Module) -> Any:
    """Return a module with the same parts, in which a part can be replaced."""
    other = copy.copy(module)
    other._modules = dict(module._modules)
    return other


def _set_size(transform: Any, spec: InputSpec) -> str:
    if spec.framing:  # As in the user's own code, the model's transform follows the user's.
        spec = InputSpec()
    if (method := spec.interpolation) != "bilinear":
        raise InputError(f"torchvision's detectors resize bilinearly. Drop {method} from --resize.")
    own_side = transform.min_size[-1]
    if spec.resize or (spec.image_size and transform.fixed_size):
        transform.fixed_size = (spec.image_size or own_side,) * 2
    elif spec.image_size:
        transform.min_size = (spec.image_size,)
        transform.max_size = round(transform.max_size * spec.image_size / own_side)
    if transform.fixed_size:
        words = "resized to {1}×{0}".format(*transform.fixed_size)
    else:
        shorter, longer = transform.min_size[-1], transform.max_size
        words = f"shorter side resized to {shorter} with the longer at most {longer}"
    return f"{words}, bilinear ({origin_of(spec, 'image_size', 'resize') or OWN})"


def _set_normalisation(transform: Any, spec: InputSpec) -> str:
    channels = len(transform.image_mean)
    for name, values in (("mean", spec.mean), ("std", spec.std)):
        if values and len(values) not in (1, channels):
            raise InputError(f"--{name} has {len(values)} values. Give 1 or {channels}.")
        if values:
            ordered = values[::-1] if spec.channel_order == "bgr" else values
            setattr(transform, f"image_{name}", list(ordered) * (channels // len(values)))
    words = describe_normalisation(transform.image_mean, transform.image_std)
    return f"{words} ({origin_of(spec, 'mean', 'std') or OWN})"
