"""Choosing one set of weights in a user's checkpoint, and loading it into the model."""

from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.core.adapter import ModelAdapter, Normalize
from harness.core.errors import InputError, short_list
from harness.loading.checkpoints.declarations import apply_declaration, find_declaration
from harness.loading.checkpoints.files import UnreadObject, read_checkpoint
from harness.loading.checkpoints.mismatches import explain_mismatches, find_mismatches, unused_keys
from harness.loading.checkpoints.weight_sets import (
    AVERAGED,
    Destination,
    WeightSet,
    bare_key,
    find_weight_sets,
    nested_dicts,
)
from harness.loading.quantised.recognising import load_quantised
from harness.models.hubs.fine_tuned import CheckpointTensors
from harness.training.cache import dequantised_weights


def load_weights(
    model: ModelAdapter, path: Path, name: str, key: str | None = None
) -> tuple[str, ...]:
    """Load `path`, or its part called `key`, into the model. Return notes on what was chosen."""
    content = read_checkpoint(path)
    if dequantised_weights(model.state_dict()):
        load_quantised(model, content, path, name, key)
        apply_declaration(model, find_declaration(content, [key] if key else []))
        return ()
    found = find_weight_sets(content, [*_destinations(model)])
    # An optimiser's state is hundreds of dicts that have nothing in common with the model.
    found = [candidate for candidate in found if candidate.weights] or found[:1]
    complete = [candidate for candidate in found if candidate.is_complete]
    allowed = _select(found, key)
    if not allowed:
        raise InputError(_explain_no_weights(path, content, key, complete))

    def distance(candidate: WeightSet) -> tuple[int, ...]:
        """Prefer a set that fits, and else the nearest one. A tie goes to the first in rank."""
        count = sum(map(len, find_mismatches(candidate, complete, key, model).values()))
        return (1, -len(candidate.weights), count) if count else (0,)

    chosen = min(allowed, key=distance)
    if mismatches := find_mismatches(chosen, complete, key, model):
        explanation = explain_mismatches(chosen, mismatches, name)
        raise InputError(f"{path} does not fit {name}. {explanation}")
    _require_one_set(chosen, allowed, path, name)
    declared = find_declaration(content, chosen.nest)
    declared.require_task(str(path), model.dataset)
    _load(chosen, path, name)
    apply_declaration(model, declared)
    for child_name, child in model.named_children():
        if child is chosen.destination.module:
            model._network_name = child_name

    notes = []
    if alternatives := _describe_alternatives(chosen, found, content, name):
        where = "at the top level" if chosen.name == "." else f"under '{chosen.name}'"
        notes.append(f"{name} uses the weights {where} in {path.name}. {alternatives}")
    if unused := unused_keys(chosen, complete):
        notes.append(f"{name} does not use {short_list(unused)} in {path.name}.")
    if chosen.destination.outside:
        notes.append(
            f"{path.name} lacks {short_list(chosen.destination.outside)}, so {name} keeps the "
            "values that its code gives. To load others, save the whole adapter's state_dict()."
        )
    return tuple(notes)


def nearest_weights(path: Path, key: str | None, network: nn.Module) -> CheckpointTensors:
    """Return the set of weights in `path` that comes nearest to the network, even if it misfits."""
    content = read_checkpoint(path)
    allowed = _select(find_weight_sets(content, [Destination(network, {})]), key)
    nearest = min(allowed, key=lambda one: (len(one.missing), len(one.misshapen)), default=None)
    if not (nearest and nearest.weights):
        return CheckpointTensors()
    tensors = CheckpointTensors(nearest.state)
    tensors.side = find_declaration(content, nearest.nest).inputs.image_size
    return tensors


def _destinations(model: ModelAdapter) -> Iterator[Destination]:
    # A checkpoint need not hold the harness's `Normalize`, whose values come from the code.
    constants = [f"{name}." for name, part in model.named_modules() if isinstance(part, Normalize)]
    for name, child in model.named_children():
        if len([*child.parameters()]) == len([*model.parameters()]):
            skipped = (f"{name}.", *constants)
            state = model.state_dict()
            outside = {key: value for key, value in state.items() if not key.startswith(skipped)}
            yield Destination(child, outside)
    yield Destination(model, {})


def _select(sets: list[WeightSet], key: str | None) -> list[WeightSet]:
    """Return the sets that `--weights-key` allows. A complete set of exactly that name wins."""
    if key is None:
        return sets
    exact = [candidate for candidate in sets if candidate.name == key and candidate.is_complete]
    return exact or [candidate for candidate in sets if f".{key}." in f".{candidate.name}."]


def _require_one_set(chosen: WeightSet, allowed: list[WeightSet], path: Path, name: str) -> None:
    """Refuse two raw sets, or two averaged ones, since nothing says which was deployed."""
    peers = [one for one in allowed if one.is_complete and one.is_averaged == chosen.is_averaged]
    alike = [peer for peer in peers if peer.destination is chosen.destination]
    distinct = alike + [peer for peer in peers if not any(map(peer.overlaps, alike))]
    if others := [peer.name for peer in distinct if peer.differs_from(chosen)]:
        raise InputError(
            f"{path} holds different sets of weights that fit {name}: "
            f"{short_list(map(repr, dict.fromkeys([chosen.name, *others])))}. Choose one, as in "
            f"--weights-key {name}={others[0]}."
        )


def _explain_no_weights(
    path: Path, content: Any, key: str | None, complete: list[WeightSet]
) -> str:
    if key is not None and complete:
        names = short_list(dict.fromkeys(candidate.name for candidate in complete))
        return f"{path} has no weights called '{key}'. For --weights-key, choose from: {names}."
    problem = f"{path} holds no weights called {key!r}" if key else f"{path} holds no weights"
    values = [value for _, entries in nested_dicts(content) for value in entries.values()]
    if any(isinstance(value, UnreadObject) for value in [content, *values]):
        problem += " outside pickled objects, which could run code"
    return f"{problem}. Save it with torch.save(model.state_dict(), FILE)."


def _load(chosen: WeightSet, path: Path, name: str) -> None:
    destination = chosen.destination
    state = OrderedDict((destination.keys[key], value) for key, value in chosen.weights.items())
    # Some layers, such as MNASNet, load by version. A file without versions is taken as current.
    versions = chosen.versions.items()
    saved = {bare_key(layer): version for layer, version in versions if type(version) is dict}
    vars(state)["_metadata"] = {
        layer: saved.get((chosen.prefix + bare_key(layer)).strip("."), current)
        for layer, current in getattr(destination.state, "_metadata", {}).items()
    }
    destination.module.load_state_dict(state, strict=False)
    first_keys: dict[object, str] = {}
    for key, tensor in destination.module.state_dict(keep_vars=True).items():
        tied = first_keys.setdefault(id(tensor), key) if key in state else key
        if tied != key and not torch.allclose(state[key], state[tied], 0, 0, equal_nan=True):
            raise InputError(
                f"{name} ties {key} to {tied}, but they differ in {path}. Use the checkpoint of "
                "this architecture."
            )


def _describe_alternatives(
    chosen: WeightSet, found: list[WeightSet], content: Any, name: str
) -> str | None:
    """Return a sentence on other weights in the file that the user may have meant, if any."""
    complete = [candidate for candidate in found if candidate.is_complete]
    names = (one.name for one in complete if one.name != chosen.name and one.differs_from(chosen))
    if others := [*dict.fromkeys(names)]:
        return (
            f"It also holds {short_list(map(repr, others))}. To use those, pass "
            f"--weights-key {name}={others[0]}."
        )
    fitting = {candidate.nest for candidate in complete}
    if unfit := [one.name for one in found if one.weights and one.nest not in fitting]:
        return f"Those under '{unfit[0]}' do not fit the model."
    nests = (nest for nest, _ in nested_dicts(content))
    averages = [".".join(nest) for nest in nests if AVERAGED.search("".join(nest))]
    if averages and not any(candidate.is_averaged for candidate in complete):
        return (
            f"The averaged ones under '{averages[0]}' are no state_dict of this model. To use "
            "them, copy them into the model and save its state_dict()."
        )
    return None
