"""Loading the ONNX file of a segmenter or a detector, which imports ONNX only on use."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.extras import import_extra
from harness.core.info import DatasetInfo

if TYPE_CHECKING:
    from harness.tasks.onnx_network import OnnxNetwork


def onnx_factory(
    read: Callable[[DatasetInfo, "OnnxNetwork"], ModelAdapter],
) -> Callable[[DatasetInfo, Path], ModelAdapter]:
    """Return the factory of `*.onnx`. In the messages of `read`, "it" is the file."""

    def load(dataset: DatasetInfo, path: Path) -> ModelAdapter:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this on import.
        for module in ("onnx", "onnxruntime", "onnx2pytorch"):
            import_extra(module, "onnx")
        from harness.models.onnx.file import read_onnx
        from harness.tasks.onnx_network import OnnxNetwork

        try:
            return read(dataset, OnnxNetwork(dataset, read_onnx(path)))
        except InputError as error:
            raise InputError(f"Cannot use {path}: {error}") from error

    return load
