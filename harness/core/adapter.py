"""The contract between a model and the harness."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from harness.core.errors import NotCovered
from harness.core.info import DatasetInfo, Framing, ModelTraits, Recipe
from harness.core.input_spec import InputSpec
from harness.core.outputs import as_logits, raw_scores


@dataclass(frozen=True)
class Prediction:
    """What one pass of a model gives for N images."""

    logits: Tensor
    """The logits, as N × classes."""
    signals: Mapping[str, Tensor] = field(default_factory=dict)
    """Detection signals by name, each with N values. A higher value is more suspicious."""


class ModelAdapter(nn.Module):
    """A classifier that takes N×C×H×W images in [0, 1], and returns N × classes logits.

    Only `forward` is required. Any normalisation belongs inside it, so that budgets stay in pixel
    units.

        class Mine(harness.ModelAdapter):
            def __init__(self, dataset):
                super().__init__(dataset)
                self.layer = torch.nn.Linear(math.prod(dataset.shape), dataset.classes)

            def forward(self, images):
                return self.layer(images.flatten(1))

    Args:
        dataset: A description of the data, which is kept as `self.dataset`.
    """

    class_names: Sequence[str] | None = None
    """The name of each output. Class folders and named labels are matched against these names."""
    framing: Framing | None = None
    """How image files are resized and cropped for this model, before any attack."""
    model_traits: ModelTraits = ModelTraits()
    """Whether the model offers gradients, scores or labels, and what the report says of it."""
    _logits_path: str | None = None
    """The path of the logits among several outputs, such as "heads.main". The harness sets it."""
    _network_name = ""
    """The child that is the user's own architecture, or "" if the whole adapter is."""
    _is_wrapper = False
    """Whether this adapter only passes each call on to the adapter `_inner`."""
    _low_precision: str | None = None
    """A float type below 32 bits that the model came with, even if it is run in float32 here."""
    _declared = InputSpec()
    """The input spec that the model's file declares. The harness applies it, unless overruled."""
    _votes = 0
    """If above 0, the judge takes the majority of this many calls of `predict`."""

    def __init__(self, dataset: DatasetInfo) -> None:
        super().__init__()
        self.dataset = dataset

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of these images. Gradient attacks differentiate this method."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(images)")

    def predict(self, images: Tensor) -> Prediction:
        """Return the logits and the detection signals from one pass.

        Define this to give the model a detector. Every call must return the same signals, and the
        logits of `forward`. The attack `adaptive` also attacks those signals that have gradients.
        """
        return Prediction(self(images))

    def fit_detector(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit what `predict` needs for its signals, after training and with the weights fixed.

        Args:
            batches: Pairs of training images and their labels. They may be read more than once.
        """

    def reconstruct(self, images: Tensor) -> Tensor | None:
        """Return the model's reconstruction of each image in [0, 1], for the gallery, or None."""
        return None

    def attack_loss(self, images: Tensor, labels: Tensor) -> Tensor | None:
        """Return a loss for each image for `fgsm` and `pgd` to raise, or None for cross-entropy."""
        return None

    def recipe(self) -> Recipe | None:
        """Return how to train this model, or None if it is trained already."""
        return None

    def start_training(self, images: int) -> None:
        """Prepare for training. The harness calls this once, before the first update.

        Args:
            images: The number of images in the training set.
        """

    def training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of a training batch. The default is cross-entropy."""
        return nn.functional.cross_entropy(logits_of(self, images), labels)

    def _serve_as_copy(self) -> None:
        """Let a copy, which never judges, take a faster way to the same scores if it has one."""

    def _keep_to_torch(self) -> None:
        """Make a copy's `forward` run in torch alone for the export, or raise `NotCovered`."""
        if self._is_wrapper:
            cast(ModelAdapter, self._inner)._keep_to_torch()
        elif self.model_traits.offers != "gradients":
            raise NotCovered(f"it offers only its {self.model_traits.offers}, and no graph")


def defines(adapter: ModelAdapter, member: str) -> bool:
    """Return whether the adapter, or the one that it wraps, overrides an optional method."""
    owner = adapter._inner if adapter._is_wrapper else adapter
    return getattr(type(owner), member) is not getattr(ModelAdapter, member)


def fits_a_detector(adapter: ModelAdapter) -> bool:
    return defines(adapter, "fit_detector")


def scores_in(model: nn.Module, output: Any, count: int) -> Tensor:
    """Return the class scores in what this model has returned for `count` images."""
    return raw_scores(output, count, getattr(model, "_logits_path", None), expected_classes(model))


def expected_classes(model: nn.Module) -> int | None:
    """Return the number of the model's class names, or else of the data's classes, if known."""
    names = getattr(model, "class_names", None)
    if names is not None:
        return len(names)
    return getattr(getattr(model, "dataset", None), "classes", None)


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """Return the logits of one pass, with gradients, whatever form the model's output has."""
    return as_logits(scores_in(model, model(images), len(images)))


class Normalize(nn.Module):
    """A module that resizes images where needed, subtracts a mean and divides by a deviation.

    Args:
        mean: The mean of each channel, in pixel units.
        std: The standard deviation of each channel, in pixel units.
        size: The height and the width that the network takes.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (resize(images, self.size) - self.mean) / self.std

    def invert(self, normalized: Tensor) -> Tensor:
        """Return normalised images to pixel units. The resize is not undone."""
        return normalized * self.std + self.mean


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize images to (H, W), bilinearly and with antialiasing. Gradients pass through."""
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    return nn.functional.interpolate(images, tuple(size), mode="bilinear", antialias=True)
