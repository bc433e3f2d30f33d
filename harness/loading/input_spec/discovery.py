"""Finding out which precision, channels and batches a model takes, and its outputs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter, expected_classes, fits_a_detector
from harness.core.errors import InputError, ModelError, describe, short_list
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.pass_counts import QueryCap
from harness.core.inference.repeatability import differing_rows, is_random, rounding_tolerance
from harness.core.outputs import (
    OutputKind,
    likeliest_logits_path,
    output_kind,
    output_shapes,
    score_candidates,
)
from harness.loading.quantised.recognising import attach_float_model, detect_quantisation
from harness.models.declarations import DeclaredNames, task_of_outputs, unsupported_task
from harness.records.schema import RESERVED_SIGNALS

_COMMON_BATCH_SIZES = (256, 128, 100, 64, 50, 32, 16, 10, 8, 4, 2, 1)
"""Our guesses at the batch size of a model that takes only one, as exported models often do."""
_MOST_VALUES_IN_A_BATCH = 2**24
"""Our bound on the pixel values of a batch, which is 64 MiB in float32."""
_MOST_VALUES_ON_A_CPU = 2**19
"""Our smaller bound for a CPU, which is fastest when the activations of a batch fit its cache."""


@dataclass(frozen=True)
class ModelInterface:
    """What a few passes show of a model, which is enough to refuse a mismatch before training."""

    model: FrozenModel
    output_count: int
    notes: tuple[str, ...]


def discover_interface(
    name: str,
    adapter: ModelAdapter,
    images: Tensor,
    batch_size: int | None,
    cap: QueryCap | None = None,
) -> ModelInterface:
    """Freeze the adapter on the images' device, and find out how to call it and read it."""
    quantisation = detect_quantisation(name, adapter, images.device)
    adapter.to(images.device).eval().requires_grad_(False)
    is_dynamic = quantisation and quantisation.is_dynamic
    size = 1 if is_dynamic else batch_size or _default_batch_size(images)
    usual = FrozenModel(adapter, size, _settle_precision(name, adapter, images), query_cap=cap)
    model = _working_form(name, usual, images, batch_size)
    notes = [*_choose_output(name, model, images), *_describe_form(name, model)]
    model.columns = model.scores(images[:2]).shape[1]
    output_count = max(model.columns, 2)  # A single score stands for two classes.
    notes += _drop_stale_names(name, adapter, output_count)
    model.is_fitted = not fits_a_detector(adapter)
    discover_signals(model, images)
    if quantisation:
        attach_float_model(model, images, quantisation)
    return ModelInterface(model, output_count, tuple(notes))


def discover_signals(model: FrozenModel, images: Tensor) -> None:
    model.signals = None
    model.signals = tuple(model.predict(images).signals)
    if taken := set(model.signals) & set(RESERVED_SIGNALS):
        raise ModelError(f"the signal name '{taken.pop()}' is the harness's own. Rename it.")


def discover_output_kind(model: FrozenModel, images: Tensor) -> OutputKind:
    """Tell logits from probabilities. Train the model first, as a lone logit may start at zero."""
    scores = model.scores(images)
    if output_kind(scores) == "logits":
        return "logits"
    # Logits may pass for probabilities on a few images, but not on extreme ones too.
    extremes = torch.cat([images[:1] * 0 + level for level in (0, 1, -9, 9)])
    if scores.shape[1] == 1 and model.adapter.model_traits.offers == "gradients":
        with suppress(AssertionError, ValueError):  # The model may check its input's range.
            scores = torch.cat([scores, model.scores(extremes[2:])])
    return output_kind(torch.cat([scores, model.scores(extremes[:2])]))


def _settle_precision(name: str, adapter: ModelAdapter, images: Tensor) -> torch.dtype:
    """Return the dtype of the model's input, after widening half precision if the model allows."""
    tensors = [*adapter.parameters(), *adapter.buffers()]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if narrow := [dtype for dtype in dtypes if dtype.itemsize < 4]:
        adapter._low_precision = str(narrow[0]).removeprefix("torch.")
    dtype = dtypes[0] if dtypes else torch.float32
    if dtype.itemsize >= 4:
        return dtype
    try:  # Rounding in half precision must not decide a verdict.
        _working_form(name, FrozenModel(adapter.float()), images[:2], None)
    except ModelError:  # The model casts its own input.
        adapter.to(dtype)
        return dtype
    return torch.float32


def _working_form(
    name: str, usual: FrozenModel, images: Tensor, batch_size: int | None
) -> FrozenModel:
    """Return the first way of calling the model that works, or raise the error of the usual way."""
    errors: list[Exception] = []
    for model in _forms(usual, images, batch_size):
        try:
            _check_batching(model, images)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
            if isinstance(error, ModelError):
                _require_classifier(name, _output_if_any(model, images))
        else:
            return model
    if isinstance(errors[0], ModelError):
        raise errors[0]
    raise ModelError(
        f"forward failed on images of shape {tuple(images.shape)} ({describe(errors[0])[:300]}). "
        "It must take N×C×H×W floats in [0, 1]. If it takes one batch size only, give that as "
        "--batch-size."
    ) from errors[0]


def _output_if_any(model: FrozenModel, images: Tensor) -> Any:
    """Return the model's whole output, but spare a black box, whose queries may cost money."""
    if model.adapter.model_traits.offers == "gradients":
        with suppress(Exception):
            return model.raw_output(images)[0]
    return None


def _require_classifier(name: str, output: Any) -> None:
    if task := task_of_outputs(output_shapes(output)):
        raise unsupported_task(name, task)


def _drop_stale_names(name: str, adapter: ModelAdapter, outputs: int) -> Iterator[str]:
    names = adapter.class_names
    if isinstance(names, DeclaredNames) and len(names) != outputs:
        owner: Any = adapter._inner if adapter._is_wrapper else adapter
        owner.class_names = None
        yield f"{name} lists {len(names)} classes but has {outputs} outputs, so the list is unused."


def _forms(usual: FrozenModel, images: Tensor, batch_size: int | None) -> Iterator[FrozenModel]:
    """Yield the ways of calling a model: with free batch sizes first, then with fixed ones."""
    channel_choices = (None, 3) if images.shape[1] == 1 else (None,)
    for channels in channel_choices:
        for smallest in (1, 2):
            yield replace(usual, channels=channels, smallest_batch=smallest)
    largest = _MOST_VALUES_IN_A_BATCH // images[0].numel()
    affordable = [size for size in _COMMON_BATCH_SIZES if size <= largest]
    for channels in channel_choices:
        for size in dict.fromkeys(filter(None, [batch_size, *affordable])):
            yield replace(usual, channels=channels, batch_size=size, smallest_batch=size)


def _check_batching(model: FrozenModel, images: Tensor) -> None:
    """Raise unless batches of several sizes give each image its own scores."""
    scores = model.scores(images)
    if any(model.scores(images[:size]).shape[1] != scores.shape[1] for size in (1, 3)):
        raise ModelError("the number of its scores changes with the batch. Return N × classes.")
    if model.smallest_batch == 1:
        # Some models get a lone image wrong without an error, as by squeezing before a softmax.
        alone, doubled = model.scores(images[:1]), model.scores(images[:1].repeat(2, 1, 1, 1))
        if _clearly_differ(model, alone, doubled[:1], images):
            raise ModelError("it gives other scores for an image alone than in a batch.")
    elif model.smallest_batch == model.batch_size:
        # A transposed output has the right shape at the one size that equals its classes.
        batch = images[torch.arange(model.batch_size) % len(images)]
        if _clearly_differ(model, model.scores(batch).flip(0), model.scores(batch.flip(0)), batch):
            raise ModelError("its rows of scores do not follow its images. Return N × classes.")


def _clearly_differ(model: FrozenModel, one: Tensor, other: Tensor, images: Tensor) -> bool:
    """Return whether the scores differ by more than rounding, though the model is not random."""
    return bool(differing_rows(one, other, rounding_tolerance(model)).any()) and not is_random(
        model, images
    )


def _choose_output(name: str, model: FrozenModel, images: Tensor) -> Iterator[str]:
    """Choose the logits among several outputs, and yield a note if the choice is in doubt."""
    adapter = model.adapter
    output, count = model.raw_output(images)
    if adapter._logits_path is not None or isinstance(output, Tensor):
        return
    _require_classifier(name, output)
    found, classes = score_candidates(output, count), expected_classes(adapter)
    widths = {part.numel() // count for part in found.values()}
    if isinstance(adapter.class_names, DeclaredNames) and adapter.dataset.classes in widths:
        # The declared class names may belong to a head that fine-tuning has replaced.
        classes = adapter.dataset.classes
    chosen = adapter._logits_path = likeliest_logits_path(found, count, classes)
    if (others := [other for other in found if other != chosen]) and chosen != "logits":
        yield (
            f"{name} returns several outputs, and '{chosen}' was taken for its logits. To take "
            f"another ({short_list(others)}), pass --logits {name}={others[0]}."
        )


def _describe_form(name: str, model: FrozenModel) -> Iterator[str]:
    if model.smallest_batch == model.batch_size > 2:
        yield f"{name} takes batches of {model.batch_size} only, so shorter ones are padded."
    if model.channels:
        yield (
            f"{name} takes three channels, so the grey images are repeated. The attacker changes "
            "the one grey channel; with --channels 3 it changes each of the three."
        )


def _default_batch_size(images: Tensor) -> int:
    values = images[0].numel()
    if images.is_cpu:
        return max(8, min(256, _MOST_VALUES_ON_A_CPU // values))
    return max(64, _MOST_VALUES_IN_A_BATCH // values)
