"""Settling a leaf, which is a subdomain with every ReLU split. This makes the search complete.

The network is linear in a leaf, so one linear program gives the multipliers that gradient ascent
only approaches. Nothing rests on HiGHS's tolerances, because `sound_bounds` checks its answer.
"""

import numpy as np
import scipy
import torch
from torch import Tensor

from harness.verification.branching.beta_crown import Subdomains, sound_bounds
from harness.verification.branching.reduced import Objectives, ReducedNetwork
from harness.verification.branching.reducing import Unsolvable


def solve_leaf(network: ReducedNetwork, margin: Objectives, leaf: Subdomains) -> Tensor | None:
    """Return None if the margin is verified in the leaf, or else its likeliest counterexample.

    The program minimises t, subject to margin ≤ t and −S·y ≤ t. If t is above 0, no point of the
    leaf has a margin at or below 0, and the program's multipliers prove that.
    """
    splits = leaf.splits.double()
    # Column 0 is the margin, and each other one is a ReLU's −S·y.
    on_inputs = torch.cat([0 * splits, -splits[:, 0].diag()], 1)
    A = torch.nn.functional.pad(margin.weights, (0, network.relus))
    for layer in reversed(network.layers):
        on_inputs[layer.neurons] += A[layer.outputs] * splits[layer.neurons].relu()
        A[: layer.outputs.start] += layer.weights.transposed_times(on_inputs[layer.neurons])
    constants = network.bias[:, 0] @ on_inputs
    constants[0] += margin.constants[0]
    rows = A[: network.pixels].T.cpu().numpy()
    solution = scipy.optimize.linprog(
        np.append(np.zeros(network.pixels), 1),
        A_ub=np.hstack([rows, -np.ones((len(rows), 1))]),
        b_ub=-constants.cpu().numpy(),
        bounds=[(-1, 1)] * network.pixels + [(None, None)],
    )
    if not solution.success:
        raise Unsolvable
    multipliers = splits.new_tensor(-solution.ineqlin.marginals).relu()
    weighted = Objectives._make(part * multipliers[0] for part in margin)
    bound, _ = sound_bounds(network, weighted, leaf._replace(beta=multipliers[1:, None]))
    return None if bound > 0 else splits.new_tensor(solution.x[:-1])
