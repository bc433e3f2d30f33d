"""A sample of what a model computes, by which a later run can tell that it has changed.

A hash of source files misses a changed tensor, setting or wrapped object, but the outputs show it.
The sample includes perturbed images, because attacks query the model there.
"""

import numpy as np
import torch
from torch import Tensor

from harness.core.inference.frozen_model import FrozenModel
from harness.core.tensors import per_image
from harness.loading.loaded_model import LoadedModel
from harness.loading.probe.masking import bisect_to_boundary
from harness.records.replay import ReplayData
from harness.runtime.environment import seed_everything

# These values are our choice. More points would notice more changes, and cost passes in every run.
_IMAGES = 16
_NOISE_SIZES = (0.02, 0.1, 0.3)
_BLENDS = (0.3, 0.45, 0.7)
_STEP_SIZES = (0.01, 0.05, 0.2)
_DIRECTIONS = 8
_HALVINGS = 10


def sample_outputs(loaded: LoadedModel) -> ReplayData:
    """Return the model's logits, signals and gradients at fixed points."""
    with loaded.model.judging():
        return _sample(loaded) if loaded.scoring.has_one_class else _small_sample(loaded)


def _small_sample(loaded: LoadedModel) -> ReplayData:
    """Sample a model that may take seconds for a pass, at one image with and without noise."""
    image = loaded.probe_images()[0][:1]
    noisy = image + _NOISE_SIZES[0] * _fixed_noise(image, 1).sign()
    scores = loaded.model.scores_in_brief(torch.cat([image, noisy]).clamp(0, 1))
    return {"logits": scores.cpu().numpy()}


def _sample(loaded: LoadedModel) -> ReplayData:
    model = loaded.model
    images, labels = (part[:_IMAGES] for part in loaded.labelled_probe_images())
    noise = _fixed_noise(images, len(images)).sign()
    points = [images, *(images + size * noise for size in _NOISE_SIZES)]
    points += [images.lerp(images.roll(1, 0), share) for share in _BLENDS]
    seed_everything(0)
    evidence = {}
    if loaded.diagnosis.is_black_box and loaded.diagnosis.coarse:
        # A small change in the model seldom changes a label, but it moves the decision boundary.
        logits = model.logits(images)
        ends = images.roll(1, 0)
        positions, _, _ = bisect_to_boundary(model, images, ends, logits, logits, _HALVINGS)
        evidence["boundaries"] = positions.cpu().numpy()[None]
    if not (loaded.diagnosis.gradient_error or loaded.diagnosis.is_black_box):
        # Slight noise breaks the ties of max pooling, which rounding would otherwise decide.
        start = images.lerp(_fixed_noise(images, len(images)).sigmoid(), 0.01)
        gradient = model.gradient(start, labels)
        evidence["gradients"] = sketch(torch.cat([gradient, *_signal_gradients(model, start)]))
        typical = per_image(gradient.abs().mean((1, 2, 3)).clamp_min(1e-30))
        points += [images + size * (gradient / typical).tanh() for size in _STEP_SIZES]
    prediction = model.predict(torch.cat(points).clamp(0, 1))
    evidence["logits"] = prediction.logits.cpu().numpy()
    for name, values in prediction.signals.items():
        evidence[f"signal {name}"] = values.cpu().numpy()[None]
    return evidence


def sketch(images: Tensor) -> np.ndarray:
    """Project each image onto a few fixed random directions, which roughly preserves distances."""
    directions = _fixed_noise(images, _DIRECTIONS).flatten(1)
    return (images.flatten(1).cpu().double() @ directions.cpu().double().T).numpy()


def _signal_gradients(model: FrozenModel, images: Tensor) -> list[Tensor]:
    if not model.signals:
        return []
    _, results = model.differentiate_with_signals(images, lambda out: [*out.signals.values()])
    return [gradient for _, gradient in results]


def _fixed_noise(like: Tensor, count: int) -> Tensor:
    """Return Gaussian noise that is the same on every device and in every release of NumPy."""
    noise = np.random.RandomState(0).standard_normal((count, *like.shape[1:]))
    return torch.from_numpy(noise).to(like)
