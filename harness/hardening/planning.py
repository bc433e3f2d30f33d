"""Choosing how to harden a model, from its size, the data and the time.

The constants are our choice, made on validation images. They need only be roughly right, because
the validations of the run notice a learning rate that is too high or an attack that is too weak.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from harness.config.settings import HardenSettings
from harness.core.errors import ModelError, describe
from harness.core.inference.buffers import scratch_buffers
from harness.hardening.adversary import Adversary
from harness.hardening.augmentation import choose_augmentation
from harness.hardening.images import Images
from harness.hardening.losses import RobustLoss
from harness.hardening.recovery import PGD_STEPS
from harness.hardening.trainee import Trainee
from harness.hardening.validation import validation_steps
from harness.records.hardening import Method, Plan
from harness.training.backward import BackwardPass
from harness.training.loop import has_bfloat16

_ATTACK_STEPS: dict[Method, int] = {
    "fast": 1,
    "pgd": PGD_STEPS,
    "trades": PGD_STEPS,
    "certified": 1,
}
_EPOCHS, _QUICK_EPOCHS = 15, 2
_WANTED_UPDATES, _MOST_EPOCHS = 1000, 30
"""A small data set gets more epochs towards this many updates, up to this limit."""
_TIME_LIMIT_EPOCH_FACTOR = 10
"""With a time limit and no `--epochs`, training may last this many times the usual epochs."""
_WEIGHT_DECAY = 0.2
_RAMP, _CERTIFIED_RAMP = 0.2, 0.5
"""The budget rises from 0 over this share of the training."""
_SMALLEST_BATCH, _LARGEST_BATCH, _WANTED_BATCHES = 32, 128, 32
"""The batch size is chosen to give an epoch the wanted number of batches, within these sizes."""
_UPDATE_LENGTH, _USUAL_ROW_NORM, _HIGHEST_LEARNING_RATE = 3, 2, 0.01
"""The rate is `_UPDATE_LENGTH` / √parameters, and more if weight rows exceed the usual norm."""
_USUAL_VALIDATIONS, _STEERED_VALIDATIONS = 10, 20
"""`--max-clean-loss` changes the budget at each validation, so it needs more of them."""
_MOST_VALIDATION_IMAGES = 1000
_LEAST_VALIDATION, _LEAST_VALIDATION_IF_TIME_IS_SHORT = (4, 200), (2, 32)
"""These are the fewest validations and the fewest images: usually, and if the time is too short."""
_VALIDATION_COST = 0.2
"""The validations may take about this share of the passes that training takes."""


def make_plan(
    trainee: Trainee,
    images: Images,
    adversaries: Sequence[Adversary],
    settings: HardenSettings,
    deadline: float | None,
) -> Plan:
    """Return the plan. `deadline` is the `time.time()` by which training should end, if any."""
    count = len(images.training)
    batch_size = min(max(count // _WANTED_BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH, count)
    method: Method = "fast" if settings.method == "auto" else settings.method
    is_certified = method == "certified"
    flip, shift = choose_augmentation(trainee, images, has_time_limit=deadline is not None)
    epochs = _usual_epochs(count // batch_size, settings)

    loss = RobustLoss(trainee, adversaries, method, _ATTACK_STEPS[method], budget_share=1)
    first_batch = images.read(images.training[:batch_size])
    update = partial(backward_pass(trainee, batch_size, settings).with_loss, loss, *first_batch)
    # Interval bounds are differences of large sums, for which bfloat16 is too coarse.
    bfloat16, channels_last = _fastest_precision(trainee, update, may_round=not is_certified)

    seconds, affordable_images = None, math.inf
    if deadline is not None:
        seconds = max(deadline - time.time(), 1)
        affordable_images = seconds / _seconds(trainee, update) * batch_size
        if not (settings.epochs or settings.quick):
            epochs *= _TIME_LIMIT_EPOCH_FACTOR
    validations, validation_images = _validation_size(
        images, settings, loss, epochs, affordable_images
    )
    # Small batches give noisy statistics, and interval bounds need fixed ones.
    has_small_batches = min(batch_size, settings.batch_size or batch_size) < _LARGEST_BATCH
    return Plan(
        method=method,
        attack_steps=_ATTACK_STEPS[method],
        learning_rate=_learning_rate(trainee.parameters),
        weight_decay=_WEIGHT_DECAY,
        ramp=_CERTIFIED_RAMP if is_certified else _RAMP,
        epochs=epochs,
        seconds=seconds,
        batch_size=batch_size,
        validations=validations,
        validation_images=validation_images,
        training_images=count,
        flip=flip,
        shift=shift,
        reweights=method not in ("trades", "certified") and not trainee.has_own_loss,
        freezes_batch_norm=trainee.has_batch_norm and (is_certified or has_small_batches),
        bfloat16=bfloat16,
        channels_last=channels_last,
    )


def backward_pass(trainee: Trainee, batch_size: int, settings: HardenSettings) -> BackwardPass:
    """Return a backward pass that cuts a training batch into parts of at most `--batch-size`."""
    parts = math.ceil(batch_size / (settings.batch_size or batch_size))
    return BackwardPass(trainee.adapter, bfloat16=False, micro_batches=parts)


def _learning_rate(parameters: Sequence[Tensor]) -> float:
    """Return a rate at which an update has about the same length for a model of any size.

    Behind a normalisation layer, weights may be many times as large as usual and mean the same.
    The rate then grows with them.
    """
    norms = [w.detach().flatten(1).norm(dim=1).mean().item() for w in parameters if w.ndim > 1]
    scale = max(1, statistics.median(norms or [0]) / _USUAL_ROW_NORM)
    rate = _UPDATE_LENGTH * scale / math.sqrt(sum(weight.numel() for weight in parameters))
    return float(f"{min(rate, _HIGHEST_LEARNING_RATE):.2g}")


def _validation_size(
    images: Images,
    settings: HardenSettings,
    loss: RobustLoss,
    epochs: int,
    affordable_images: float,
) -> tuple[int, int]:
    """Return the number of validations and of their images, so that they cost little.

    `affordable_images` is the number of images that training could see within the time limit.

    Say that training sees 110,000 images with one step each. Validating an image costs as much as
    training on 11, so a fifth of the cost pays for 2,000, or 10 validations of 200 images.
    """
    # Both the current and the averaged weights meet training's attack and the stronger one.
    steps = loss.attack_steps
    relative_cost = 2 * (steps + validation_steps(steps)) / (steps + 1)
    trained_images = min(len(images.training) * epochs, affordable_images)
    affordable = _VALIDATION_COST * trained_images / relative_cost
    count = min(len(images.validation), _MOST_VALIDATION_IMAGES)
    wanted, (fewest, fewest_images) = _USUAL_VALIDATIONS, _LEAST_VALIDATION
    if settings.max_clean_loss is not None:  # That limit needs all the precision there is.
        wanted, fewest, fewest_images = _STEERED_VALIDATIONS, _STEERED_VALIDATIONS, count
    if fewest * min(count, fewest_images) * relative_cost > _VALIDATION_COST * affordable_images:
        fewest, fewest_images = _LEAST_VALIDATION_IF_TIME_IS_SHORT
    count = min(count, max(int(affordable / wanted), fewest_images))
    return min(wanted, max(int(affordable / count), fewest)), count


def _usual_epochs(updates_per_epoch: int, settings: HardenSettings) -> int:
    if settings.epochs or settings.quick:
        return settings.epochs or _QUICK_EPOCHS
    wanted = math.ceil(_WANTED_UPDATES / updates_per_epoch)
    return min(max(_EPOCHS, wanted), _MOST_EPOCHS)


def _fastest_precision(
    trainee: Trainee, update: Callable[[], Tensor], *, may_round: bool
) -> tuple[bool, bool]:
    """Return whether the model can train in bfloat16, and with its channels last in memory."""
    precisions = [True, False] if may_round and has_bfloat16(trainee.device) else [False]
    *faster, _ = [(bfloat16, last) for bfloat16 in precisions for last in (True, False)]
    for bfloat16, channels_last in faster:
        trainee.use_precision(bfloat16=bfloat16, channels_last=channels_last)
        with suppress(Exception), scratch_buffers(trainee.adapter):
            if update().isfinite():
                return bfloat16, channels_last
    trainee.use_precision(bfloat16=False, channels_last=False)
    try:
        with scratch_buffers(trainee.adapter):
            update()
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"a step of training raised {describe(error)}") from error
    return False, False


def _seconds(trainee: Trainee, update: Callable[[], Tensor]) -> float:
    started = time.perf_counter()
    with scratch_buffers(trainee.adapter):
        update().item()  # Reading the value waits for a GPU.
    return time.perf_counter() - started
