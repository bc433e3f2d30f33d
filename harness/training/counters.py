"""Whole numbers that a model keeps in its modules, such as a count of its training steps."""

import torch
from torch import Tensor, nn

Counters = dict[str, int]


def read_counters(model: nn.Module) -> Counters:
    """Each attribute or buffer that holds one whole number, by its dotted name."""
    counters = {}
    for prefix, module in model.named_modules():
        for name, held in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            value = held.item() if isinstance(held, Tensor) and held.numel() == 1 else held
            if type(value) in (int, float) and value % 1 == 0 and name != "num_batches_tracked":
                counters[f"{prefix}.{name}"] = int(value)
    return counters


def set_counters(model: nn.Module, counters: Counters) -> None:
    for dotted, count in counters.items():
        prefix, _, name = dotted.rpartition(".")
        module = model.get_submodule(prefix)
        held = getattr(module, name, None)
        setattr(module, name, torch.full_like(held, count) if isinstance(held, Tensor) else count)
