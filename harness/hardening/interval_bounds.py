"""Interval bound propagation (IBP) through a model's own forward pass, with gradients.

Gowal et al., "On the Effectiveness of Interval Bound Propagation for Training Verifiably Robust
Models" (2018). https://arxiv.org/abs/1810.12715

These bounds only train a model and choose among its weights. They ignore rounding, and no report
rests on them: its certificates come from `harness.verification`, whose layers hold fixed weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from harness.core.adapter import scores_in
from harness.core.errors import NotCovered
from harness.core.inference.frozen_model import FrozenModel
from harness.core.losses import of_class
from harness.core.outputs import as_logits
from harness.core.threat import Ball

_LINEAR = {"linear", "conv2d", "matmul"}
_KEEPING_VALUES = {
    *("clone", "contiguous", "double", "dropout", "dropout2d", "flatten", "float", "reshape"),
    *("squeeze", "to", "type_as", "unflatten", "unsqueeze", "view"),
}
_INCREASING = _KEEPING_VALUES | {
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d", "interpolate"),
    *("add", "iadd", "radd", "amax", "maximum", "minimum", "mean", "sum"),
    *("clamp", "clip", "hardtanh", "leaky_relu", "relu", "relu6", "sigmoid", "tanh"),
    *("cat", "concat", "expand", "flip", "getitem", "pad", "permute", "repeat", "transpose"),
}
"""No output of these functions falls when an input rises."""
_AFFINE_BY_NEURON = {
    *("batch_norm", "div", "idiv", "imul", "isub", "itruediv", "mul", "neg", "rmul", "rsub", "sub"),
    "truediv",
}
"""With one input that depends on the image, each neuron's bounds are the images of its old ones."""
_FINAL = {"softmax", "log_softmax", "log"}
"""A model that the certifiers cover has these only at its end, where they change no prediction."""


class _LastLayer(NamedTuple):
    """A dense layer's weight, and the radius of its input's interval."""

    weight: Tensor
    radius: Tensor


class _Propagation(TorchFunctionMode):
    """A mode in which the tensors of a forward pass are lower bounds, each with an upper bound."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        super().__init__()
        self.uppers: Any = WeakIdKeyDictionary({lower: upper})
        self.dense_layers: Any = WeakIdKeyDictionary()
        """For the output of a dense layer, that layer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if not (bounded := [tensor for tensor in tensors if tensor in self.uppers]):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name in _FINAL:
            return bounded[0]
        if name in _LINEAR and len(bounded) == 1 and bounded[0] is args[0] and not kwargs:
            return self._linear(func, name, *args)
        lower = func(*args, **kwargs)
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(lower)):
            return lower  # The model has asked for a shape or the like.
        is_affine = name in _AFFINE_BY_NEURON and len(bounded) == 1
        if not (is_affine or name in _INCREASING):
            raise NotCovered(f"interval bounds do not cover its operation {name}")
        args, kwargs = tree_map_only(Tensor, lambda x: self.uppers.get(x, x), (args, kwargs))
        upper = func(*args, **kwargs)
        if is_affine:
            lower, upper = lower.minimum(upper), lower.maximum(upper)
        self.uppers[lower] = upper
        layer = self.dense_layers.pop(bounded[0], None)
        if layer and name in _KEEPING_VALUES:
            self.dense_layers[lower] = layer
        return lower

    def _linear(
        self, func: Callable[..., Tensor], name: str, lower: Tensor, weight: Tensor, *rest: Any
    ) -> Tensor:
        """Apply equation 6: the centre goes through W and the bias, and the radius through |W|."""
        upper = self.uppers[lower]
        radius = (upper - lower) / 2
        centre = func(lower + radius, weight, *rest)
        without_bias = (None, *rest[1:]) if rest else ()
        spread = func(radius, weight.abs(), *without_bias)
        output = centre - spread
        self.uppers[output] = centre + spread
        if name == "linear" and output.ndim == 2:
            self.dense_layers[output] = _LastLayer(weight, radius)
        return output


def worst_logits(
    model: FrozenModel, ball: Ball, images: Tensor, labels: Tensor, eps: float
) -> Tensor:
    """Return, for each class, an upper bound on its logit minus the label's within an ℓ∞ ball."""
    ends = (ball.project(images + side, images, eps) for side in (-1, 1))
    lowest, highest = (end.expand(-1, model.channels or -1, -1, -1).to(model.dtype) for end in ends)
    with _Propagation(lowest, highest) as bounds:
        output = model.adapter(lowest)
        lower = scores_in(model.adapter, output, len(images))
    upper: Tensor = bounds.uppers[lower]
    if lower.shape[1] == 1:  # The one score is that of class 1.
        worst = as_logits(torch.where(labels[:, None] == 1, lower, upper), model.output)
        return worst - of_class(worst, labels)[:, None]
    if (last := bounds.dense_layers.get(lower)) and len(last.weight) == lower.shape[1]:
        # Bounding each difference at once is tighter. The paper calls this elision (equation 9).
        centre = (lower + upper) / 2
        differences = (last.weight[None] - last.weight[labels, None]).abs()
        spread: Tensor = (differences @ last.radius[:, :, None])[:, :, 0]
        return centre - of_class(centre, labels)[:, None] + spread
    return (upper - of_class(lower, labels)[:, None]).scatter(1, labels[:, None], 0)
