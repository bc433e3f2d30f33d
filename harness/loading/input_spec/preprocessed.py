"""A wrapper that adds scaling, normalisation and channel order to a model that lacks them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter, Prediction, resize
from harness.core.errors import InputError
from harness.core.info import DatasetInfo, Framing, ModelTraits


class Preprocessed(ModelAdapter):
    """An adapter that preprocesses the images, and passes every call on to an inner adapter."""

    _is_wrapper = True
    _inner: ModelAdapter

    def __init__(
        self,
        dataset: DatasetInfo,
        inner: ModelAdapter,
        mean: Sequence[float],
        std: Sequence[float],
        size: tuple[int, int] | None,
        is_bgr: bool = False,
    ) -> None:
        super().__init__(dataset)
        self._inner = inner
        self.size = size
        self.description = ""
        self.has_answered = False
        self.is_bgr = is_bgr
        self.mean: Tensor = torch.nn.Buffer(torch.tensor(mean).view(-1, 1, 1))
        self.std: Tensor = torch.nn.Buffer(torch.tensor(std).view(-1, 1, 1))
        # The state's hash is the model's identity, and the size is part of that.
        self.register_buffer("scaled_to", torch.tensor(size) if size else None)

    # The inner adapter's attributes are read each time, since it may set them at its first call.
    @property
    def model_traits(self) -> ModelTraits:
        traits = self._inner.model_traits
        steps = filter(None, [self.description, traits.preprocessing])
        return replace(traits, preprocessing="; ".join(steps))

    @model_traits.setter
    def model_traits(self, traits: ModelTraits) -> None:
        inner_steps = self._inner.model_traits.preprocessing
        self._inner.model_traits = replace(traits, preprocessing=inner_steps)

    @property
    def class_names(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._inner.class_names

    @property
    def framing(self) -> Framing | None:  # type: ignore[override]
        return self._inner.framing

    @property
    def _logits_path(self) -> str | None:
        return self._inner._logits_path

    @_logits_path.setter
    def _logits_path(self, path: str | None) -> None:
        self._inner._logits_path = path

    def forward(self, images: Tensor) -> Any:
        inputs = self.preprocess(images)
        try:
            output = self._inner(inputs)
        except Exception as error:
            was_widened = inputs.shape[1] > images.shape[1]
            if was_widened and not self.has_answered and self._accepts(inputs[:, :1]):
                raise InputError(
                    "--mean or --std has 3 values, but the model and the images of "
                    f"{self.dataset.name} have one channel. Give one value."
                ) from error
            raise
        self.has_answered = True
        return output

    def predict(self, images: Tensor) -> Prediction:
        return self._inner.predict(self.preprocess(images))

    def fit_detector(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._inner.fit_detector(_PreprocessedBatches(self, batches))

    def reconstruct(self, images: Tensor) -> Tensor | None:
        drawn = self._inner.reconstruct(self.preprocess(images))
        return None if drawn is None else (self._reorder(drawn) * self.std + self.mean).clamp(0, 1)

    def attack_loss(self, images: Tensor, labels: Tensor) -> Tensor | None:
        return self._inner.attack_loss(self.preprocess(images), labels)

    def training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return self._inner.training_loss(self.preprocess(images), labels)

    def preprocess(self, images: Tensor) -> Tensor:
        """Return the inner model's input. Three means broadcast a grey image to three channels."""
        scaled = resize(images, self.size) if self.size else images
        return self._reorder((scaled - self.mean) / self.std)

    def _reorder(self, images: Tensor) -> Tensor:
        """Convert from RGB to the model's channel order, or back."""
        return images.flip(1) if self.is_bgr else images

    def _accepts(self, inputs: Tensor) -> bool:
        try:
            self._inner(inputs)
        except Exception:
            return False
        return True


class _PreprocessedBatches:
    """Preprocessed batches that, unlike a generator, can be iterated more than once."""

    def __init__(self, model: Preprocessed, batches: Any) -> None:
        self.model, self.batches = model, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Any:
        return ((self.model.preprocess(images), labels) for images, labels in self.batches)
