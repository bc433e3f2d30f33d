"""onnx2pytorch converts a file's graph to a float32 torch module, which gives the gradients."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from harness import bpda
from harness.models.onnx.dequantising import dequantise
from harness.models.onnx.graph import STANDARD_DOMAINS, Proto, find_all, keep_only, replace_all
from harness.models.onnx.layout import Layout
from harness.models.onnx.resize import extract_resizes
from harness.models.onnx.runtime import fold_constants
from harness.toolkit import import_extra

Batching = Literal["whole", "mapped", "looped"]
"""The mode "whole" sends all images in one pass. If a graph fixes its batch size, "mapped" runs
batches of that size side by side under `vmap`, and "looped" runs them one after another."""

_OTHER_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)

# These operators may surround a network's layers, as preprocessing or postprocessing.
_OUTER_OPERATORS = {"Add", "Cast", "Clip", "Div", "Flatten", "Identity", "Mul", "Reshape"}
_OUTER_OPERATORS |= {"LogSoftmax", "Softmax", "Squeeze", "Sub", "Transpose"}


class Conversion:
    """A conversion computes the graph's values named in `outputs`.

    It is no submodule of the adapter, so its weights stay out of the adapter's `state_dict`. With
    `is_approximate`, quantised operators become float ones, and outer clips pass the gradient.
    """

    def __init__(
        self, model: Proto, layout: Layout, outputs: Sequence[str], is_approximate: bool
    ) -> None:
        # Two outputs may be one value, as a file's logits and the input of its softmax are.
        distinct = list(dict.fromkeys(outputs))
        self._output_indices = [distinct.index(name) for name in outputs]
        model = copy.deepcopy(model)
        keep_only(model.graph, distinct)
        _to_float32(model)
        model = fold_constants(model)
        if is_approximate:
            dequantise(model.graph)
        keep_only(model.graph, distinct)
        _require_standard_operators(model)
        _work_around_converter(model.graph)
        _simplify_names(model.graph)
        self.content = model.SerializeToString()
        self.layout = layout
        self.is_approximate = is_approximate
        self.batching: Batching = "looped"
        self._device = torch.device("cpu")

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_device": torch.device("cpu")}
        return {key: value for key, value in state.items() if key != "_module"}

    def __call__(self, inputs: Tensor, *, flat: bool = True) -> list[Tensor]:
        """Return each output, with one row for each image if `flat`."""
        if inputs.device != self._device:
            self._module.to(inputs.device)
            self._device = inputs.device
        inputs, module = inputs.float(), self._module

        def one_pass(batch: Tensor) -> list[Tensor]:
            values = module(batch if self.layout.has_batch else batch[0])
            values = values if isinstance(values, list) else [values]
            values = [values[i] for i in self._output_indices]
            return [value.reshape(len(batch), -1) if flat else value for value in values]

        # onnx2pytorch's Range names no device, so it takes the default one.
        on_device = nullcontext() if inputs.is_cpu else inputs.device
        with warnings.catch_warnings(action="ignore"), on_device:
            if self.batching == "whole":
                return one_pass(inputs)
            count, size = len(inputs), self.layout.batch or 1
            if count % size:  # Repeated images fill up the last batch.
                inputs = inputs[torch.arange(count + -count % size) % count]
            batches = inputs.unflatten(0, (-1, size))
            if self.batching == "mapped":
                return [output.flatten(0, 1)[:count] for output in torch.vmap(one_pass)(batches)]
            return [torch.cat(parts)[:count] for parts in zip(*map(one_pass, batches), strict=True)]

    @cached_property
    def _module(self) -> Any:
        model = onnx.ModelProto.FromString(self.content)
        module = to_torch(model)
        if self.is_approximate:
            for name in _outer_clips(model.graph):
                setattr(module, module.mapping[name], _ClipWithGradient())
        return module.eval()


def to_torch(model: Proto) -> Any:
    """Return onnx2pytorch's frozen module for `model`, which is modified on the way."""
    resizes = extract_resizes(model)
    # The new layers draw random weights before they get the file's, so the generator is restored.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        # onnx2pytorch would call any function of torch that has the name of an operator.
        warnings.filterwarnings("error", "No explicit conversion")
        module = import_extra("onnx2pytorch", "onnx").ConvertModel(model)
    for name, resize in resizes.items():
        setattr(module, module.mapping[name], resize)
    return module.eval().requires_grad_(False)


class _ClipWithGradient(nn.Module):
    """This clip passes the gradient on, so that a value at its limit still guides an attack."""

    def forward(self, values: Tensor, low: Tensor, high: Tensor) -> Tensor:
        clipped: Tensor = bpda(lambda plain: plain.clamp(low, high))(values)
        return clipped


def _outer_clips(graph: Proto) -> list[str]:
    """Return the outputs of the clips that come before the first layer or after the last."""
    nodes = [node for node in graph.node if node.op_type in _OUTER_OPERATORS]
    early = {value.name for value in (*graph.input, *graph.initializer)}
    late = {value.name for value in graph.output}
    for node in nodes:
        if early.issuperset(node.input):
            early.update(node.output)
    for node in reversed(nodes):
        if node.output[0] in late:
            late.update(node.input)
    clips = [node.output[0] for node in nodes if node.op_type == "Clip" and len(node.input) == 3]
    return [name for name in clips if name in early or name in late]


def _to_float32(model: Proto) -> None:
    for tensor in find_all(model, onnx.TensorProto):
        if tensor.data_type in _OTHER_FLOATS:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for declared in find_all(model, onnx.TypeProto.Tensor):
        if declared.elem_type in _OTHER_FLOATS:
            declared.elem_type = onnx.TensorProto.FLOAT
    for attribute in find_all(model, onnx.AttributeProto):
        if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
            attribute.i = onnx.TensorProto.FLOAT


def _require_standard_operators(model: Proto) -> None:
    """Refuse other domains, because onnx2pytorch looks only at an operator's name."""
    for node in find_all(model, onnx.NodeProto):
        if node.domain not in STANDARD_DOMAINS:
            raise NotImplementedError(f"{node.domain}.{node.op_type} has no counterpart in torch")


def _work_around_converter(graph: Proto) -> None:
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    nodes: list[Proto] = []
    for node in graph.node:
        # onnx2pytorch takes any weight of a MatMul for a matrix on the right, so we hide others.
        for position, name in enumerate(node.input):
            if node.op_type == "MatMul" and name in ranks and (position, ranks[name]) != (1, 2):
                node.input[position] = f"plain weight {len(nodes)}"
                nodes.append(onnx.helper.make_node("Identity", [name], [node.input[position]]))
        nodes.append(node)
        # onnx2pytorch refuses an attribute that it does not know, even at its default.
        kept = [a for a in node.attribute if (a.name, a.i) != ("training_mode", 0)]
        replace_all(node.attribute, kept)
    replace_all(graph.node, nodes)


def _simplify_names(graph: Proto) -> None:
    """Number all values, because onnx2pytorch uses their names as attributes of a module."""
    names = {"": ""}

    def plain(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    for subgraph in find_all(graph, onnx.GraphProto):
        for value in (*subgraph.input, *subgraph.output, *subgraph.initializer):
            value.name = plain(value.name)
        for node in subgraph.node:
            node.input[:], node.output[:] = map(plain, node.input), map(plain, node.output)
