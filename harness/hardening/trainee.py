"""The model while it is hardened: its modes, its precision and its weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from harness.core.adapter import ModelAdapter, defines
from harness.core.inference.buffers import scratch_buffers
from harness.loading.input_spec.discovery import discover_output_kind
from harness.loading.loaded_model import LoadedModel

Weights = dict[str, Tensor]
_CHANNELS = 3
"""A frozen parameter with at most this many values is taken for a normalisation constant."""


class Trainee:
    """A loaded model that is made trainable. It is the run's private copy, and is changed in place.

    Attacks see the model in eval mode, so that batch normalisation does not learn from their
    search. Only the passes that give an update run in training mode.
    """

    def __init__(self, loaded: LoadedModel, training_images: int) -> None:
        self.adapter: ModelAdapter = loaded.built.adapter
        self.device = loaded.device
        self.bfloat16 = False
        self.freezes_batch_norm = False
        self.eval_model = replace(loaded.model, draws=1)
        """The adapter as attacks call it. A `FrozenModel` copies no weights, so it sees updates."""
        trainable = set(loaded.weights.trainable)
        self.parameters = [
            weight.requires_grad_()
            for weight in self.adapter.parameters()
            if weight.is_floating_point() and (weight in trainable or weight.numel() > _CHANNELS)
        ]
        # Batch normalisation must see a whole batch, unless the model takes only one batch size.
        takes_one_size = self.eval_model.smallest_batch == self.eval_model.batch_size
        self._train_model = replace(
            self.eval_model,
            batch_size=self.eval_model.batch_size if takes_one_size else training_images,
        )
        # Some models end in a softmax only in eval mode.
        with scratch_buffers(self.adapter.train()):
            self._train_model.output = discover_output_kind(
                self._train_model, loaded.probe_images()[0]
            )
        self.adapter.eval()
        self.unwrapped.start_training(training_images)

    @property
    def unwrapped(self) -> ModelAdapter:
        """The adapter without any preprocessing that the harness has put around it."""
        inner = self.adapter._inner if self.adapter._is_wrapper else self.adapter
        assert isinstance(inner, ModelAdapter)
        return inner

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, _BatchNorm) for layer in self.adapter.modules())

    def use_precision(self, *, bfloat16: bool, channels_last: bool) -> None:
        """Choose how training computes. Validation is always in full precision."""
        self.bfloat16 = bfloat16
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for weight in self.parameters:
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=layout)

    def attacked_logits(self, images: Tensor) -> Tensor:
        """Return the logits in eval mode, for the attack that training uses."""
        with self._autocast():
            return self.eval_model._logits_with_graph(images)

    def training_logits(self, images: Tensor) -> Tensor:
        return self._in_training_mode(lambda: self._train_model._logits_with_graph(images))

    def training_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the model's own mean loss if it defines one, and otherwise cross-entropy."""
        if not self.has_own_loss:
            return nn.functional.cross_entropy(self.training_logits(images), labels)
        return self._in_training_mode(
            lambda: self._train_model._call(self.adapter.training_loss, images, labels)
        )

    @property
    def has_own_loss(self) -> bool:
        return defines(self.adapter, "training_loss")

    def copy_weights(self) -> Weights:
        return {key: value.clone() for key, value in self.adapter.state_dict().items()}

    def load_weights(self, weights: Weights) -> None:
        self.adapter.load_state_dict(weights)
        # A switch of mode makes a layer drop what it has cached of the old weights.
        self.adapter.train().eval()

    def _in_training_mode(self, compute: Callable[[], Tensor]) -> Tensor:
        for layer in self.adapter.train().modules():
            if self.freezes_batch_norm and isinstance(layer, _BatchNorm):
                layer.eval()
        try:
            with self._autocast():
                return compute()
        finally:
            self.adapter.eval()

    def _autocast(self) -> AbstractContextManager[object]:
        # Inside an outer autocast block, the cache would keep its copies of the old weights.
        return torch.autocast(self.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)
