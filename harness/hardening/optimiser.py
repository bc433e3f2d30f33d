"""Muon for the weight matrices of the hidden layers, and AdamW for all other parameters.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024),
https://kellerjordan.github.io/posts/muon/. Its updates are scaled to the size of AdamW's, as in Liu
et al. (2025), https://arxiv.org/abs/2502.16982, so that one learning rate serves both.

`torch.optim.Muon` is not used, because it takes no convolution weights and always computes in
bfloat16, which is very slow on a processor without it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

# These four constants are from the two works above.
_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_RMS_OF_ADAM_UPDATE = 0.2
_ADAM_BETAS = (0.9, 0.99)
"""A shorter memory than torch's default follows the loss as the budget rises."""


class Muon(Optimizer):
    """SGD with Nesterov momentum, in which each update is made an almost orthogonal matrix."""

    def __init__(self, weights: Sequence[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__([{"params": weights}], {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = orthogonalise(weight.grad.lerp(momentum, _MOMENTUM).flatten(1), self.dtype)
            scale = _RMS_OF_ADAM_UPDATE * math.sqrt(max(update.shape))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * scale)


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the matrix's singular values near 1, and keep its singular vectors."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = (wide / wide.norm().clamp_min(torch.finfo(wide.dtype).tiny)).to(dtype)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if is_tall else wide).to(matrix.dtype)


def make_optimisers(
    model: nn.Module, parameters: Sequence[Tensor], weight_decay: float, *, bfloat16: bool
) -> list[Optimizer]:
    """Return the optimisers that together update `parameters`. The caller sets their rate."""
    layers = (part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d))
    trained = set(parameters)
    matrices = [*dict.fromkeys(layer.weight for layer in layers if layer.weight in trained)]
    # Muon's authors leave the first and the last layer to AdamW.
    hidden, outer, decayed = matrices[1:-1], {*matrices[:1], *matrices[-1:]}, set(matrices)
    groups = [
        {
            "params": [weight for weight in matrices if weight in outer],
            "weight_decay": weight_decay,
        },
        {"params": [weight for weight in parameters if weight not in decayed], "weight_decay": 0},
    ]
    return [
        AdamW(groups, betas=_ADAM_BETAS, foreach=True),
        Muon(hidden, weight_decay, torch.bfloat16 if bfloat16 else torch.float32),
    ]
