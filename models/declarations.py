"""Reading what a model declares about itself: its class names, its input and its task.

An ONNX file's metadata, a checkpoint's plain entries, a hub's config and a live module's
attributes are all read as one kind of mapping. An entry that cannot be understood is ignored.
"""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from harness import DatasetInfo, Framing, InputError, ModelAdapter
from harness.toolkit import DECLARED, InputSpec

DETECTION = "object detection"
SEGMENTATION = "segmentation"
EMBEDDING = "embedding images, with no classification head"
MULTI_LABEL = "multi-label classification"

_SUPPORTED = {DETECTION: "detection", SEGMENTATION: "segmentation", MULTI_LABEL: "multi-label"}
"""The value of `--task` for each of the declared tasks that can be evaluated."""

_TASKS = {
    "(.*for.*)?(object)?detect(ion)?|obb": DETECTION,
    "(.*for.*|image|instance|semantic)?segment(ation)?": SEGMENTATION,
    "pose|.*for(poseestimation|keypoint.*)": "pose estimation",
    "(.*for)?depthestimation": "depth estimation",
    "(.*for)?opticalflow": "optical flow",
    "video|.*forvideoclassification": "video classification",
    "multilabel(classification)?": MULTI_LABEL,
    "regression": "regression",
    "embed(ding)?|(image)?featureextraction": EMBEDDING,
}
"""Each pattern must match a whole task entry or transformers class name, once that is reduced to
lower-case letters."""

_BACKBONE = re.compile(".*(Model|Backbone|WithProjection|ForPreTraining|ForMaskedImageModeling)")
"""transformers gives such names to the classes that have no classification head."""

# Libraries and training scripts commonly use these keys. The first usable key of each kind counts.
_CLASS_NAME_KEYS = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id"),
    *("class_names", "classes", "names", "labels", "label_names"),
)
_STATISTIC_PREFIXES = ("", "image_", "img_", "norm_", "normalize_", "pixel_")
_SIZE_KEYS = ("img_size", "image_size", "imgsz", "input_size")

_PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
"""ONNX's metadata standard defines these values of Image.NominalPixelRange."""

# transformers, torchvision and TensorFlow's detectors give these names to outputs and layers.
_EMBEDDING_OUTPUTS = {"last_hidden_state", "pooler_output", "image_embeds"}
_BOX_OUTPUTS = {"boxes", "pred_boxes", "detection_boxes"}
_HEAD_NAMES = ("fc", "classifier", "head", "heads")

# We chose these limits so that a corrupt entry cannot use up the time or the memory.
_MAX_TEXT_LENGTH = 2**22
_MAX_SIDE = 2048

_Statistics = tuple[tuple[float, ...] | None, tuple[float, ...] | None]


class DeclaredNames(tuple[str, ...]):
    """This type marks class names as declared, so that they are dropped if they do not fit.

    A model whose head was replaced often still declares the old head's names.
    """

    __slots__ = ()


@dataclass(frozen=True)
class Declaration:
    class_names: DeclaredNames | None = None
    inputs: InputSpec = field(default_factory=InputSpec)
    other_task: str | None = None
    """This describes the model's task, unless that is single-label classification."""

    @property
    def task(self) -> str | None:
        """The value of `--task` that the model calls for, unless that is classification."""
        return _SUPPORTED.get(self.other_task or "")

    def require_task(self, model_name: str, dataset: DatasetInfo) -> None:
        """Refuse a model that declares another task than the data is for."""
        if self.other_task and self.task != dataset.task:
            raise unsupported_task(model_name, self.other_task)

    def apply_to(self, adapter: ModelAdapter) -> None:
        """Give the adapter the declared class names and input spec."""
        if names := self.class_names:
            # Exporters make up "class0" and so on, but a data set may really have such classes.
            made_up = _are_numbered(names, "class_?")
            if not made_up or names[0] in adapter.dataset.class_names:
                adapter.class_names = names
        adapter._declared = self.inputs.marked(DECLARED).over(adapter._declared)

    def without(self, *parts: str) -> "Declaration":
        return replace(self, inputs=self.inputs.without(parts))


def unsupported_task(model_name: str, task: str) -> InputError:
    """Return the refusal of a model for a task that is not the run's, or cannot be evaluated."""
    if task not in _SUPPORTED:
        return InputError(
            f"{model_name} is a model for {task}. This task is not supported. Give a classifier, "
            "a segmenter or an object detector."
        )
    fix = f"Give data for that task, with --task {_SUPPORTED[task]}."
    if task == MULTI_LABEL:
        fix += " If it picks one class, set its problem_type to single_label_classification."
    return InputError(f"{model_name} is a model for {task}, and this run is not. {fix}")


def parse_declaration(metadata: Mapping[Any, Any], *, takes_bytes: bool = False) -> Declaration:
    """Read a declaration from metadata.

    `takes_bytes` says that the loader already turns images in [0, 1] into integers up to 255.
    """
    entries = {str(key).lower(): value for key, value in metadata.items()}
    candidates = (_class_names(_parse(entries[key])) for key in _CLASS_NAME_KEYS if key in entries)
    name_lists = [names for names in candidates if names]
    class_names = next((n for n in name_lists if not _are_numbered(n, "(label_)?")), None)
    is_binary = bool(name_lists) and len(name_lists[0]) == 1

    pixel_format = str(entries.get("image.bitmappixelformat", "")).lower()
    order = {"bgr8": "bgr", "rgb8": "rgb"}.get(pixel_format)
    statistics = None if takes_bytes else _mean_and_std(entries)
    mean, std = statistics or _pixel_range(entries, takes_bytes)
    if mean and std and order == "bgr":
        mean, std = mean[::-1], std[::-1]
    inputs = InputSpec(_side(entries), channel_order=order, mean=mean, std=std)
    return Declaration(class_names, inputs, _other_task(entries, is_binary))


def module_declaration(module: nn.Module) -> Declaration:
    """Read the class names and the task from a live module's attributes and configs.

    A live module takes images in [0, 1], so any `mean` and `std` that it has are not read.
    """
    entries: dict[str, Any] = {}
    for part in reversed([*_whole_networks(module)]):
        for holder in (getattr(part, "pretrained_cfg", None), getattr(part, "config", None), part):
            for key in (*_CLASS_NAME_KEYS, "problem_type"):
                value = holder.get(key) if isinstance(holder, dict) else getattr(holder, key, None)
                # A tensor or a layer is part of the computation, and a list of "names" may be too.
                is_vague = key in ("names", "labels") and not isinstance(value, Mapping)
                if not (value is None or is_vague or isinstance(value, Tensor | nn.Module)):
                    entries[key] = value
    # Only a library's own class shows the task, as a user's code around a backbone may classify.
    library = type(module).__module__.partition(".")[0]
    if library == "transformers":
        entries["architectures"] = [type(module).__name__]
    elif library in ("timm", "torchvision") and _lacks_head(module):
        entries["task"] = "embedding"
    return parse_declaration(entries)


def task_of_outputs(shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Return the task that a model's outputs show, or None if it may be classification.

    `shapes` maps each output's dotted path, such as "0.boxes" or "out", to its shape.
    """
    outputs = [(path, path.rpartition(".")[2], shape) for path, shape in shapes.items()]
    names = {name for _, name, _ in outputs}
    if any(name == "logits" and len(shape) < 3 for _, name, shape in outputs):
        return None
    for path, name, shape in outputs:
        # A classifier may return one box beside its scores, but a detector returns a list of them.
        is_list = len(shape) > 2 or path[:1].isdigit() or {"labels", "scores"} <= names
        if name in _BOX_OUTPUTS and is_list:
            return DETECTION
    vectors = {name for _, name, shape in outputs if math.prod(shape[2:]) == 1}
    if vectors <= _EMBEDDING_OUTPUTS:
        if names & _EMBEDDING_OUTPUTS and "logits" not in names:
            return EMBEDDING
        if any(len(shape) == 4 for shape in shapes.values()):
            return SEGMENTATION
    return None


def fixed_framing(size: tuple[int, int]) -> Framing:
    """Return the usual resize and centre crop, for a file that states only its input size."""
    return Framing(size, size[0]) if size[0] == size[1] else Framing(size, size, fit="cover")


def _whole_networks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and then each submodule that holds all of its parameters.

    A submodule with fewer parameters is a backbone, whose classes are not the model's.
    """
    count = len([*module.parameters()])
    yield module
    for child in module.children():
        if count and len([*child.parameters()]) == count:
            yield from _whole_networks(child)


def _lacks_head(module: nn.Module) -> bool:
    name, head = [("", module), *module.named_children()][-1]
    return name in _HEAD_NAMES and isinstance(getattr(head, "fc", head), nn.Identity)


def _other_task(entries: Mapping[str, Any], is_binary: bool) -> str | None:
    architectures = entries.get("architectures")
    architecture = architectures[0] if isinstance(architectures, list) and architectures else None
    if _BACKBONE.fullmatch(str(architecture)):
        return EMBEDDING
    for entry in (architecture, entries.get("task"), entries.get("problem_type")):
        word = re.sub("[^a-z]", "", entry.lower()) if isinstance(entry, str) else ""
        task = next((task for pattern, task in _TASKS.items() if re.fullmatch(pattern, word)), None)
        # A single sigmoid output is a classifier of two classes.
        if task and not (task == MULTI_LABEL and is_binary):
            return task
    return None


def _parse(entry: Any) -> Any:
    """Turn JSON, a Python literal, a tensor or an array into plain values. No code is run."""
    if isinstance(entry, str) and len(entry) <= _MAX_TEXT_LENGTH:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(entry.strip())
    if isinstance(entry, Tensor):
        return entry.flatten().tolist()
    return entry.tolist() if type(entry).__module__ == "numpy" else entry


def _class_names(value: Any) -> DeclaredNames | None:
    """Read a list, a mapping from or to class indices, or text with commas or line breaks."""
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[", "(")):
        parts = value.strip().split("\n" if "\n" in value.strip() else ",")
        value = [part.strip() for part in parts] if len(parts) > 1 else None
    if isinstance(value, Mapping):
        size = len(value)
        if all(type(index) is int for index in value.values()):
            value = {index: name for name, index in value.items()}
        by_index = {str(index): name for index, name in value.items()}
        value = [by_index.get(str(index)) for index in range(size)]
    if not isinstance(value, list | tuple) or not all(isinstance(v, str | int) for v in value):
        return None
    return DeclaredNames(map(str, value))


def _are_numbered(names: Sequence[str], prefix: str) -> bool:
    """Return whether the names are only the pattern `prefix` followed by 0, 1, 2 and so on."""
    return all(re.fullmatch(f"{prefix}{i}", name, re.IGNORECASE) for i, name in enumerate(names))


def _numbers(entry: Any) -> tuple[float, ...]:
    value = _parse(entry)
    values = value if isinstance(value, list | tuple) else [value]
    are_plausible = all(type(v) in (int, float) and abs(v) < 2**16 for v in values)
    return tuple(map(float, values)) if are_plausible else ()


def _mean_and_std(entries: Mapping[str, Any]) -> _Statistics | None:
    """Return the declared normalisation, on the scale of 0 to 1."""
    for prefix in _STATISTIC_PREFIXES:
        mean, std = (_numbers(entries.get(prefix + name)) for name in ("mean", "std"))
        if {len(mean), len(std)} <= {1, 3} and min(std) > 0:
            scale = 255 if max(mean) > 1 or min(std) > 10 else 1
            return tuple(v / scale for v in mean), tuple(v / scale for v in std)
    return None


def _pixel_range(entries: Mapping[str, Any], takes_bytes: bool) -> _Statistics:
    """Return the mean and std that map [0, 1] to ONNX's nominal pixel range."""
    if not (ends := _PIXEL_RANGES.get(str(entries.get("image.nominalpixelrange", "")).lower())):
        return None, None
    low, high = ends
    if takes_bytes and high == 1:  # Bytes cannot hold that range, so the graph scales them itself.
        return None, None
    return (-low / (high - low),), ((255 if takes_bytes else 1) / (high - low),)


def _side(entries: Mapping[str, Any]) -> int | None:
    """Return the side of a declared square input."""
    for key in _SIZE_KEYS:
        size = _numbers(entries.get(key))
        if len(size) == 3 and size[0] in (1, 3):
            size = size[1:]
        elif key == "input_size" and len(size) < 2:  # One number may count a flat input's values.
            continue
        if len(set(size)) == 1 and size[0].is_integer() and 1 < size[0] <= _MAX_SIDE:
            return int(size[0])
    return None
