"""An ONNX file as a module with one output, whose shape is kept."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from harness.core.errors import InputError, ModelError, describe
from harness.core.info import DatasetInfo, ModelTraits
from harness.models.declarations import parse_declaration, unsupported_task
from harness.models.onnx.conversion import Conversion
from harness.models.onnx.conversion_check import check_conversion, trial_inputs
from harness.models.onnx.dequantising import is_quantised
from harness.models.onnx.failing_operator import find_failing_operator
from harness.models.onnx.graph import Proto, find_all, format_shape, low_precision
from harness.models.onnx.layout import find_layout, normalises_inside
from harness.models.onnx.runtime import Runtime
from harness.tasks.resizing import Size
from harness.tasks.whole_images import LoadedNetwork

_YOLO_TASKS = {"obb": "rotated boxes", "segment": "instance segmentation"}
"""In a YOLO export's metadata, these tasks are not the detection and segmentation of a run."""

_TRIAL_BATCHES = (1, 2)
"""These images are far larger than a classifier's, so the conversion is checked on only three."""


class OnnxNetwork(nn.Module):
    """ONNX Runtime makes every pass without gradients, and the conversion makes the others.

    A loader calls `try_out` to see the outputs, and then `convert` with the one that it wants.
    """

    conversion: Conversion
    output: str
    trial_size: Size

    def __init__(self, dataset: DatasetInfo, model: Proto) -> None:
        super().__init__()
        self.dataset = dataset
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if other := _YOLO_TASKS.get(metadata.get("task", "") if "imgsz" in metadata else ""):
            raise unsupported_task("it", other)
        parse_declaration(metadata).require_task("it", dataset)
        if normalises_inside(model.graph):  # A mean in the metadata may only describe that step.
            metadata = {key: v for key, v in metadata.items() if not key.lower().endswith("mean")}
        self.metadata = metadata
        layout = find_layout(model, dataset)
        if layout.flat or not layout.has_batch:
            raise InputError("its input is no batch of images. Export it to take N×C×H×W.")
        self.takes_bytes = layout.dtype == torch.uint8
        self.declared = parse_declaration(metadata, takes_bytes=self.takes_bytes)
        self.operators = {node.op_type for node in find_all(model, onnx.NodeProto)}
        self.low_precision = low_precision(model)
        self.runtime = Runtime(model, layout, singly=is_quantised(model))
        # This hash takes the place of the weights, so that changed external data changes the key.
        identity = hashlib.sha256(self.runtime.content).digest()
        self.register_buffer("identity", torch.tensor(list(identity), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.runtime.layout.arrange(images)
        if inputs.requires_grad and torch.is_grad_enabled():
            return self.conversion(inputs, flat=False)[0]
        values = torch.from_numpy(self.runtime(inputs, [self.output], flat=False)[0])
        return values.to(images.device, torch.float32)

    def try_out(self, *sizes: Size) -> dict[str, Any]:
        """Return all outputs for one image of noise, at the first of these sizes that works."""
        layout = self.runtime.layout
        for size in dict.fromkeys(map(layout.size_for, sizes)):
            self.trial_size = size
            try:
                return self.runtime.try_out(self._trial_inputs()[:1])
            except ModelError as error:
                reason = error
        fix = "Export it again." if all(layout.size) else "Give its --image-size."
        raise InputError(f"ONNX Runtime fails on a {format_shape(size)} image ({reason}). {fix}")

    def convert(self, output: str, parts: Callable[[Tensor], Sequence[Tensor]]) -> None:
        """Convert the file to torch, or refuse it.

        Args:
            output: The name of the output that `forward` returns.
            parts: This splits flattened outputs into parts of one scale, which are checked apart.
        """
        self.output, runtime, inputs = output, self.runtime, self._trial_inputs()
        if not runtime.layout.batch and not self._takes_any_batch(inputs[:2]):
            runtime.layout = replace(runtime.layout, batch=1)
        model = onnx.ModelProto.FromString(runtime.content)
        is_approximate = is_quantised(model) or self.takes_bytes
        conversion = None
        try:
            conversion = Conversion(model, runtime.layout, [output], is_approximate)
            check_conversion(conversion, model, runtime, inputs, [output], _TRIAL_BATCHES, parts)
        except Exception as error:
            where = ""
            # The refusal must be given even if the search for its cause fails too.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                if conversion and (operator := find_failing_operator(conversion, inputs)):
                    where = f" at the operator {operator}"
            raise InputError(
                f"its conversion to torch failed{where} ({describe(error)[:200].rstrip('.')}), and "
                f"{self.dataset.task} needs gradients. Evaluate its torch original."
            ) from error
        self.conversion = conversion

    def declare_to(self, adapter: LoadedNetwork, notes: tuple[str, ...] = ()) -> None:
        """Give the adapter what the file says of itself, apart from a size that is used already."""
        self.declared.without("image_size").apply_to(adapter)
        adapter._low_precision = self.low_precision
        adapter.model_traits = ModelTraits(
            stand_in=self.conversion.is_approximate,
            preprocessing="rounded to 0–255" if self.takes_bytes else "",
            notes=notes,
        )

    def _trial_inputs(self) -> Tensor:
        """Return one input each of fine, coarse and dark noise."""
        sized = replace(self.dataset, shape=(self.dataset.shape[0], *self.trial_size))
        return trial_inputs(self.runtime.layout, sized)[:6:2]

    def _takes_any_batch(self, inputs: Tensor) -> bool:
        """A file may declare a free batch size, and yet fix it at 1 inside."""
        try:
            return len(self.runtime.try_out(inputs)[self.output]) == len(inputs)
        except ModelError:
            return False
