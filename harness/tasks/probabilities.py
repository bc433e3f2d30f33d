"""Undoing a sigmoid or a softmax at the end of a model, without losing its gradient.

In float32 a sigmoid gives exactly 1 above a logit of 17, and its gradient is then 0, so the most
confident answers would pass for robust. The backward pass therefore skips that last step.
"""

import math

import torch
from torch import Tensor

_FLOAT32 = torch.finfo(torch.float32)
HIGHEST_PROBABILITY = 1 - _FLOAT32.eps
_HIGHEST_LOGIT, _LOWEST_LOGIT = -math.log(_FLOAT32.eps), math.log(_FLOAT32.tiny)
_KEEPS_VALUES = ("View", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Reshape", "Alias")
"""Autograd's names for the steps that may follow the activation start with these words."""


def logits_before_sigmoid(probabilities: Tensor) -> Tensor:
    """Return the logits of these probabilities, which are above 0 exactly where p > ½."""
    logits = probabilities.clamp(_FLOAT32.tiny, HIGHEST_PROBABILITY).logit()
    return _with_gradient_before("Sigmoid", probabilities, logits)


def logits_before_softmax(probabilities: Tensor) -> Tensor:
    """Return logits that serve any loss which depends only on their differences."""
    logits = probabilities.clamp_min(_FLOAT32.tiny).log()
    return _with_gradient_before("Softmax", probabilities, logits)


def is_at_a_limit(logits: Tensor) -> Tensor:
    """Return which of these logits came from a probability of 0 or 1."""
    return ((logits - _HIGHEST_LOGIT).abs() < 1e-3) | ((logits - _LOWEST_LOGIT).abs() < 1e-3)


def _with_gradient_before(activation: str, probabilities: Tensor, logits: Tensor) -> Tensor:
    """Give the logits the gradient of the activation's input, if it was the model's last step."""
    step = probabilities.grad_fn
    while step and step.name().startswith(_KEEPS_VALUES):
        step = step.next_functions[0][0]
    if not (step and step.name().startswith(activation)):
        return logits
    step.register_hook(lambda _, incoming: incoming)
    return logits.detach() + (probabilities - probabilities.detach())
