"""The first passes through a model that has several units in an image.

The probe is far shorter than a classifier's, because these models are slow. A classifier that is
random or hides its gradients gets other attacks. The other tasks have none, so they refuse it.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.bpda.straight_through import bpda_calls
from harness.core.errors import InputError, ModelError, describe
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.pass_counts import Tally
from harness.core.inference.repeatability import (
    differing_rows,
    jitter_tolerance,
    rounding_tolerance,
)
from harness.core.outputs import OutputKind
from harness.core.task import Task
from harness.records.manifest import Diagnosis

_BYTES_IN_A_BATCH = {"cpu": 2**29, "cuda": 2**33}
"""A batch may keep this much for its backward pass. The values are our choice: a CPU cannot recover
from running out of memory, and gains nothing from a larger batch."""
_LARGEST_BATCH = 64


def freeze(
    adapter: ModelAdapter, task: Task, images: Tensor, batch_size: int | None
) -> FrozenModel:
    """Freeze a model of whole images on their device, with a batch size that fits in memory."""
    adapter.to(images.device).eval().requires_grad_(False)
    dtype = next((p.dtype for p in adapter.parameters() if p.is_floating_point()), torch.float32)
    if dtype.itemsize < 4:  # Rounding in half precision must not decide a verdict.
        adapter._low_precision, dtype = str(dtype).removeprefix("torch."), torch.float32
        adapter.float()
    model = FrozenModel(adapter, 1, dtype, task=task)
    try:
        kept_bytes = _bytes_kept_for_backward(model, images[:1])
    except (InputError, ModelError):
        raise
    except Exception as error:
        raise ModelError(
            f"forward failed on an image of shape {tuple(images.shape[1:])} "
            f"({describe(error)[:300]}). It must take N×C×H×W floats in [0, 1]. If it takes one "
            "size only, give --image-size and --resize stretch."
        ) from error
    allowed = _BYTES_IN_A_BATCH.get(images.device.type, _BYTES_IN_A_BATCH["cpu"])
    model.batch_size = batch_size or max(1, min(allowed // max(kept_bytes, 1), _LARGEST_BATCH))
    if model.batch_size > 1:
        try:
            model.logits(images[:1].repeat(2, 1, 1, 1))
        except Exception:  # The model takes one image at a time.
            model.batch_size = 1
    return model


def _bytes_kept_for_backward(model: FrozenModel, image: Tensor) -> int:
    """Measure a pass, since a model may enlarge its images to any size inside."""
    sizes = []

    def measure(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes * tensor.requires_grad)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(measure, lambda kept: kept):
        model._logits(image.clone().requires_grad_())
    return sum(sizes)


def discover_output_kind(model: FrozenModel, images: Tensor, outputs: Tensor) -> OutputKind:
    """Tell logits from probabilities, given the outputs for the first image."""
    if model.task.output_kind(outputs) == "logits":
        return "logits"
    # Logits may pass for probabilities on a few images, but not on extreme ones too.
    parts = [model.logits(images)]
    for level in (0, 1, -9, 9):
        with suppress(AssertionError, ValueError):  # The model may check its input's range.
            parts.append(model.logits(images[:1] * 0 + level))
    return model.task.output_kind(torch.cat(parts))


def diagnose(
    model: FrozenModel, images: Tensor, truth: Tensor, *, random: bool, is_attacked: bool
) -> Diagnosis:
    """Probe the model. `random` says that a run has already found its answers to vary."""
    first = model.scores_in_brief(images)
    again = model.scores_in_brief(images)
    if random or differing_rows(first, again, jitter_tolerance(model)).any():
        raise ModelError(
            "its answers vary from pass to pass, and random models are attacked only as "
            "classifiers. Look for dropout or noise in eval mode."
        )
    is_batch_dependent = model.batch_size > 1 and bool(
        differing_rows(
            first, replace(model, batch_size=1).scores_in_brief(images), rounding_tolerance(model)
        ).any()
    )
    with bpda_calls() as straight_through:
        outputs, losses, gradient = model.differentiate(images, None, truth, keep_nan=True)
    gradient = gradient.flatten(1)[model.task.expects_gradient(losses)]
    zero, nan = int((gradient == 0).all(1).sum()), int(gradient.isnan().any(1).sum())
    if is_attacked and 2 * (zero + nan) > len(gradient):
        raise ModelError(
            f"its gradient is {'zero' if zero >= nan else 'NaN'}, so any attack would leave it "
            "looking robust, and only classifiers are attacked without gradients. Look for "
            "no_grad, detach or rounding in forward, and wrap such a step in harness.bpda."
        )
    if is_attacked:
        _require_gradients_where_saturated(model, images[model.task.saturated(outputs) != 0])
    return Diagnosis(
        probed=len(images),
        output=model.output,
        logit_spread=0,
        random=False,
        batch_dependent=is_batch_dependent,
        predict_differs=False,
        zero_gradients=zero,
        nan_gradients=nan,
        unbounded_survivors=0,
        flat_signals=[],
        stand_in=model.adapter.model_traits.stand_in,
        uses_bpda=bool(straight_through),
    )


def _require_gradients_where_saturated(model: FrozenModel, images: Tensor) -> None:
    if not len(images):
        return
    uncounted = replace(model, tally=Tally())
    if not uncounted.differentiate(images, model.task.saturated)[2].flatten(1).any(1).all():
        raise ModelError(
            "some of its probabilities are exactly 0 or 1 and have no gradient, so its most "
            "confident answers would look robust. Return the logits, or for a detector compute the "
            "scores in float64."
        )
