"""A model as attacks and the runner see it: frozen, batched, and averaged if it is random."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter, Prediction
from harness.core.errors import ModelError
from harness.core.losses import log_odds
from harness.core.outputs import OutputKind, as_logits

Loss = Callable[..., Tensor]
"""Takes logits, then one slice of each extra argument. Returns a loss for each image."""


@dataclass
class Target:
    """Takes any number of images, and splits them into batches that fit in memory."""

    adapter: ModelAdapter
    batch_size: int = 256
    dtype: torch.dtype = torch.float32
    output: OutputKind = "logits"
    draws: int = 1
    """Passes averaged for each verdict and gradient; above 1 for models with random outputs."""
    differentiable: bool = True
    """False when a backward pass fails. Its gradients then read as zero."""

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self._averaged(lambda batch: [self._logits(batch)], images)[0]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        names: list[str] = []

        def one_pass(batch: Tensor) -> list[Tensor]:
            prediction = self._predict(batch)
            names[:] = sorted(prediction.signals)
            return [prediction.logits, *(prediction.signals[name] for name in names)]

        logits, *signals = self._averaged(one_pass, images)
        return Prediction(logits, dict(zip(names, signals, strict=True)))

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor | None:
        return self.adapter.reconstruct(self._input(images))

    def gradient(self, images: Tensor, labels: Tensor) -> Tensor:
        """The gradient of the model's attack loss: cross-entropy's, unless it has its own."""
        return self.differentiate(images, None, labels)[2]

    def differentiate(
        self, images: Tensor, loss: Loss | None, *arguments: Tensor, keep_nan: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, loss and its gradient. With no `loss`, the arguments are the labels."""

        def one_pass(batch: Tensor, *rest: Tensor) -> list[Tensor]:
            batch = batch.detach().requires_grad_(self.differentiable)
            logits = self._logits(batch)
            values = None if loss else self.adapter.attack_loss(self._input(batch), *rest)
            if values is None:
                values = (loss or log_odds)(logits, *rest)
            values = _one_each(values, batch, "attack_loss")
            return [logits.detach(), values.detach(), _gradient(values, batch)]

        with torch.enable_grad():
            logits, values, gradient = self._averaged(one_pass, images, *arguments)
        return logits, values, gradient if keep_nan else _finite(gradient)

    def differentiate_with_signals(
        self, images: Tensor, losses: Callable[..., Sequence[Tensor]], *arguments: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Logits, and the value and gradient of each of `losses(prediction, *arguments)`."""

        def one_pass(batch: Tensor, *rest: Tensor) -> list[Tensor]:
            batch = batch.detach().requires_grad_(self.differentiable)
            prediction = self._predict(batch)
            results = [prediction.logits.detach()]
            for values in losses(prediction, *rest):
                results += [values.detach(), _finite(_gradient(values, batch, keep_graph=True))]
            return results

        with torch.enable_grad():
            logits, *rest = self._averaged(one_pass, images, *arguments)
        return logits, list(zip(rest[::2], rest[1::2], strict=True))

    def _input(self, batch: Tensor) -> Tensor:
        """A copy, because some models normalise their input in place."""
        return batch.to(self.dtype, copy=True)

    def _logits(self, batch: Tensor) -> Tensor:
        return as_logits(self.adapter(self._input(batch)), len(batch), self.output)

    def _predict(self, batch: Tensor) -> Prediction:
        prediction = self.adapter.predict(self._input(batch))
        if not isinstance(prediction, Prediction):
            raise ModelError("predict must return a harness.Prediction(logits=..., signals=...).")
        signals = {
            str(name): _one_each(
                torch.as_tensor(values, device=batch.device), batch, f"the signal '{name}'"
            )
            for name, values in prediction.signals.items()
        }
        return Prediction(as_logits(prediction.logits, len(batch), self.output), signals)

    def _averaged(self, one_pass: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """Average over draws: the first result as probabilities, the others as they are."""
        totals = self._batched(one_pass, inputs)
        if self.draws == 1:
            return totals
        logits, sums = totals[0].log_softmax(1), totals[1:]
        for _ in range(self.draws - 1):
            first, *rest = self._batched(one_pass, inputs)
            logits = logits.logaddexp(first.log_softmax(1))
            sums = [total + part for total, part in zip(sums, rest, strict=True)]
        return [logits - math.log(self.draws), *(total / self.draws for total in sums)]

    def _batched(
        self, one_pass: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        parts, start = [], 0
        while start < len(inputs[0]):
            batch = [tensor[start : start + self.batch_size] for tensor in inputs]
            try:
                parts.append(one_pass(*batch))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or len(batch[0]) == 1:
                    raise
                self.batch_size = len(batch[0]) // 2
                continue
            start += len(batch[0])
        return (
            parts[0] if len(parts) == 1 else [torch.cat(part) for part in zip(*parts, strict=True)]
        )


def _one_each(values: Tensor, batch: Tensor, what: str) -> Tensor:
    if values.numel() != len(batch):
        raise ModelError(
            f"{what} has the shape {tuple(values.shape)} for {len(batch)} images. "
            "Return one number for each image."
        )
    dtype = torch.promote_types(values.dtype, torch.float32)
    return values.reshape(-1).to(dtype)


def _gradient(values: Tensor, batch: Tensor, keep_graph: bool = False) -> Tensor:
    """Zero where the model cuts the graph. The diagnosis reports that before any attack."""
    if not (values.requires_grad and batch.requires_grad):
        return torch.zeros_like(batch)
    return torch.autograd.grad(
        values.sum(), batch, retain_graph=keep_graph, materialize_grads=True
    )[0]


def _finite(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0.0, posinf=1e30, neginf=-1e30)


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        word in str(error) for word in words
    )
