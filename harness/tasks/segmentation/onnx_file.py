"""The ONNX file of a segmenter, with its classes before or after its rows and columns."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.input_spec import DECLARED
from harness.models.declarations import SEGMENTATION, task_of_outputs
from harness.tasks.hub_models import wrong_task
from harness.tasks.preprocessing import OWN, Steps
from harness.tasks.resizing import Size, Sizing, Stretch
from harness.tasks.segmentation.adapter import INTEGER_MASK, SCORE_NAMES
from harness.tasks.whole_images import LoadedNetwork

if TYPE_CHECKING:
    from harness.tasks.onnx_network import OnnxNetwork

_TRIAL_SIZE = (128, 192)
"""A file of any size is tried at this one, which is small and which the usual strides divide."""


class SegmenterFile(LoadedNetwork):
    has_classes_last = False

    def forward(self, images: Tensor, **others: Tensor) -> Tensor:
        scores: Tensor = self.network(images)
        return scores.permute(0, 3, 1, 2) if self.has_classes_last else scores


def read(dataset: DatasetInfo, network: "OnnxNetwork") -> SegmenterFile:
    layout, side = network.runtime.layout, network.declared.inputs.image_size
    outputs = network.try_out((side, side) if side else _TRIAL_SIZE, dataset.shape[1:])
    name = _score_output(outputs, network.trial_size, dataset)
    network.convert(name, lambda scores: [scores])

    sizing, origins = Sizing(), {"normalisation": OWN} if network.takes_bytes else {}
    if any(layout.size):
        sizing = Stretch(layout.size)
    elif side:
        sizing, origins["size"] = Stretch((side, side)), DECLARED
    steps = Steps(sizing, channels=layout.channels, is_size_fixed=any(layout.size), origins=origins)
    adapter = SegmenterFile(dataset, network, steps, None)
    if len(shape := outputs[name].shape) == 4:
        first, last = (
            _may_be_image(sides, network.trial_size) for sides in (shape[2:], shape[1:3])
        )
        adapter.has_classes_last = last if first != last else layout.axes == "HWC"
    network.declare_to(adapter)
    return adapter


def _may_be_image(sides: Size, size: Size) -> bool:
    """Return whether two axes are square, or within a tenth of the image's proportion."""
    return sides[0] == sides[1] or math.isclose(sides[0] / sides[1], size[0] / size[1], rel_tol=0.1)


def _score_output(outputs: dict[str, Any], size: Size, dataset: DatasetInfo) -> str:
    """Return the name of the output that has a score for each pixel, or refuse the file."""
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    shapes = {name: array.shape for name, array in arrays.items()}
    if (task := task_of_outputs(shapes)) not in (None, SEGMENTATION):
        raise wrong_task("it", task, dataset)
    if all(sum(length > 1 for length in shape[1:]) < 2 for shape in shapes.values()):
        raise wrong_task("it", None, dataset)
    maps = [name for name, shape in shapes.items() if len(shape) == 4 or shape[1:] == size]
    # Beside a list of queries or boxes, a map has a channel for each instance and not each class.
    if not maps or any(len(shapes[name]) == 3 for name in shapes.keys() - maps):
        raise InputError(
            "it does not return a score for each class and pixel. Export a semantic segmenter, "
            "with an output of N × classes × H × W."
        )
    if not (floats := [name for name in maps if arrays[name].dtype.kind == "f"]):
        raise InputError(f"it {INTEGER_MASK}")
    return next((name for name in SCORE_NAMES if name in floats), floats[0])
