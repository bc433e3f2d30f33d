"""Filling a model's gradients for one training batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.faults import out_of_memory
from harness.training.augment import perturb

_WARM_UP_PASSES = 3


@dataclass
class Backward:
    """Works in smaller pieces from when memory first runs out."""

    model: ModelAdapter
    bfloat16: bool
    pieces: int = 1

    def __call__(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        while True:
            self.model.zero_grad()
            parts = zip(images.chunk(self.pieces), labels.chunk(self.pieces), strict=True)
            try:
                return torch.stack([self._piece(*part, eps, len(images)) for part in parts]).sum()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or self.pieces >= len(images):
                    raise
                self.pieces *= 2

    def _piece(self, images: Tensor, labels: Tensor, eps: float, whole: int) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            if eps:
                images = perturb(self.model, images, labels, eps)
            loss = self.model.training_loss(images, labels) * (len(images) / whole)
        loss.backward()
        return loss.detach()


@dataclass(frozen=True)
class _Recording:
    """A CUDA graph, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    images: Tensor
    labels: Tensor
    loss: Tensor
    gradients: list[Tensor | None]


@dataclass
class RecordedBackward(Backward):
    """Replays a CUDA graph, as a small network spends most of a pass in launching its kernels.

    A replay runs no Python, so the model's pass must be the same for every batch of one size.
    """

    _recordings: dict[int, _Recording] = field(default_factory=dict)

    def __call__(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        if eps:  # it changes from step to step
            return super().__call__(images, labels, eps)
        if len(images) not in self._recordings:
            with torch.cuda.device(images.device):
                self._recordings[len(images)] = self._record(images.clone(), labels.clone())
        recording = self._recordings[len(images)]
        recording.images.copy_(images)
        recording.labels.copy_(labels)
        recording.graph.replay()
        for weight, gradient in zip(self.model.parameters(), recording.gradients, strict=True):
            weight.grad = gradient
        return recording.loss

    def _record(self, images: Tensor, labels: Tensor) -> _Recording:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # A resumed training records in another epoch, and must still draw the same numbers.
        with torch.random.fork_rng([images.device]), torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                super().__call__(images, labels, 0)
                torch.clear_autocast_cache()  # or the graph would read these copies of the weights
        with torch.cuda.graph(graph, stream=stream):
            loss = super().__call__(images, labels, 0)
        gradients = [weight.grad for weight in self.model.parameters()]
        return _Recording(graph, images, labels, loss, gradients)
