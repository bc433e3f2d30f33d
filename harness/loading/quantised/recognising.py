"""Recognising a quantised torch model, loading its weights, and giving it a float model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError, ModelError, describe
from harness.core.inference.frozen_model import FrozenModel
from harness.core.tensors import is_packed_by_torchao
from harness.loading.quantised.float_model import FloatGradients, library_and_name


@dataclass(frozen=True)
class Quantisation:
    is_dynamic: bool
    """True if the scales come from the whole batch, so that each image must be passed alone."""


def detect_quantisation(name: str, model: nn.Module, device: torch.device) -> Quantisation | None:
    """Return how the model is quantised, or None for a float model."""
    parts = set(_quantised_parts(model))
    needs_cpu = any(part.startswith(("torch.ao.", "quantized::")) for part in parts)
    if needs_cpu and device.type != "cpu":
        raise InputError(f"{name} is quantised by torch.ao, for the CPU alone. Pass --device cpu.")
    is_dynamic = any("dynamic" in part or "choose_qparams" in part for part in parts)
    return Quantisation(is_dynamic) if parts else None


def _quantised_parts(model: nn.Module) -> Iterator[str]:
    """Yield the names of the model's quantised layers, operations and weights."""
    for part in model.modules():
        if (home := type(part).__module__).startswith("torch.ao.nn.") and ".quantized" in home:
            yield home
        yield from (name for name in _operations_in(part) if name.startswith("quantized"))
    # torchao's dynamic scales are each row's own, so they do not depend on the batch.
    yield from ("torchao" for weight in model.parameters() if is_packed_by_torchao(weight))


def _operations_in(part: nn.Module) -> list[str]:
    if isinstance(part, torch.fx.GraphModule):
        return ["::".join(library_and_name(node.target)) for node in part.graph.nodes]
    if isinstance(part, torch.jit.ScriptModule) and hasattr(part, "inlined_graph"):
        return [node.kind() for node in part.inlined_graph.nodes()]
    return []


def attach_float_model(model: FrozenModel, images: Tensor, quantisation: Quantisation) -> None:
    """Give the model the gradients of a float model. If that fails, it offers only scores."""
    traits = model.adapter.model_traits
    model.float_gradients = FloatGradients()
    notes = []
    if quantisation.is_dynamic:
        notes.append("is quantised dynamically, so each image is judged alone.")
    try:
        gradient = model.differentiate(images, lambda logits: logits[:, 0])[2]
        obstacle = "" if gradient.any() else "no gradient reaches the image"
    except ModelError as error:
        obstacle = describe(error.__cause__ or error)[:200]
    if obstacle:
        model.float_gradients = None
        notes.append(f"is quantised and has no float model ({obstacle}), so it offers only scores.")
    model.adapter.model_traits = replace(
        traits,
        offers="scores" if obstacle else traits.offers,
        stand_in=not obstacle,
        notes=(*traits.notes, *notes),
    )


def load_quantised(model: nn.Module, content: Any, path: Path, name: str, key: str | None) -> None:
    """Load a quantised state dict whole, because only torch's own loading repacks its weights."""
    state = content.get(key) if key and isinstance(content, Mapping) else content
    for part in (model, *model.children()):
        if isinstance(state, Mapping) and state.keys() == part.state_dict().keys():
            part.load_state_dict(state)
            return
    raise InputError(
        f"{path} does not fit {name}, which is quantised. Save the state_dict() of the same "
        "quantised model alone, or name the entry that holds it with --weights-key."
    )
