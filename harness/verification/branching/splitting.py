"""The choice of the ReLU at which a subdomain is split.

The rule is filtered smart branching: a cheap score names a few candidates, and one backward pass
over the halves of each picks the best (De Palma et al., 2021, "Improved Branch and Bound for Neural
Network Verification via Lagrangian Decomposition", https://arxiv.org/abs/2104.06718).

Departures from the paper:

- The score is the slack that a ReLU's upper line has at the minimising point, which a split would
  remove. The paper takes BaBSR's scores, of which the one for the intercept only breaks ties here.
- The candidates are the best of all layers, and are compared by the mean bound of their halves.
"""

import torch
from torch import Tensor

from harness.verification.branching.beta_crown import BetaCrown, Estimate, Subdomains
from harness.verification.branching.reduced import Objectives, ReducedNetwork

CANDIDATES = 3
"""This is the k of kFSB, as in the β-CROWN paper."""
_TIE_WEIGHT = 0.01
"""The weight of the chord's largest slack in the score. We chose it small, to only break ties."""


def candidates(estimate: Estimate) -> Tensor:
    """Return the free ReLUs with the highest scores, as `CANDIDATES` × subdomains.

    Where fewer are free, the best one is repeated. Each subdomain must have one.
    """
    scores = estimate.slack.add(estimate.most_slack, alpha=_TIE_WEIGHT).nan_to_num_(0)
    is_split = estimate.subdomains.splits.abs()
    best = scores.mul_(1 - is_split).sub_(is_split).topk(min(CANDIDATES, len(scores)), 0)
    indices = best.indices.where(best.values >= 0, best.indices[:1])
    return torch.cat([indices, indices[:1].expand(CANDIDATES - len(indices), -1)])


def split(
    network: ReducedNetwork, objectives: Objectives, parents: Subdomains, choices: Tensor
) -> Subdomains:
    """Return the active halves of the parents and then the inactive ones.

    `objectives` has a column for each half, in that order.
    """
    halves = Subdomains._make(part.repeat(1, 2) for part in parents)
    sides = halves.splits.new_tensor([[1, -1]]).repeat_interleave(choices.shape[1], 1)

    def split_at(relus: Tensor) -> Tensor:
        return halves.splits.scatter(0, relus.repeat(1, 2), sides)

    means = []
    for relus in choices.split(1):
        beta_crown = BetaCrown(network, objectives, split_at(relus))
        alpha = halves.alpha.clamp(*beta_crown.alpha_range)
        bounds = beta_crown.bounds(beta_crown.backward(alpha, halves.beta, halves.sigma))
        means.append(bounds.view(2, -1).mean(0))
    best = torch.stack(means).argmax(0, keepdim=True)
    return halves._replace(splits=split_at(choices.gather(0, best)))
