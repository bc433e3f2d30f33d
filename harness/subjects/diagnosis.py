"""A few seconds of probing that tell how a model must be attacked, and what may mislead."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.attacks.pgd import PGD
from harness.core.adapter import ModelAdapter
from harness.core.attack import AttackTask
from harness.core.errors import InputError, ModelError, describe
from harness.core.losses import predicted
from harness.core.outputs import output_kind, raw_scores
from harness.core.target import Target
from harness.core.threat import Threat
from harness.data.splits import shuffled
from harness.records.manifest import Diagnosis
from harness.records.schema import RESERVED_SIGNALS

DRAWS = 16
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Contact:
    """What a first pass shows: enough to refuse a mismatch before any training."""

    target: Target
    outputs: int
    signals: tuple[str, ...]


def first_contact(adapter: ModelAdapter, images: Tensor, batch_size: int | None) -> Contact:
    """Freeze the adapter on the images' device, and find how to feed it and read it."""
    adapter.to(images.device).eval().requires_grad_(False)
    tensors = [*adapter.parameters(), *adapter.buffers()]
    dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
    target = Target(adapter, batch_size or _default_batch_size(images), dtype)
    if dtype.itemsize < 4:  # half precision must not decide a verdict
        try:
            adapter.float()(images[:1].clone())
            target.dtype = torch.float32
        except RuntimeError:  # it casts its own input
            adapter.to(dtype)
    try:
        logits = target.logits(images)
    except (InputError, ModelError):
        raise
    except Exception as error:
        raise ModelError(
            f"forward failed on images of shape {tuple(images.shape)} ({describe(error)[:300]}). "
            "It must take N×C×H×W floats in [0, 1]."
        ) from error
    few = images[: target.batch_size]
    scores = raw_scores(adapter(few.to(target.dtype, copy=True)), len(few))
    # A lone logit may lie in [0, 1] on a few images, but not on extreme ones.
    if scores.shape[1] == 1 and output_kind(scores) == "probabilities":
        extremes = [few[:1] * 0, few[:1] * 0 + 1, few[:1] * 0 - 9, few[:1] * 0 + 9]
        scores = torch.cat(
            [scores, *(raw_scores(adapter(x.to(target.dtype)), 1) for x in extremes)]
        )
    target.output = output_kind(scores.detach())
    signals = tuple(target.predict(images).signals)
    if taken := set(signals) & set(RESERVED_SIGNALS):
        raise ModelError(f"the signal name '{taken.pop()}' is the harness's own. Rename it.")
    return Contact(target, logits.shape[1], signals)


def diagnose(target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Diagnosis:
    """Also makes `target` average its passes, if its outputs turn out to be random."""
    logits = target.logits(images)
    random = any(_differ(logits, target.logits(images), 1e-5) for _ in range(2))
    tolerance = _TOLERANCE if target.dtype.itemsize >= 4 else 0.05
    few = images[:8]
    together = Target(target.adapter, max(target.batch_size, 2), target.dtype, target.output)
    in_halves = torch.cat([together.logits(half) for half in few.chunk(2)])
    batch_dependent = not random and _differ(together.logits(few), in_halves, tolerance)
    predict_differs = not random and _differ(logits, target.predict(images).logits, tolerance)
    target.draws = DRAWS if random else 1

    try:
        gradient = target.differentiate(images, None, labels, keep_nan=True)[2].flatten(1)
    except (RuntimeError, NotImplementedError):  # such as .numpy() or an op with no backward
        target.differentiable = False
        gradient = torch.zeros_like(images).flatten(1)
    finite = logits[logits.isfinite().all(1)]
    spread = (finite.amax(1) - finite.amin(1)).median().item() if len(finite) else 0.0
    return Diagnosis(
        probed=len(images),
        output=target.output,
        logit_spread=min(spread, 1e30),
        random=random,
        batch_dependent=batch_dependent,
        predict_differs=predict_differs,
        zero_gradients=int((gradient == 0).all(1).sum()),
        nan_gradients=int(gradient.isnan().any(1).sum()),
        unbounded_survivors=_unbounded_survivors(target, images, labels, threat),
        flat_signals=_flat_signals(target, images),
    )


def _unbounded_survivors(target: Target, images: Tensor, labels: Tensor, threat: Threat) -> int:
    """With a budget that reaches every image, a sound gradient attack leaves none correct."""
    task = AttackTask(target, images, labels, threat, shuffled(len(images), 0), exhaustive=True)
    diameter = threat.diameter(images)
    *_, proposal = PGD(steps=15).sweep(task, [diameter / 10, diameter])
    return int((predicted(target.logits(proposal.images)) == labels).sum())


def _flat_signals(target: Target, images: Tensor) -> list[str]:
    names = list(target.predict(images[:1]).signals)
    if not names:
        return []
    _, results = target.differentiate_with_signals(images, lambda p: [p.signals[n] for n in names])
    return [name for name, (_, slope) in zip(names, results, strict=True) if not slope.any()]


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape:
        return True
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return bool(((one - other).abs().amax(1) > tolerance * (1 + one.abs().amax(1))).any())


def _default_batch_size(images: Tensor) -> int:
    """A CPU is fastest when a batch's activations fit its cache; a GPU wants large batches."""
    values = math.prod(images.shape[1:])
    return max(8, min(256, 2**19 // values)) if images.is_cpu else max(64, 2**24 // values)
