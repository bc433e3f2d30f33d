"""Undoing a sigmoid at the end of a model, without losing the gradient where it saturates."""

import torch
from torch import Tensor

_KEEPS_VALUES = ("View", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Reshape", "Alias")
"""Autograd's names for the steps that may follow the sigmoid start with these words."""


def logits_before_sigmoid(probabilities: Tensor) -> Tensor:
    """Return the logits of these probabilities, which are above 0 exactly where p > ½.

    In float32 a sigmoid gives exactly 1 above a logit of 17, and its gradient is then 0, so the
    most confident answers would pass for robust. The backward pass therefore skips the sigmoid.
    """
    limits = torch.finfo(probabilities.dtype)
    logits = probabilities.clamp(limits.tiny, 1 - limits.eps).logit()
    step = probabilities.grad_fn
    while step and step.name().startswith(_KEEPS_VALUES):
        step = step.next_functions[0][0]
    if not (step and step.name().startswith("Sigmoid")):
        return logits
    step.register_hook(lambda _, incoming: incoming)
    return logits.detach() + (probabilities - probabilities.detach())
