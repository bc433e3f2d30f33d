"""Branch and bound: split the region at unstable ReLUs until every part is verified.

Bunel, Lu, Turkaslan, Torr, Kohli and Kumar, "Branch and Bound for Piecewise Linear Neural Network
Verification", JMLR 2020. https://arxiv.org/abs/1909.06588

Each margin that CROWN leaves unknown starts as one subdomain, and they all share one pool.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.verification.branching import splitting
from harness.verification.branching.beta_crown import BetaCrown, Estimate, Subdomains, sound_bounds
from harness.verification.branching.counterexamples import lowest_point
from harness.verification.branching.leaves import solve_leaf
from harness.verification.branching.pool import OpenSubdomains, Pool
from harness.verification.branching.reduced import Objectives, ReducedNetwork
from harness.verification.branching.reducing import Unsolvable

_ROOT_STEPS = 20
"""The steps of gradient ascent on the whole region, as many as in the β-CROWN paper."""
_STEPS = 8
"""The steps for a subdomain, which starts from its parent's. We chose them on training images."""
_BATCHES_PER_ATTACK = 6
"""PGD runs on one batch in this many. That is our choice, and costs about a tenth of the time."""


class Search:
    """The search for one image. The constructor bounds the whole region.

    Args:
        network: The network on the region.
        margins: The functions that must all be above 0.
        is_adversarial: A function that says whether the model errs at a point with a low margin.
    """

    def __init__(
        self, network: ReducedNetwork, margins: Objectives, is_adversarial: Callable[[Tensor], bool]
    ) -> None:
        self.network, self.margins, self.is_adversarial = network, margins, is_adversarial
        self.pool = Pool(network)
        self.is_broken = False
        self.subdomains_bounded = self._batches = 0
        self._has_unsettled_leaf = False
        every_margin = torch.arange(len(margins.constants), device=margins.constants.device)
        for indices in every_margin.split(network.batch_size):
            start = Subdomains.whole_region(network, len(indices))
            beta_crown = BetaCrown(network, margins.select(indices, torch.float32), start.splits)
            estimate = beta_crown.optimise(start, _ROOT_STEPS, is_warm=False)
            self._keep_open(estimate, indices, estimate.bounds)

    @property
    def is_verified(self) -> bool:
        return not (len(self.pool) or self.is_broken or self._has_unsettled_leaf)

    def advance(self) -> None:
        """Split a batch of open subdomains, and bound their halves."""
        if not len(self.pool):
            raise Unsolvable  # The lowest margin is so near 0 that rounding decides.
        parents = self.pool.take(self.network.batch_size // 2)
        indices = parents.margins.repeat(2)
        objectives = self.margins.select(indices, torch.float32)
        halves = splitting.split(self.network, objectives, parents.subdomains, parents.candidates)
        beta_crown = BetaCrown(self.network, objectives, halves.splits)
        estimate = beta_crown.optimise(halves, _STEPS, is_warm=True)
        self._keep_open(estimate, indices, parents.bounds.repeat(2))

    def _keep_open(self, estimate: Estimate, indices: Tensor, known_bounds: Tensor) -> None:
        """Put the subdomains that are not verified into the pool, and look for counterexamples."""
        subdomains, is_open = estimate.subdomains, torch.ones_like(indices, dtype=torch.bool)
        if len(hopeful := (estimate.bounds > 0).nonzero()[:, 0]):
            margins = self.margins.select(indices[hopeful], torch.float64)
            bounds, _ = sound_bounds(self.network, margins, subdomains.select(hopeful))
            is_open[hopeful] = ~(bounds > 0)
        if self._batches % _BATCHES_PER_ATTACK == 0 and is_open.any():
            self._attack(subdomains.sigma[:, is_open], indices[is_open])
        self._batches += 1
        self.subdomains_bounded += len(indices)
        is_leaf = subdomains.splits.abs().sum(0) == self.network.relus
        for leaf in (is_open & is_leaf).nonzero():
            self._settle(subdomains.select(leaf), indices[leaf])
        if len(kept := (is_open & ~is_leaf).nonzero()[:, 0]):
            bounds = estimate.bounds.fmax(known_bounds).nan_to_num(0).clamp(max=0)
            choices = splitting.candidates(estimate)[:, kept]
            self.pool.add(
                OpenSubdomains(subdomains.select(kept), indices[kept], bounds[kept], choices)
            )

    def _attack(self, starts: Tensor, indices: Tensor) -> None:
        objectives = self.margins.select(indices, torch.float32)
        value, point = lowest_point(self.network, objectives, starts.contiguous())
        self.is_broken = self.is_broken or (value <= 0 and self.is_adversarial(point))

    def _settle(self, leaf: Subdomains, index: Tensor) -> None:
        if self.is_broken:
            return
        point = solve_leaf(self.network, self.margins.select(index, torch.float64), leaf)
        if point is not None:
            self._has_unsettled_leaf = True
            self.is_broken = self.is_adversarial(point)
