"""ONNX Runtime runs the unchanged file on the CPU."""

import os
import re
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness import InputError, ModelError
from harness.models.onnx.graph import STANDARD_DOMAINS, Proto, find_all, graph_inputs
from harness.models.onnx.layout import Layout
from harness.toolkit import describe, import_extra

# A worker process that unpickles a model imports this module without going through the factory.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = import_extra("onnxruntime", "onnx")

MAX_PASS_SECONDS = 20
"""A file is refused if one pass takes longer. We chose the limit to stop endless loops."""

_PREAMBLE = re.compile(r"^\w+: \[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ [^)]*\) ")
"""ONNX Runtime's messages start with a code, and often with a C++ signature."""

_FATAL_ONLY = 4
"""At this level ONNX Runtime logs only fatal errors. All errors reach us as exceptions anyway."""


class Runtime:
    """A runtime splits or pads any batch to the file's size, and can be pickled, unlike a session.

    With `singly`, each image gets a pass of its own.
    """

    def __init__(self, model: Proto, layout: Layout, *, singly: bool) -> None:
        self.content = model.SerializeToString()
        self.layout = layout
        self.singly = singly
        self.input = graph_inputs(model.graph)[0].name
        self._sessions: dict[int, Any] = {}
        try:
            self.session()
        except Exception as error:
            raise InputError(_explain_refusal(model, error)) from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def __call__(
        self, inputs: Tensor, outputs: Sequence[str], *, flat: bool = True
    ) -> list[NDArray[Any]]:
        """Return the named outputs, each with one row for each image if `flat`."""
        values = inputs.detach().to("cpu", self.layout.dtype).contiguous().numpy()
        step = 1 if self.singly else self.layout.batch or len(values)
        size = self.layout.batch or step
        session = self.session()
        results = []
        try:
            for start in range(0, len(values), step):
                batch = values[start : start + step]
                arrays = session.run(outputs, self._feed(batch, size))
                arrays = [array.reshape(size, -1) for array in arrays] if flat else arrays
                results.append([array[: len(batch)] for array in arrays])
        except Exception as error:
            if "allocate" in str(error) or "bad_alloc" in str(error):
                raise MemoryError(str(error)) from error  # The harness then halves the batch.
            raise ModelError(f"ONNX Runtime failed on it ({_reason(error)}).") from error
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def try_out(self, inputs: Tensor) -> dict[str, Any]:
        """Return every output of one pass by its name, and stop a pass that takes too long."""
        feed = self._feed(inputs.to(self.layout.dtype).contiguous().numpy(), self.layout.batch)
        session = self.session()
        options = onnxruntime.RunOptions()
        timer = threading.Timer(MAX_PASS_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            arrays = session.run(None, feed, options)
        except Exception as error:
            if options.terminate:
                raise InputError(
                    f"one pass took more than {MAX_PASS_SECONDS} s, which is too slow to attack. "
                    "Export it for a smaller image or batch, and with no endless loop."
                ) from error
            raise ModelError(_reason(error)) from error
        finally:
            timer.cancel()
        return dict(zip((output.name for output in session.get_outputs()), arrays, strict=True))

    def _feed(self, batch: NDArray[Any], size: int | None) -> dict[str, NDArray[Any]]:
        if size and len(batch) < size:
            batch = batch[np.arange(size) % len(batch)]
        return {self.input: batch if self.layout.has_batch else batch[0]}

    def session(self) -> Any:
        """Return a session that uses as many threads as torch does now."""
        if (threads := torch.get_num_threads()) not in self._sessions:
            self._sessions = {threads: _open_session(self.content, _options())}
        return self._sessions[threads]


def fold_constants(model: Proto) -> Proto:
    """Return the model with functions inlined and constants folded, even quantised weights."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "simple.onnx")
        options.optimized_model_filepath = str(path)
        _open_session(model.SerializeToString(), options)
        return onnx.ModelProto.FromString(path.read_bytes())


def session_for(model: Proto) -> Any:
    """Return a plain session, for running a part of a file."""
    return _open_session(model.SerializeToString(), _options())


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin on the cores that torch needs between passes.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _open_session(content: bytes, options: Any) -> Any:
    # ONNX Runtime's fallback prints the error, and then fails in the same way.
    return onnxruntime.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def _explain_refusal(model: Proto, error: Exception) -> str:
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    known = {(op.domain, op.name) for op in (*schemas, *model.functions)}
    for node in find_all(model, onnx.NodeProto):
        if ("" if node.domain in STANDARD_DOMAINS else node.domain, node.op_type) not in known:
            name = f"{node.domain}.{node.op_type}".lstrip(".")
            return (
                f"it uses the custom operator {name!r:.100}, which ONNX Runtime does not have. "
                "Export it with standard operators."
            )
    return f"ONNX Runtime refuses it ({_reason(error)}). Export it again, or upgrade onnxruntime."


def _reason(error: Exception) -> str:
    return _PREAMBLE.sub("", describe(error))[:400].rstrip(".")
