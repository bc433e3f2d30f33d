"""Giving a standard architecture the head and the first layer that a checkpoint has.

Only changes that the tensors settle are followed. Any other is left for the strict loading to name.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from harness import InputError

BUILT_CLASSES = 1000
"""Build the network with this many, so that its heads can be told from its other layers."""

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class Refit:
    classes: int | None
    """If all heads are where the architecture has them, and agree."""
    channels: int | None
    """If they are not the architecture's."""
    notes: tuple[str, ...]


def refit(network: nn.Module, state: State, name: str) -> Refit:
    """Changes `network` in place. `state` has the checkpoint's tensors, without any prefix."""
    layers = {
        path: layer
        for path, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    classes: set[int | None] = set()
    channels, notes = None, []
    for path, layer in layers.items():
        own, saved = layer.weight.shape, state.get(f"{path}.weight")
        if own[0] == BUILT_CLASSES and saved is None:
            classes.add(None)
            notes += _move_head(network, path, state, name)
        elif saved is None or saved.ndim != len(own):
            continue
        elif own[0] == BUILT_CLASSES and saved.shape[1:] == own[1:]:
            classes.add(len(saved))
            _reshape(layer, path, state)
        elif own[1] == 3 != saved.shape[1] and (len(saved), saved.shape[2:]) == (own[0], own[2:]):
            channels = saved.shape[1]
            _reshape(layer, path, state)
    return Refit(classes.pop() if len(classes) == 1 else None, channels, tuple(notes))


def _reshape(layer: nn.Linear | nn.Conv2d, path: str, state: State) -> None:
    """The layer keeps its class, stride and padding."""
    outputs, inputs = state[f"{path}.weight"].shape[:2]
    layer.weight = nn.Parameter(layer.weight.new_zeros(state[f"{path}.weight"].shape))
    bias = nn.Parameter(layer.weight.new_zeros(outputs)) if f"{path}.bias" in state else None
    layer.register_parameter("bias", bias)
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = outputs, inputs
    else:
        layer.out_channels, layer.in_channels = outputs, inputs


def _move_head(network: nn.Module, path: str, state: State, name: str) -> list[str]:
    """For a head that was replaced by a Sequential, or whose Sequential was replaced."""
    parent, _, last = path.rpartition(".")
    around = network.get_submodule(parent)
    place = parent if isinstance(around, nn.Sequential) and not _layers(state, path) else path
    saved = _layers(state, place)
    kept = _layers(network.state_dict(), place) - {path}
    new = saved if len(saved) == 1 else saved - kept
    if len(saved) > 1 and (len(new) > 1 or not kept <= saved):
        raise InputError(
            f"The checkpoint gives {name} a head of several layers ({', '.join(sorted(saved)[:5])}"
            "), and does not record the activations between them. Export the model with "
            "torch.export.save or to ONNX, or register its architecture with --plugin."
        )
    head = min(new, default="")
    if not head or state[f"{head}.weight"].ndim != 2:
        return []
    layer: nn.Module = (linear := nn.Linear(1, 1))
    _reshape(linear, head, state)
    steps = head.removeprefix(place).split(".")[1:]
    for step in reversed(steps[len(saved) > 1 :]):
        layer = nn.Sequential(OrderedDict({"flattened": nn.Flatten(), step: layer}))
    if len(saved) > 1:  # the layers before it stay
        delattr(around, last)
        around.add_module(steps[0], layer)
    else:
        network.set_submodule(place, layer)
    note = (
        f"has its head at {head}, and any layers without weights beside it are taken for dropout."
    )
    return [note] * any(step.isdecimal() and step != "0" for step in steps)


def _layers(state: State, place: str) -> set[str]:
    inside = (key for key in state if key.startswith(f"{place}.") and key.endswith(".weight"))
    return {key.removesuffix(".weight") for key in inside}
