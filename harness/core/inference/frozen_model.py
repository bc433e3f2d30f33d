"""A model as attacks and the engine see it: frozen, batched, and averaged if it is random."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter, Prediction, defines, scores_in
from harness.core.errors import InputError, ModelError, OutOfTime, describe, short_list
from harness.core.inference.buffers import scratch_buffers
from harness.core.inference.pass_counts import QueryCap, Tally
from harness.core.inference.service import Service
from harness.core.inference.torch_errors import (
    cudnn_refuses_backward,
    has_no_derivative,
    out_of_memory,
)
from harness.core.losses import predicted
from harness.core.outputs import OutputKind
from harness.core.task import Task, classification

Loss = Callable[..., Tensor]
"""A function from logits, and a slice of each extra argument, to a loss for each image."""
Detector = Callable[["FrozenModel", Tensor, Tensor], Tensor]
"""A function from the model, one batch and its logits to a signal for each image."""


@dataclass
class FrozenModel:
    """A model whose methods take any number of images, and split them into batches that fit.

    Every pass is counted. The results of a random model are averaged over `draws` passes, which is
    expectation over transformation (EOT).
    """

    adapter: ModelAdapter
    batch_size: int = 256
    """The most images in one pass. It is halved when a pass runs out of memory."""
    dtype: torch.dtype = torch.float32
    """The type in which the model takes its images."""
    output: OutputKind = "logits"
    """The kind of scores that the model returns."""
    draws: int = 1
    """The number of passes that are averaged. It is above 1 only for a random model."""
    differentiable: bool = True
    """Whether every operation of the model has a derivative. If not, its gradients are zero."""
    smallest_batch: int = 1
    """The fewest images that the model takes. Shorter batches are padded with copies."""
    channels: int | None = None
    """The number of channels into which grey images are repeated, if the model needs that."""
    columns: int | None = None
    """The number of scores that every pass must return, once the first passes have shown it."""
    signals: tuple[str, ...] | None = None
    """The names of the signals that every pass must return, once they are known."""
    is_fitted: bool = True
    """Whether the adapter's `fit_detector` has run. Its `predict` is not called before that."""
    detectors: Mapping[str, Detector] = field(default_factory=dict)
    """The detectors whose signals are added to the adapter's own, by name."""
    task: Task = field(default_factory=classification)
    """What the model is for, which decides the form of its `logits` and of the labels."""
    tally: Tally = field(default_factory=Tally)
    query_cap: QueryCap | None = None
    float_gradients: AbstractContextManager[Any] | None = None
    """For a quantised model, a context in which passes get the gradients of its float model."""
    service: Service | None = None
    """The retries and checks for a function whose calls may fail or give junk for a while."""
    _deadline: float | None = None
    """The `time.time()` after which a pass raises `OutOfTime`. Workers share that clock."""
    _uses_cudnn: bool = True
    _views: tuple[Any, ...] = ()
    """The `InnerView`s whose gradients differ from the model's own."""

    def __post_init__(self) -> None:
        # A smoothed model needs no service, as it queries through the FrozenModel of its base.
        if self.service is None and not self.adapter._votes:
            calls_out = any(hasattr(part, "_calls_out") for part in self.adapter.modules())
            self.service = Service() if calls_out else None

    def judging(self) -> AbstractContextManager[None]:
        """Return a context for the judge's passes, in which a service's answers are confirmed."""
        return self.service.judging() if self.service else nullcontext()

    @property
    def module(self) -> nn.Module:
        """The model as a frozen module from images to logits, differentiable in its input."""
        return _AsModule(self)

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Return N × classes logits, without gradients, whatever kind of scores the model has."""
        return self._averaged(lambda batch: [self._logits(batch)], images)[0]

    @torch.no_grad()
    def scores(self, images: Tensor) -> Tensor:
        """Return one draw of the class scores, as the model returns them."""

        def one_pass(batch: Tensor) -> list[Tensor]:
            return [self._scores(self._call(self.adapter, batch), len(batch))]

        return self._batched(one_pass, [images])[0]

    def scores_in_brief(self, images: Tensor) -> Tensor:
        """Return N rows of a few values that tell whether two passes agree, for any task."""
        return self.task.summary(self.logits(images))

    @torch.no_grad()
    def raw_output(self, images: Tensor) -> tuple[Any, int]:
        """Return the model's whole output for one small batch, and the size of that batch."""
        batch = self._padded(images[: min(2, self.batch_size)])
        return self._call(self.adapter, batch), len(batch)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        """Return the logits and all detection signals, without gradients."""
        names: list[str] = []

        def one_pass(batch: Tensor) -> list[Tensor]:
            prediction = self._predict(batch)
            names[:] = sorted(prediction.signals)
            return [prediction.logits, *(prediction.signals[name] for name in names)]

        logits, *signals = self._averaged(one_pass, images)
        return Prediction(logits, dict(zip(names, signals, strict=True)))

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor | None:
        """Return the model's reconstructions of the images, or None if it makes none."""

        def one_pass(batch: Tensor) -> list[Tensor]:
            reconstructions = self._call(self.adapter.reconstruct, batch)
            return [] if reconstructions is None else [reconstructions]

        return next(iter(self._batched(one_pass, [images])), None)

    def gradient(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the gradient of the model's `attack_loss` with respect to the images.

        If the model has none, the loss is the task's. A classifier's is `log_odds`, whose gradient
        has the direction of cross-entropy's.
        """
        return self.differentiate(images, None, labels)[2]

    def differentiate(
        self, images: Tensor, loss: Loss | None, *arguments: Tensor, keep_nan: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the loss of each image, and its gradient with respect to the images.

        Unlike `module`, this method holds only one batch's graph at a time.

        Args:
            images: The images at which to take the gradient.
            loss: A function `loss(logits, *arguments)` that returns a value for each image. None
                stands for the loss of `gradient`, whose one argument is the labels.
            arguments: Tensors with a row for each image, which are batched with the images.
            keep_nan: Whether to return the gradient as it is. Otherwise NaN becomes 0, and an
                infinity becomes a large number.
        """

        def one_pass(batch: Tensor, *rest: Tensor) -> list[Tensor]:
            batch = batch.detach().requires_grad_(self.differentiable)
            logits = self._logits(batch)
            values = None if loss else self._call(self.adapter.attack_loss, batch, *rest)
            if values is None:
                values = (loss or self.task.loss)(logits, *rest)
            values = _one_per_image(values, batch, "attack_loss")
            return [logits.detach(), values.detach(), self._gradient(values, batch)]

        logits, values, gradient = self._with_gradients(one_pass, images, *arguments)
        self.tally.note_gradients(gradient, self.task.expects_gradient(values))
        if loss is None:  # An attack's own loss may be flat by design.
            self.tally.note_stalls(gradient, self.task.is_unbroken(logits, arguments[0]))
        return logits, values, gradient if keep_nan else _finite(gradient)

    def differentiate_training_loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradient of the loss that the model is trained with."""
        if not defines(self.adapter, "training_loss"):
            logits, _, gradient = self.differentiate(images, self.task.loss, labels)
            return logits, gradient

        def one_pass(batch: Tensor, labels: Tensor) -> list[Tensor]:
            with torch.no_grad():
                logits = self._logits(batch)
            batch = batch.detach().requires_grad_(self.differentiable)
            with scratch_buffers(self.adapter):
                mean = self._call(self.adapter.training_loss, batch, labels)
                return [logits, self._gradient(mean * len(batch), batch)]

        logits, gradient = self._with_gradients(one_pass, images, labels)
        self.tally.note_gradients(gradient)
        self.tally.note_stalls(gradient, self.task.is_unbroken(logits, labels))
        return logits, _finite(gradient)

    def differentiate_with_signals(
        self, images: Tensor, losses: Callable[..., Sequence[Tensor]], *arguments: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return the logits, and a pair of values and gradients for each of several losses.

        Args:
            images: The images at which to take the gradients.
            losses: A function `losses(prediction, *arguments)` that returns several losses, each
                with a value for each image.
            arguments: Tensors with a row for each image, which are batched with the images.
        """

        def one_pass(batch: Tensor, *rest: Tensor) -> list[Tensor]:
            batch = batch.detach().requires_grad_(self.differentiable)
            try:
                return differentiate_losses(self._predict(batch), batch, rest)
            except RuntimeError as error:
                if not has_no_derivative(error):
                    raise
            with torch.no_grad():  # A signal may be computed through NumPy.
                signals = self._predict(batch).signals
            return differentiate_losses(Prediction(self._logits(batch), signals), batch, rest)

        def differentiate_losses(
            prediction: Prediction, batch: Tensor, rest: Sequence[Tensor]
        ) -> list[Tensor]:
            results = [prediction.logits.detach()]
            for values in losses(prediction, *rest):
                gradient = self._gradient(values, batch, keep_graph=True)
                results += [values.detach(), _finite(gradient)]
            return results

        logits, *rest = self._with_gradients(one_pass, images, *arguments)
        return logits, list(zip(rest[::2], rest[1::2], strict=True))

    def _with_gradients(
        self, one_pass: Callable[..., list[Tensor]], *inputs: Tensor
    ) -> list[Tensor]:
        """Run `_averaged` with gradients, and give up cuDNN if it refuses the backward pass."""
        try:
            with torch.enable_grad(), _cudnn(allowed=self._uses_cudnn):
                return self._averaged(one_pass, *inputs)
        except (InputError, ModelError):
            raise
        except Exception as error:
            if not (self._uses_cudnn and cudnn_refuses_backward(error)):
                raise ModelError(f"taking a gradient raised {describe(error)}") from error
        self._uses_cudnn = False
        return self._with_gradients(one_pass, *inputs)

    def _call(self, method: Callable[..., Any], batch: Tensor, *arguments: Tensor) -> Any:
        """Call a method of the adapter on one batch, and count the pass. All passes go this way."""
        if self._deadline and time.time() > self._deadline:
            raise OutOfTime
        if self.channels:
            batch = batch.expand(-1, self.channels, -1, -1)
        is_query = method in (self.adapter, self.adapter.predict)
        if self.service and is_query:
            scores = self._ask(self.service, batch)
            return scores if method is self.adapter else Prediction(scores)
        if self.query_cap and is_query:
            self.query_cap.spend(len(batch))
        # The batch is copied, because some models normalise their input in place.
        copied = batch.to(self.dtype, copy=True)
        context = self.float_gradients if copied.requires_grad else None
        with context or nullcontext():
            output = method(copied, *arguments)
        if output is not None:
            self.tally.forward += len(batch)
        return output

    def _ask(self, service: Service, batch: Tensor) -> Tensor:
        def one_call(images: Tensor) -> list[Tensor]:
            if self.query_cap:
                self.query_cap.spend(len(images))
            service.sent += len(images)
            return [self._check_columns(self.adapter(images.to(self.dtype, copy=True)))]

        def send(images: Tensor) -> Tensor:
            if images is batch:  # `_batched` has already cut or padded this one to size.
                return one_call(images)[0]
            return self._batched(one_call, [images])[0]

        service.is_random |= self.draws > 1
        sent = service.sent
        scores = service.ask(batch, send, self._deadline, has_worked=self.columns is not None)
        self.tally.forward += len(batch)
        self.tally.repeats += max(service.sent - sent - len(batch), 0)
        return scores

    def _gradient(self, values: Tensor, batch: Tensor, keep_graph: bool = False) -> Tensor:
        """Return the gradient, or zero if the model cuts the graph, which the probe reports."""
        if not (values.requires_grad and batch.requires_grad):
            return torch.zeros_like(batch)
        self.tally.backward += len(batch)
        return torch.autograd.grad(
            values.sum(), batch, retain_graph=keep_graph, materialize_grads=True
        )[0]

    def _logits_with_graph(self, images: Tensor) -> Tensor:
        """Return logits for a caller that runs the backward pass itself, and count that pass."""

        def watch(gradient: Tensor) -> Tensor:
            self.tally.backward += len(gradient) * self.draws
            self.tally.note_gradients(gradient.detach())
            return _finite(gradient)

        images = images.view_as(images)
        if images.requires_grad:
            images.register_hook(watch)
        inputs = images if self.differentiable else images.detach()
        with _cudnn(allowed=self._uses_cudnn):
            logits = self._averaged(lambda batch: [self._logits(batch)], inputs)[0]
        # A model that cuts the graph then has a zero gradient, in place of raising.
        return logits if logits.requires_grad else logits + 0 * images.flatten(1)[:, :1]

    def _scores(self, output: Any, count: int) -> Tensor:
        scores = self._check_columns(scores_in(self.adapter, output, count))
        if self.output == "probabilities":
            self.tally.note_probabilities(scores)
        return scores

    def _check_columns(self, scores: Tensor) -> Tensor:
        if self.columns not in (None, scores.shape[1]):
            raise ModelError(
                f"it returned {scores.shape[1]} scores for each image of one batch, and "
                f"{self.columns} for those of another. Return the same number every time."
            )
        return scores

    def _logits(self, batch: Tensor) -> Tensor:
        logits = self.task.read(self._call(self.adapter, batch), batch, self)
        if self.service:
            self.service.record_classes(batch, predicted(logits))
        return logits

    def _predict(self, batch: Tensor) -> Prediction:
        if not self.is_fitted:
            return Prediction(self._logits(batch))
        prediction = self._call(self.adapter.predict, batch)
        if not isinstance(prediction, Prediction):
            raise ModelError("predict must return a harness.Prediction(logits=..., signals=...).")
        signals = {
            str(name): _one_per_image(
                torch.as_tensor(values, device=batch.device), batch, f"the signal '{name}'"
            )
            for name, values in prediction.signals.items()
        }
        logits = self.task.read(prediction.logits, batch, self)
        signals |= {name: score(self, batch, logits) for name, score in self.detectors.items()}
        if self.signals is not None and (changed := signals.keys() ^ set(self.signals)):
            raise ModelError(
                f"it returned the signal {short_list(sorted(changed))} for some batches only. "
                "Return the same signals every time."
            )
        return Prediction(logits, signals)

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
        """Run `one_pass` on batches of the inputs, and join each of its results across them."""
        parts, start = [], 0
        while start < len(inputs[0]):
            batch = [tensor[start : start + self.batch_size] for tensor in inputs]
            count = len(batch[0])
            try:
                results = one_pass(*map(self._padded, batch))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or count <= self.smallest_batch:
                    raise
                self.batch_size = max(count // 2, self.smallest_batch)
                continue
            parts.append([result[:count] for result in results])
            start += count
        if len(parts) == 1:
            return parts[0]
        return [torch.cat(part) for part in zip(*parts, strict=True)]

    def _padded(self, batch: Tensor) -> Tensor:
        if len(batch) >= self.smallest_batch:
            return batch
        return batch[torch.arange(self.smallest_batch, device=batch.device) % len(batch)]


class _AsModule(nn.Module):
    def __init__(self, model: FrozenModel) -> None:
        super().__init__()
        self.adapter = model.adapter  # Libraries find the device through the parameters.
        self._logits_with_graph = model._logits_with_graph
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self._logits_with_graph(images)

    def train(self, mode: bool = True) -> "_AsModule":
        """Stay in eval mode, whatever an attack library asks for."""
        return self


@contextmanager
def _cudnn(*, allowed: bool) -> Iterator[None]:
    """Turn cuDNN off unless it is allowed. `cudnn.flags` would reset the other flags too."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and allowed
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _one_per_image(values: Tensor, batch: Tensor, what: str) -> Tensor:
    if values.numel() != len(batch):
        raise ModelError(
            f"{what} has the shape {tuple(values.shape)} for {len(batch)} images. "
            "Return one number for each image."
        )
    dtype = torch.promote_types(values.dtype, torch.float32)
    return values.reshape(-1).to(dtype)


def _finite(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0.0, posinf=1e30, neginf=-1e30)
