"""PGD on the reduced network, from the points at which subdomains have their lowest bounds.

The splits steer those points into parts of the region that an attack's random starts miss, as in
Zhang et al. (2022), "A Branch and Bound Framework for Stronger Adversarial Attacks of ReLU
Networks": https://proceedings.mlr.press/v162/zhang22ae.html. That paper also dives by beam search
and solves small mixed-integer programs, which is not done here.
"""

import torch
from torch import Tensor

from harness.verification.branching.reduced import Objectives, ReducedNetwork

# These values are our choices. A pixel's range is 2.
_STEPS = 24
_FIRST_STEP = 0.5
_STEP_DECAY = 0.88
_MOMENTUM = 0.6


def lowest_point(
    network: ReducedNetwork, objectives: Objectives, x: Tensor
) -> tuple[float, Tensor]:
    """Descend each objective from its column of x, and return the lowest value and its point."""
    momentum = torch.zeros_like(x)
    lowest, best = torch.inf, x[:, 0]
    for step in range(_STEPS):
        variables, y = network.forward(x)
        value, column = ((objectives.weights * variables).sum(0) + objectives.constants).min(0)
        if value < lowest:
            lowest, best = float(value), x[:, column]
        gradient = objectives.weights.clone()
        for layer in reversed(network.layers):
            on_inputs = y[layer.neurons].relu().sign_().mul_(gradient[layer.outputs])
            gradient[: layer.outputs.start].add_(layer.weights.transposed_times(on_inputs))
        momentum = gradient[: network.pixels].add_(momentum, alpha=_MOMENTUM)
        x = x.sub(momentum.sign(), alpha=_FIRST_STEP * _STEP_DECAY**step).clamp_(-1, 1)
    return lowest, best
