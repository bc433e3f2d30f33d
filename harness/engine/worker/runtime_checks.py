"""Checks of the model after every work item, because the probe's few images can miss a fault."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.core.errors import ModelError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.repeatability import (
    differing_rows,
    jitter_tolerance,
    rounding_tolerance,
)
from harness.records.manifest import Observed

# These values are our choices. They trade extra passes against the chance of missing a rare fault.
_FEWEST_REPEATED_IMAGES = 32
_LARGEST_STRIDE = 4
"""At least every fourth of the images that were judged last is classified a second time."""
_REPEATS = 3
"""A model that seems to be random gets this many further chances to show it."""


def observe(
    model: FrozenModel,
    classify: Callable[[Tensor], Tensor],
    last_judged: tuple[Tensor, Tensor] | None,
    *,
    used_randomness: bool,
) -> Observed:
    """Return how the model behaved in a work item, and raise if its records cannot be trusted.

    Args:
        model: The model, whose tally covers the work item.
        classify: A function that returns the logits of images in the way that the judge does.
        last_judged: The last images that were judged, and their logits.
        used_randomness: Whether a verdict drew from a global random generator.
    """
    tally = model.tally
    if int(tally.non_probabilities):
        raise ModelError(
            "its scores looked like probabilities at first, and then left the range 0 to 1. "
            "Return one logit for each class."
        )
    observed = Observed(
        gradients=tally.gradients,
        nan_gradients=int(tally.nan_gradients),
        zero_gradients=int(tally.zero_gradients),
        stalled_gradients=int(tally.stalled_gradients),
        in_bfloat16=tally.in_bfloat16,
    )
    if last_judged and model.draws == 1:
        observed.random, observed.batch_dependent = _classify_again(
            model, classify, *last_judged, used_randomness=used_randomness
        )
    # One contradiction is allowed, since rounding alone can move an image across the boundary.
    if tally.contradictions > 1 and not (observed.random or observed.batch_dependent):
        raise ModelError(
            f"on {tally.contradictions} images, it kept giving the attack and the judge different "
            "answers. Run it again with the same --out when the service is healthy."
        )
    observed.forward, observed.backward = tally.forward + tally.repeats, tally.backward
    return observed


def _classify_again(
    model: FrozenModel,
    classify: Callable[[Tensor], Tensor],
    images: Tensor,
    logits: Tensor,
    *,
    used_randomness: bool,
) -> tuple[bool, bool]:
    """Return whether the model's answers are random, and whether they depend on the batch."""
    stride = max(1, min(_LARGEST_STRIDE, len(images) // _FEWEST_REPEATED_IMAGES))
    rows = torch.arange(0, len(images), stride, device=images.device).roll(1)

    def classify_in_other_batches() -> Tensor:
        return torch.cat([classify(images[half]) for half in rows.chunk(2)])

    def differ(one: Tensor, other: Tensor, tolerance: float) -> Tensor:
        # The logarithm of a small probability would magnify a service's jitter.
        if model.output == "probabilities" and model.adapter.model_traits.offers != "gradients":
            one, other = one.exp(), other.exp()
        return differing_rows(one, other, tolerance)

    rebatched = classify_in_other_batches()
    changed = int(differ(logits[rows], rebatched, rounding_tolerance(model)).sum())
    is_random = bool(changed or used_randomness) and any(
        differ(logits, classify(images), jitter_tolerance(model)).any()
        or differ(rebatched, classify_in_other_batches(), jitter_tolerance(model)).any()
        for _ in range(_REPEATS)
    )
    # One changed image is allowed, since rounding alone can do that to a discontinuous model.
    return is_random, changed > 1 and not is_random
