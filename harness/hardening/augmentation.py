"""Choosing the changes to training images that keep their classes."""

from functools import partial

import torch
from torch import Tensor

from harness.core.info import Recipe
from harness.core.losses import predicted
from harness.hardening.images import Images
from harness.hardening.trainee import Trainee
from harness.runtime.environment import seed_everything
from harness.training.augment import augment

# These constants are our choice.
_TRIAL_IMAGES, _TRIAL_IMAGES_UNDER_A_TIME_LIMIT = 500, 100
"""Augmentations are tried on this many images, without and with a time limit."""
_LEAST_IMAGES_OF_A_CLASS = 5
"""A class with fewer correct images in the trial cannot rule an augmentation out."""
_WEIGHTS_PER_IMAGE = 10
"""Images are shifted only for a model with more weights per image than this, which may overfit."""
_SIDE_PER_SHIFT = 12
"""The largest shift is the shorter side divided by this number."""


def choose_augmentation(
    trainee: Trainee, images: Images, *, has_time_limit: bool
) -> tuple[bool, int]:
    """Return whether to mirror the training images, and by how many pixels to shift them.

    A mirrored cat is a cat, but a mirrored digit or arrow has another meaning or none. The original
    model shows which is the case.
    """
    weights = sum(weight.numel() for weight in trainee.parameters)
    shift = max(1, min(images.split.shape[1:]) // _SIDE_PER_SHIFT)
    may_overfit = weights > _WEIGHTS_PER_IMAGE * len(images.training)
    changes = [partial(Tensor.flip, dims=[3]), partial(augment, recipe=Recipe(shift=shift))]
    seed_everything(0)
    trial_images = _TRIAL_IMAGES_UNDER_A_TIME_LIMIT if has_time_limit else _TRIAL_IMAGES
    model, known, kept = trainee.eval_model, [], []
    for batch, labels in images.batches(images.training[:trial_images], model.batch_size):
        is_known = predicted(model.logits(batch)) == labels
        known.append(labels[is_known])
        kept.append(
            torch.stack([predicted(model.logits(f(batch))) == labels for f in changes])[:, is_known]
        )
    may_flip, may_shift = (_keeps_classes(torch.cat(known), row) for row in torch.cat(kept, 1))
    return may_flip, shift if may_shift and may_overfit else 0


def _keeps_classes(labels: Tensor, is_kept: Tensor) -> bool:
    """Return whether most images that the model knows, of every class, survive some change."""
    counts = labels.bincount(minlength=1)
    is_lost = 2 * labels[is_kept].bincount(minlength=len(counts)) < counts
    is_judged = counts >= _LEAST_IMAGES_OF_A_CLASS
    return bool(2 * is_kept.sum() > len(labels) and not is_lost[is_judged].any())
