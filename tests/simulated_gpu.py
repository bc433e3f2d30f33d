"""A second device on a machine that has only a CPU, with CUDA's rules for mixing devices.

torch's `meta` device has no values, so a whole run cannot use it. As the default device, it also
rejects the tensors that belong on the host, and misses those from `torch.from_numpy`. Here the
arithmetic is the CPU's, and each storage carries a mark that says where it would be.

Searches are batched as on a GPU. Other code that asks for `device.type == "cuda"` is not checked,
and nor is code inside a backward pass or inside `torch.export`.
"""

import traceback
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from harness.engine.executors.in_process import PIXELS_PER_BATCHED_SEARCH
from harness.toolkit.search import STEPS_BETWEEN_DROPS

NAME = "cpu:1"
"""torch accepts this device, and drops its index. The simulation puts the index back."""
DEVICE, HOST = torch.device(NAME), torch.device("cpu")
DEVICES = [pytest.param(NAME, id="simulated"), pytest.param("cuda", marks=pytest.mark.gpu)]

_ATTRIBUTES = {Tensor.device: DEVICE, Tensor.is_cpu: False}
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "linear", "conv2d"}
_CHANGE_NO_PLACE = {"__set__", "backward", "_parse_to"}


class _StandsForGenerators(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_StandsForGenerators):
    """A generator that remembers the device for which it was made."""

    def __new__(cls, device=HOST):
        return super().__new__(cls)

    def __init__(self, device=HOST):
        self.is_on_device = torch.device(device) == DEVICE


def _holder(tensor):
    """Return the object that carries the mark. Views share it through their storage."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # `vmap` wraps its tensors.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    has_storage = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if has_storage else tensor


def _is_on_device(tensor):
    return getattr(_holder(tensor), "is_on_device", False)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _destination(name, args, kwargs):
    """Return whether the call asks for the device or for the host, or None if for neither."""
    if name == "cpu":
        return False
    for value in (kwargs.get("device"), *(args[1:] if name in ("to", "type_as") else ())):
        if isinstance(value, Tensor):
            return _is_on_device(value)
        if isinstance(value, str | torch.device):
            return torch.device(value) == DEVICE
    return None


class _Simulation(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.faults, self.calls_on_device = [], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # A trace holds no values, and would record the copies that a move makes here.
        if name in _CHANGE_NO_PLACE or torch.compiler.is_exporting():
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__ in _ATTRIBUTES and _is_on_device(args[0]):
            return _ATTRIBUTES[func.__self__]
        if _device.CURRENT_DEVICE and func in _device._device_constructors():
            kwargs = kwargs | {"device": kwargs.get("device") or _device.CURRENT_DEVICE}
        inputs = [*_tensors((*args, *kwargs.values()))]
        places = [*map(_is_on_device, inputs)]
        destination = _destination(name, args, kwargs)
        is_on_device = any(places) if destination is None else destination
        self.calls_on_device += is_on_device
        if destination is None and any(places):
            self._check(name, args, inputs, places)
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_on_device", False) != is_on_device:
            self._fail(f"{name} got a generator of another device")
        result = func(*args, **kwargs)
        if destination is not None and isinstance(result, Tensor):
            is_an_input = any(_holder(result) is _holder(tensor) for tensor in inputs)
            # torch may have returned the memory of a host tensor or of a NumPy array.
            if (is_an_input and places[0] != destination) or (destination and not inputs):
                result = result.clone()
        if is_on_device and name not in _MAY_MIX:
            for tensor in _tensors([result]):
                _holder(tensor).is_on_device = True
        return result

    def _check(self, name, args, inputs, places):
        if name in ("numpy", "__array__"):
            self._fail("NumPy got a tensor that is on the device")
        if name in _PRODUCTS and not inputs[0].is_floating_point():
            self._fail(f"CUDA has no {name} of integers")
        if name in ("__getitem__", "__setitem__"):
            indices = [*_tensors(args[1:2])]
            if not places[0] and any(map(_is_on_device, indices)):
                self._fail("a host tensor got indices that are on the device")
            # Indices may be on the host, and assigning to a plain slice is a copy.
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not any(isinstance(part, list) or getattr(part, "ndim", 0) for part in key):
                return
            inputs = [args[0], *_tensors(args[2:])]
            places = [*map(_is_on_device, inputs)]
        # A host tensor without dimensions counts as a number.
        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if not place]
        if any(places) and any(tensor.ndim for tensor in on_host) and name not in _MAY_MIX:
            self._fail(f"{name} got tensors on the host and on the device")

    def _fail(self, fault):
        self.faults.append(f"{fault}:\n{''.join(traceback.format_stack(limit=9)[:-3])}")
        raise RuntimeError(fault)


@contextmanager
def using(device):
    """Simulate `device` if it is not real, and fail for any fault, even one that was caught."""
    if device != NAME:
        yield
        return
    with (
        patch("torch.Generator", _Generator),
        patch.dict(PIXELS_PER_BATCHED_SEARCH, cpu=PIXELS_PER_BATCHED_SEARCH["cuda"]),
        patch.dict(STEPS_BETWEEN_DROPS, cpu=STEPS_BETWEEN_DROPS["cuda"]),
        _Simulation() as simulation,
    ):
        try:
            yield
        finally:
            assert not simulation.faults, simulation.faults[0]
    assert simulation.calls_on_device, "nothing ran on the device"
