"""Running a model's own code with faster kernels in place of some of torch's functions.

Batch norms are folded into the convolutions before them, and images are laid out with their
channels last. In float32 that changes only the rounding. In bfloat16 all layers but the first and
the last are rounded to 8 bits of precision, under autocast.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from harness.engine.fast_copy import cpu_layers
from harness.engine.fast_copy.tracing import Layer

Kernel = Callable[[Tensor], Tensor]
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}


class FastKernels(TorchFunctionMode):
    """A function that calls `module` with faster kernels for its traced `layers`."""

    def __init__(self, module: nn.Module, layers: Sequence[Layer], dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.is_bfloat16 = module, dtype == torch.bfloat16
        self._folded_means = {id(layer.norm.mean) for layer in layers if layer.norm}
        kernels = [_kernel_in(layer, dtype) for layer in layers]
        if self.is_bfloat16 and layers:
            # In bfloat16, a small perturbation of a pixel and a small margin would round to zero.
            kernels[0] = _rounded_afterwards(layers[0])
            kernels[-1] = partial(_in_float32, _kernel(layers[-1], torch.float32))
        self._kernels = dict(zip((id(layer.weight) for layer in layers), kernels, strict=True))

    def __call__(self, images: Tensor) -> Any:
        if not self.is_bfloat16:
            with self:
                return self.module(images)
        with torch.autocast(images.device.type, torch.bfloat16), self:
            return self.module(images)

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (functional.conv2d, functional.linear):
            if len(args) > 1 and (kernel := self._kernels.get(id(args[1]))):
                return kernel(args[0])
        elif function is functional.batch_norm:
            if id(args[1]) in self._folded_means:
                return args[0]
        elif function in _RESHAPES and args and _has_channels_last(args[0]):
            return _reshape(function, args, kwargs or {})
        elif function is functional.scaled_dot_product_attention and self.is_bfloat16:
            return _attention(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _kernel_in(layer: Layer, dtype: torch.dtype) -> Kernel:
    """Return the layer as a function from any precision to this one."""
    if dtype == torch.bfloat16 and layer.options and layer.weight.is_cpu:
        is_depthwise = layer.options["groups"] > 1 and layer.weight.shape[1] == 1
        # A CPU takes the gradient of such a layer many times as fast in float32.
        if is_depthwise and _one_number(layer.options["stride"]) != 1:
            return _rounded_afterwards(layer)
    kernel = _kernel(layer, dtype)
    return lambda inputs: kernel(inputs.to(dtype))


def _rounded_afterwards(layer: Layer) -> Kernel:
    """Return the layer as a function that computes in float32, and gives bfloat16."""
    exact, rounded = _kernel(layer, torch.float32), _kernel(layer, torch.bfloat16)
    if isinstance(exact, cpu_layers.AffineLayer) and isinstance(rounded, cpu_layers.AffineLayer):
        return partial(_in_float32, cpu_layers.RoundedAfterwards(exact, rounded))
    return lambda inputs: _in_float32(exact, inputs).bfloat16()


def _kernel(layer: Layer, dtype: torch.dtype) -> Kernel:
    weight, bias = layer.weight, layer.bias
    if layer.norm:
        weight, bias = fuse_conv_bn_weights(weight, bias, *layer.norm)
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    has_onednn = weight.is_cpu and mkldnn.is_available()
    if layer.options is None:
        is_large = weight.numel() >= cpu_layers.FEWEST_LINEAR_WEIGHTS
        # In bfloat16, torch calls oneDNN by itself.
        if has_onednn and is_large and dtype == torch.float32:
            return cpu_layers.OneDnnLinear(weight, bias)
        return partial(functional.linear, weight=weight, bias=bias)
    weight = weight.to(memory_format=torch.channels_last)
    stride, padding, dilation, groups = map(_one_number, layer.options.values())
    is_plain = dilation == groups == 1 and weight.shape[2] == weight.shape[3]
    is_faster = stride == 1 or weight.shape[1] <= cpu_layers.MOST_STRIDED_CHANNELS
    if has_onednn and is_plain and is_faster and stride and padding is not None:
        return cpu_layers.SubPixelConvolution(weight, bias, stride, padding)
    return partial(functional.conv2d, weight=weight, bias=bias, **layer.options)


def _one_number(option: Any) -> int | None:
    """Return an option of `conv2d` as one number, or None if it is a word or differs by axis."""
    values = set(option) if isinstance(option, tuple | list) else {option}
    return values.pop() if len(values) == 1 and not isinstance(option, str) else None


def _in_float32(kernel: Kernel, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return kernel(inputs.float())


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _reshape(function: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
    """Reshape a tensor whose channels are last, which `view` would refuse."""
    tensor, *rest = args
    if tensor.requires_grad:
        # The layers before this one are several times as slow on a gradient in another layout.
        tensor.register_hook(
            lambda gradient: gradient.contiguous(memory_format=torch.channels_last)
        )
    return (Tensor.reshape if function is Tensor.view else function)(tensor, *rest, **kwargs)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute plain attention by matrix products, which on a CPU beat torch's fused kernel."""
    scale = kwargs.get("scale") or query.shape[-1] ** -0.5
    options = [*args, *(option for name, option in kwargs.items() if name != "scale")]
    if not query.is_cpu or any(isinstance(option, Tensor) or option for option in options):
        return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    weights: Tensor = ((query * scale) @ key.mT).softmax(-1)
    return weights @ value
