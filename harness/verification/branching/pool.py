"""The store of open subdomains, which has a fixed size."""

from typing import NamedTuple

import torch
from torch import Tensor

from harness.verification.branching.beta_crown import Subdomains
from harness.verification.branching.reduced import ReducedNetwork
from harness.verification.branching.reducing import Unsolvable
from harness.verification.branching.splitting import CANDIDATES

# These limits are our choices.
_BYTES = 2**30
_MOST_SUBDOMAINS = 2**17
_CROWDED_FROM = 0.5
"""From this share of the slots on, the search goes depth first, which frees them."""


class OpenSubdomains(NamedTuple):
    subdomains: Subdomains
    margins: Tensor
    """The index of the margin that each subdomain has yet to verify."""
    bounds: Tensor
    candidates: Tensor
    """The ReLUs at which each may be split."""


class Pool:
    """The parameters are kept in bfloat16, since they only start the next optimisation."""

    def __init__(self, network: ReducedNetwork) -> None:
        self._sizes = [network.relus] * 3 + [network.pixels]
        slots = min(_BYTES // (torch.bfloat16.itemsize * sum(self._sizes)), _MOST_SUBDOMAINS)
        like = network.bias
        self._rows = like.new_empty(slots, sum(self._sizes), dtype=torch.bfloat16)
        self._margins = like.new_empty(slots, dtype=torch.long)
        self._candidates = like.new_empty(slots, CANDIDATES, dtype=torch.long)
        self._bounds = like.new_empty(slots, dtype=torch.float32)
        self._count = 0
        """The subdomains fill this many slots from the first on."""

    def __len__(self) -> int:
        return self._count

    @property
    def lowest_bound(self) -> float:
        return float(self._bounds[: self._count].min())

    def add(self, batch: OpenSubdomains) -> None:
        slots = slice(self._count, self._count + len(batch.bounds))
        if slots.stop > len(self._bounds):
            raise Unsolvable
        self._rows[slots] = torch.cat(batch.subdomains).bfloat16().T
        self._margins[slots], self._candidates[slots] = batch.margins, batch.candidates.T
        self._bounds[slots], self._count = batch.bounds, slots.stop

    def take(self, most: int) -> OpenSubdomains:
        """Remove the subdomains with the lowest bounds, where counterexamples are likeliest."""
        is_crowded = self._count > _CROWDED_FROM * len(self._bounds)
        bounds = self._bounds[: self._count]
        slots = bounds.topk(min(most, self._count), largest=is_crowded).indices
        parts = self._rows[slots].T.contiguous().float().split(self._sizes)
        batch = OpenSubdomains(
            Subdomains._make(parts), self._margins[slots], bounds[slots], self._candidates[slots].T
        )
        # The last subdomains move into the gaps.
        last = torch.arange(self._count - len(slots), self._count, device=slots.device)
        self._count -= len(slots)
        gaps, movers = slots[slots < self._count], last[~torch.isin(last, slots)]
        for store in (self._rows, self._margins, self._candidates, self._bounds):
            store[gaps] = store[movers]
        return batch
