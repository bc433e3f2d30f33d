"""`--certify solver`: complete verification of the images that linear bounds leave unknown.

Given enough time, each image is either verified or broken by a counterexample. The search on one
image is in `branching/`. This file shares the time among the images.

Every image first gets a short attempt. How fast its bound rose tells how long it would need, and
the image that needs least goes next, from the start and with several times as long. So the memory
holds one search at a time, and two numbers for each image are all that a later run needs to go on.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import InputError, NotCovered
from harness.core.losses import predicted
from harness.threats.linf import Linf
from harness.verification.bounds.relaxations import Relu
from harness.verification.branching.reducing import Reducer, Unsolvable
from harness.verification.branching.search import Search
from harness.verification.contract import Certifier, VerificationQuery, VerificationResult
from harness.verification.graph.checked import MIN_MARGIN, CheckedNetwork
from harness.verification.linear import MarginBounds

_MAX_RELUS = 100_000
"""A network with more ReLUs than this is refused. The limit is our choice."""
# These values are our choices too. They affect only how soon an image is settled.
_FIRST_SECONDS = 0.3
"""The time of an image's first search, which follows the bounds on the whole region."""
_GROWTH = 4
"""An attempt gets this many times the seconds that the image has had so far."""
_EXPECTED_FACTORS = (2, 100)
"""An image is expected to need between these multiples of its last attempt. With the upper limit,
even one whose bound stands still gets its turn, in which a counterexample may be found."""
_UNSTORED_SECONDS = 1.5
"""`certify` returns before a verdict has waited this long to be stored."""


class Solver(Certifier):
    """Complete verification of a ReLU network under ℓ∞, by branch and bound.

    Args:
        seconds: The time for the whole run. Repeating a run with more goes on where it stopped.
        image_seconds: The longest search for one image at one budget. By default there is no limit.
    """

    threats = (Linf,)
    builds_on = "linear"
    finds_counterexamples = True
    images_per_slice = 1000
    broken_images_checked = 1

    def __init__(self, seconds: float = 60, image_seconds: float | None = None) -> None:
        if not (0 < seconds < np.inf and (image_seconds is None or image_seconds > 0)):
            raise InputError("solver needs times above 0, as in solver:seconds=600.")
        self.seconds, self.image_seconds = seconds, image_seconds

    def check_network(self, network: CheckedNetwork) -> None:
        activations = network.network.activations
        if not all(isinstance(layer, Relu) for layer in activations):
            raise NotCovered("it has a sigmoid or a tanh, and the solver covers only ReLUs")
        if (relus := sum(layer.shape.numel() for layer in activations)) > _MAX_RELUS:
            raise NotCovered(f"it has {relus:,} ReLUs, and the solver takes {_MAX_RELUS:,}")

    @torch.no_grad()
    def certify(self, query: VerificationQuery) -> VerificationResult:
        """Take one turn, which continues `query.earlier` and ends when there is work to store."""
        result, started = VerificationResult.continuing(query), time.time()
        deadline, has_worked = started + query.seconds, False
        while (is_due := result.is_due(query.asked)).any() and time.time() < deadline:
            # Among the images that have had no attempt, the nearest to being verified goes first.
            order = np.lexsort((query.shortfalls[is_due], result.expected_seconds[is_due]))
            pair = tuple(np.argwhere(is_due)[order[0]].tolist())
            seconds = max(_GROWTH * result.seconds[pair], _FIRST_SECONDS)
            if has_worked and time.time() + seconds > started + _UNSTORED_SECONDS:
                break
            self._attempt(Instance(query, result, *pair), seconds, deadline)
            has_worked = True
        return result

    def _attempt(self, instance: "Instance", seconds: float, deadline: float) -> None:
        """Make an attempt within `image_seconds`, and note its time and that of the next."""
        result, pair = instance.result, (instance.budget_index, instance.row)
        started, longest = time.time(), self.image_seconds or math.inf
        expected = instance.attempt(min(seconds, longest), min(deadline, started + longest))
        taken = time.time() - started
        has_had_the_longest = max(seconds, taken) >= longest and started + taken < deadline
        result.seconds[pair] += taken
        result.expected_seconds[pair] = math.inf if has_had_the_longest else expected


class _TimeIsUp(Exception):
    """The time for the solver or for an image has ended. Unlike `OutOfTime`, this loses no work."""


@dataclass
class Instance:
    """One image at one budget. An attempt writes its verdict into `result`."""

    query: VerificationQuery
    result: VerificationResult
    budget_index: int
    row: int

    def attempt(self, seconds: float, deadline: float) -> float:
        """Search for about `seconds`, and return the time that another attempt would need."""

        def require_time() -> None:
            self.query.require_time()
            if time.time() > deadline:
                raise _TimeIsUp

        started = time.time()
        try:
            bounds = MarginBounds(self.query, deadline - started, self.row, self.budget_index)
            if not bounds.is_verified:
                reducer = Reducer(bounds.crown, require_time)
                unknown_classes = bounds.other_classes[~(bounds.lower > MIN_MARGIN)]
                search = Search(
                    reducer.network,
                    reducer.margins(bounds.label, unknown_classes),
                    lambda point: self._store_if_adversarial(reducer.image(point)),
                )
                factor = _run(search, max(seconds, time.time() - started), require_time)
                if not search.is_verified:
                    return (time.time() - started) * float(np.clip(factor, *_EXPECTED_FACTORS))
        except Unsolvable:
            return math.inf
        except _TimeIsUp:
            return float(self.result.expected_seconds[self.budget_index, self.row])
        self.result.verified[: self.budget_index + 1, self.row] = True
        return 0

    def _store_if_adversarial(self, image: Tensor) -> bool:
        """Store the image if the model itself misclassifies it, and return whether it does."""
        query = self.query
        clean = query.images[self.row, None]
        image = query.threat.project(image.to(clean), clean, query.budgets[self.budget_index])
        is_adversarial = int(predicted(query.model.logits(image))) != query.labels[self.row]
        if is_adversarial:
            self.result.counterexamples[self.budget_index, self.row] = image[0]
        return is_adversarial


def _run(search: Search, seconds: float, require_time: Callable[[], None]) -> float:
    """Advance the search, and return how many times as long it would need in all.

    It goes on for up to twice the `seconds` if that should settle it, which saves a new start.
    """
    started, factor = time.time(), 1.0
    times, bounds = list[float](), list[float]()
    while not (search.is_verified or search.is_broken):
        require_time()
        if len(search.pool):
            times.append(time.time() - started)
            bounds.append(search.pool.lowest_bound)
            # The lowest bound tends to rise by equal steps while the time grows by equal factors.
            rise = bounds[-1] - bounds[bisect_left(times, times[-1] / _GROWTH)]
            growths = -bounds[-1] / max(rise, 1e-30)
            factor = _GROWTH ** min(growths, 10)
            if times[-1] > seconds and times[-1] * factor > 2 * seconds:
                break
        search.advance()
    return factor
