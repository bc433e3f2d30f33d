"""`--certify linear`: CROWN on every image, and then α-CROWN where CROWN leaves it unknown.

The algorithms, their papers and the departures from them are in `bounds/crown.py`,
`bounds/alpha_crown.py` and, for ℓ2, `bounds/sdp_crown.py`. This file decides on which images and
budgets they run.
"""

import time
from bisect import bisect_left
from functools import cache, partial

import numpy as np
import torch

from harness.core.errors import InputError
from harness.threats.l2 import L2
from harness.threats.linf import Linf
from harness.verification.bounds.alpha_crown import optimise_margin_bounds
from harness.verification.bounds.crown import Crown
from harness.verification.bounds.regions import input_region
from harness.verification.bounds.sdp_crown import binding_balls
from harness.verification.contract import Certifier, VerificationQuery, VerificationResult
from harness.verification.graph.checked import MIN_MARGIN

ALPHA_STEPS = 10
"""The default number of α-CROWN steps. We chose ten, after which the step size is under 0.02."""


class LinearBounds(Certifier):
    """Incomplete verification by linear bound propagation, under ℓ∞ and ℓ2.

    Args:
        steps: The most steps of α-CROWN for an image that CROWN leaves unknown. 0 is plain CROWN.
        image_seconds: The time for one image at one budget. Only large networks need it all.
    """

    threats = (Linf, L2)

    def __init__(self, steps: int = ALPHA_STEPS, image_seconds: float = 10) -> None:
        if steps < 0 or not image_seconds > 0:
            raise InputError("linear needs steps of 0 or more, and image_seconds above 0.")
        self.steps, self.image_seconds = steps, image_seconds

    @torch.no_grad()
    def certify(self, query: VerificationQuery) -> VerificationResult:
        result = VerificationResult.all_unknown(query)
        for row in range(len(query.images)):
            self._verify_image(query, row, result)
        return result

    def _verify_image(self, query: VerificationQuery, row: int, result: VerificationResult) -> None:
        """Find the largest budget at which an image is verified, which covers all smaller ones.

        Bisection finds a budget at which CROWN begins to fail. α-CROWN goes on upwards from there.
        """
        asked = np.flatnonzero(query.asked[:, row]).tolist()
        bounds_at = cache(partial(MarginBounds, query, self.image_seconds, row))
        count = bisect_left(asked, True, key=lambda index: not bounds_at(index).is_verified)
        for budget_index in asked[count:]:
            bounds = bounds_at(budget_index)
            bounds.optimise(self.steps)
            if not bounds.is_verified:
                result.shortfalls[budget_index, row] = bounds.shortfall
                break
            count += 1
        result.verified[asked[:count], row] = True


class MarginBounds:
    """Lower bounds on the margins of one image at one budget. The constructor runs CROWN.

    Args:
        query: The query that holds the network, the image and the budget.
        seconds: The time for CROWN and α-CROWN together.
        row: The index of the image in the query.
        budget_index: The index of the budget in the query.
    """

    def __init__(
        self, query: VerificationQuery, seconds: float, row: int, budget_index: int
    ) -> None:
        query.require_time()
        assert query.network is not None
        network = query.network.network
        region = input_region(query.threat, query.images[row], query.budgets[budget_index])
        self.crown = Crown(network, region, deadline=time.time() + seconds)
        self.label = query.labels[row]
        classes = torch.arange(network.output.shape[1], device=region.image.device)
        self.other_classes = classes[classes != self.label]
        self.lower = self.crown.margin_bounds(self.label, self.other_classes)
        self._seconds_left = self.crown.deadline - time.time()

    @property
    def shortfall(self) -> float:
        """How far the lowest bound lies below the margin that verification needs."""
        return MIN_MARGIN - float(self.lower.min())

    @property
    def is_verified(self) -> bool:
        """Whether every bound exceeds `MIN_MARGIN`. A bound that is NaN does not."""
        return self.shortfall < 0

    def optimise(self, steps: int) -> None:
        """Tighten the bounds by α-CROWN and then SDP-CROWN, in the time that CROWN has left."""
        self.crown.deadline = time.time() + self._seconds_left
        tighten = partial(optimise_margin_bounds, self.crown, self.label, self.other_classes)
        self.lower = tighten(self.lower, MIN_MARGIN, steps)
        may_go_on = steps and not self.is_verified and time.time() < self.crown.deadline
        if may_go_on and (balls := binding_balls(self.crown)):
            self.lower = tighten(self.lower, MIN_MARGIN, steps, balls)
