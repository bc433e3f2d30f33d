"""Finding the logits before a file's final softmax, sigmoid or tanh.

Those activations saturate on a confident image, and would leave an attack with no gradient. The
search has two steps. `tail_candidates` walks back from an output through operators that have no
weights, and `try_candidate` checks on random logits that such a tail keeps the classes in order.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.models.onnx.graph import (
    STANDARD_DOMAINS,
    Proto,
    attributes,
    graph_inputs,
    keep_only,
    replace_all,
)
from harness.models.onnx.runtime import session_for

# A tail must contain a saturating operator, and may consist of any of the weightless ones.
_SATURATING = {"Exp", "HardSigmoid", "LogSoftmax", "Sigmoid", "Softmax", "Softsign", "Tanh"}
_SCALING = {"Div", "Flatten", "Identity", "Mul", "Reshape", "Squeeze", "Unsqueeze"}
_WEIGHTLESS = _SATURATING | _SCALING | {"Add", "Cast", "Clip", "Concat", "Log", "Neg", "Sub"}
_WEIGHTLESS |= {"Expand", "Reciprocal", "ReduceMax", "ReduceSum", "Round"}

_SATURATION_POINTS = {"Sigmoid": 16.0, "Tanh": 8.0, "HardSigmoid": 2.5}
"""Each function is practically constant in float32 once a logit is larger than this."""

_TRIAL_SCALES = (0.3, 1.0, 3.0, 30.0) * 8
"""A tail is tried on a batch of random logits at each scale. We chose scales from the nearly linear
range of the activations to their saturation."""

_ROUNDING = 1e-6
"""Rounding may put outputs out of order by this share of their largest step. It is our choice."""

_TIE_MARGIN = 1e-4
"""The file's own prediction is put ahead by this margin, relative to the top score. We chose it to
exceed the rounding that attacks allow for."""


@dataclass(frozen=True)
class FinalActivation:
    """A final activation consists of the operators between a file's last layer and an output."""

    logits: str
    """This names the graph's value that enters these operators."""
    operators: tuple[str, ...]
    columns: int
    """The output has this many values for one image."""
    threshold: float
    """An output with one column predicts the second class if it is above this value."""
    is_multi_label: bool = False
    """Whether each column is a decision of its own, which is then made as for one column."""

    @property
    def _decides_by_sign(self) -> bool:
        return self.columns == 1 or self.is_multi_label

    @property
    def name(self) -> str:
        return next(operator for operator in self.operators if operator in _SATURATING)

    @property
    def may_tie(self) -> bool:
        """Return whether the operators can turn a clear margin into a tie, as a softmax cannot."""
        operators = [operator for operator in self.operators if operator not in _SCALING]
        if self._decides_by_sign:
            return operators not in (["Sigmoid"], ["Tanh"])
        return operators not in (["Softmax"], ["LogSoftmax"], ["Softmax", "Log"])

    def scores(self, logits: Tensor) -> Tensor:
        """Return the logits as attacks get them, with as many columns as the output has."""
        if logits.shape[1] < self.columns:
            return torch.cat([torch.zeros_like(logits), logits], 1)
        if self._decides_by_sign or not (limit := _SATURATION_POINTS.get(self.name)):
            return logits
        # Saturated logits tie, however large they are. Compressing them makes an attack work on
        # the logits that are nearest to the saturation point.
        clamped = logits.clamp(-limit, limit)
        return clamped + logits.sign() * (logits - clamped).abs().log1p()

    def exact_scores(self, logits: Tensor, output: Tensor) -> Tensor:
        """Return `scores`, adjusted so that they predict what the file's own `output` predicts."""
        scores = self.scores(logits)
        if self._decides_by_sign:
            is_second = output > self.threshold
            scores = scores.where(is_second == (scores > 0), _TIE_MARGIN * (2 * is_second - 1))
        else:
            predicted, top = output.argmax(1, keepdim=True), scores.amax(1, keepdim=True)
            lifted = scores.scatter(1, predicted, top + _TIE_MARGIN * (1 + top.abs()))
            scores = scores.where(predicted == scores.argmax(1, keepdim=True), lifted)
        return scores.masked_fill(output.isnan().any(1, keepdim=True), torch.nan)


def tail_candidates(graph: Proto, output: str) -> dict[str, tuple[str, ...]]:
    """Map each value from which `output` follows without weights to the operators on the way.

    Tails with more saturating operators come first, and among equals the shorter tail does.
    """
    from_image = {value.name for value in graph_inputs(graph)}
    for node in graph.node:
        if node.op_type != "Shape" and from_image.intersection(node.input):
            from_image.update(node.output)
    weights = _weights(graph)
    needed = {output}
    operators: tuple[str, ...] = ()
    tails = {}
    for node in reversed(graph.node):
        if not needed.intersection(node.output):
            continue
        is_weightless = node.op_type in _WEIGHTLESS and node.domain in STANDARD_DOMAINS
        if not is_weightless or weights.intersection(node.input):
            break
        needed = needed.difference(node.output) | from_image.intersection(node.input)
        operators = (node.op_type, *operators)
        if len(needed) == 1 and _SATURATING.intersection(operators):
            tails[min(needed)] = operators
    return dict(sorted(tails.items(), key=lambda tail: -sum(op in _SATURATING for op in tail[1])))


def try_candidate(
    model: Proto,
    output: str,
    logits: str,
    operators: tuple[str, ...],
    example: Any,
    count: int,
    is_multi_label: bool = False,
) -> FinalActivation | None:
    """Return the tail from `logits` to `output`, if it keeps the order of random logits.

    `example` is the value of `logits` for `count` images, and gives its shape and type.
    """
    if not isinstance(example, np.ndarray) or example.dtype.kind != "f" or example.size % count:
        return None
    shape = count, example.size // count
    generator = np.random.default_rng(0)
    batches = [scale * generator.standard_normal(shape) for scale in _TRIAL_SCALES]
    try:
        session = session_for(_tail_model(model, logits, example, output))

        def run_tail(values: NDArray[Any] | float) -> NDArray[Any]:
            batch = np.broadcast_to(values, shape).reshape(example.shape).astype(example.dtype)
            return np.asarray(session.run(None, {logits: batch})[0], np.float64).reshape(count, -1)

        inputs, outputs = np.concatenate(batches), np.concatenate([*map(run_tail, batches)])
        low, below, above, high = (run_tail(logit)[0, 0] for logit in (-50, -0.01, 0.01, 50))
    except Exception:  # The tail needs more than the logits, such as the image's shape.
        return None
    threshold = round(float(low + high) / 2, 4)
    columns = outputs.shape[1]
    if columns == 1 or is_multi_label:
        # The midpoint is the boundary only of a probability, a percentage or a signed score.
        has_midpoint = threshold == 0 or (abs(low) < 1e-3 * high and high > 0.999)
        keeps_order = inputs.shape[1] == columns and has_midpoint and below <= threshold < above
        if keeps_order and is_multi_label:  # Each label must follow the sign of its own logit.
            keeps_order = bool(((outputs > threshold) == (inputs > 0))[abs(inputs) > 0.01].all())
    else:
        inputs = np.hstack([0 * inputs, inputs]) if inputs.shape[1] == 1 else inputs
        keeps_order = inputs.shape == outputs.shape and _same_order(inputs, outputs)
    activation = FinalActivation(logits, operators, columns, threshold, is_multi_label)
    return activation if keeps_order else None


def _same_order(inputs: NDArray[Any], outputs: NDArray[Any]) -> bool:
    """Return whether a higher input never gives a lower output, and sometimes a higher one."""
    rising = np.take_along_axis(outputs, inputs.argsort(1), 1)
    steps = np.diff(rising[np.isfinite(rising).all(1)])
    return bool((steps >= -_ROUNDING * abs(steps).max(initial=0)).all() and steps.any())


def _weights(graph: Proto) -> set[str]:
    """Return the constants that can differ between classes, and those computed from them."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            values = attributes(node)
            tensors[node.output[0]] = values.get("value", values.get("value_floats", 0))

    def varies(constant: Any) -> bool:
        is_tensor = isinstance(constant, onnx.TensorProto)
        values = onnx.numpy_helper.to_array(constant) if is_tensor else np.asarray(constant)
        return values.dtype.kind == "f" and bool((values != values.ravel()[:1]).any())

    weights = {name for name, tensor in tensors.items() if varies(tensor)}
    constants = {"", *tensors}
    for node in graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
            if weights.intersection(node.input):
                weights.update(node.output)
    return weights


def _tail_model(model: Proto, logits: str, example: NDArray[Any], output: str) -> Proto:
    """Return the part of the model that turns `logits` into `output`."""
    tail = copy.deepcopy(model)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    replace_all(tail.graph.node, [node for node in tail.graph.node if logits not in node.output])
    replace_all(
        tail.graph.input, [onnx.helper.make_tensor_value_info(logits, dtype, example.shape)]
    )
    tail.graph.ClearField("value_info")
    keep_only(tail.graph, [output])
    return tail
