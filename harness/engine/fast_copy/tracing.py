"""Finding a model's convolutions and linear layers, and the batch norms that can be folded in.

Real passes are watched at the level of torch's functions. That finds a layer whichever class it
belongs to, and needs no graph, so the model may run any Python code.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

TRACED_PASSES = 2
"""Two passes tell a weight, which both read, from a tensor that is computed anew."""
_CONVOLUTION_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_NORM_DEFAULTS = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    eps: float
    weight: Tensor | None
    bias: Tensor | None


@dataclass
class Layer:
    """A call of `conv2d` or `linear` with one of the model's own weights."""

    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any] | None
    """The stride, padding, dilation and groups of a convolution, or None for a linear layer."""
    multiplications: int
    """The layer's multiplications for one image."""
    norm: BatchNorm | None = None
    """The batch norm that is the only reader of the layer's output, if there is one."""


def trace_layers(module: nn.Module, images: Tensor) -> list[Layer]:
    """Return the layers in the order of their calls, without those whose weights are reused."""
    first_pass, tracer = (_Tracer() for _ in range(TRACED_PASSES))
    for mode in (first_pass, tracer):
        with torch.no_grad(), mode:
            module(images.clone())

    def are_fixed(*tensors: Tensor | None) -> bool:
        ids = [id(tensor) for tensor in tensors if tensor is not None]
        return all(first_pass.reads[key] and tracer.reads[key] == 1 for key in ids)

    layers = []
    for weight, bias, options, output in tracer.calls:
        if not are_fixed(weight, bias):
            continue
        layer = Layer(weight, bias, options, output.numel() * weight[0].numel() // len(images))
        norm = tracer.norms.get(id(output))
        is_only_reader = options and tracer.reads[id(output)] == 1
        if norm and is_only_reader and are_fixed(norm.mean, norm.variance, norm.weight, norm.bias):
            layer.norm = norm
        layers.append(layer)
    return layers


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor | None, dict[str, Any] | None, Tensor]] = []
        """The weight, bias, options and output of each convolution and linear layer."""
        self.norms: dict[int, BatchNorm] = {}
        """The batch norms, by the id of their input."""
        self.reads: Counter[int] = Counter()
        """How many functions have computed a tensor from each tensor, by its id."""
        self._seen: list[Tensor] = []  # Python would give a freed tensor's id to another.

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            self.reads.update(map(id, inputs))
            self._seen += inputs
        if function is functional.conv2d and len(args) > 1:
            options = _by_name(_CONVOLUTION_DEFAULTS, args[2:], kwargs)
            self.calls.append((args[1], options.pop("bias"), options, result))
        elif function is functional.linear and len(args) > 1:
            bias = _by_name({"bias": None}, args[2:], kwargs)["bias"]
            self.calls.append((args[1], bias, None, result))
        elif function is functional.batch_norm and args[1] is not None:
            options = _by_name(_NORM_DEFAULTS, args[3:], kwargs)
            if not options["training"]:
                rest = (options[name] for name in ("eps", "weight", "bias"))
                self.norms[id(args[0])] = BatchNorm(args[1], args[2], *rest)
        return result


def _by_name(
    defaults: dict[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
