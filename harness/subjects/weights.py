"""A model's trained weights: taken from the cache, or trained now."""

from pathlib import Path

import torch

from harness.run.progress import Messenger
from harness.subjects.building import Built
from harness.training import cache
from harness.training.loop import History


class Weights:
    """Make it before the adapter is frozen, while it still shows which weights are trainable."""

    def __init__(self, built: Built, device: torch.device, *, fresh: bool) -> None:
        self.path: Path | None = None
        self.history: History = []
        self.notes: list[str] = []
        self._built, self._device, self._fresh = built, device, fresh
        self._trainable = [weight for weight in built.adapter.parameters() if weight.requires_grad]
        job = built.job
        self._file = cache.weights_path(built.name, built.code, built.adapter, job) if job else None

    def load_cached(self) -> bool:
        """Take the trained weights from the cache. False if they must still be trained."""
        if self._file and not self.history:
            self.history = cache.load(self._built.adapter, self._file) or []
            self.path = self._file if self.history else None
        return self._file is None or bool(self.history)

    def train(self, messenger: Messenger) -> None:
        built, job, path = self._built, self._built.job, self._file
        if job is None or path is None or self.load_cached():
            return
        if path.exists():
            messenger.say(f"The cached weights of {built.name} are damaged, and are made again.")
        for weight in self._trainable:
            weight.requires_grad_()
        title = f"Training {built.name} on {built.adapter.dataset.name}"
        with messenger.progress(title, job.epochs * job.steps_per_epoch) as update:

            def report(steps: int, history: History) -> None:
                status = f"epoch {len(history) + 1}/{job.epochs}"
                if history:
                    status += f", validation {history[-1]['validation_accuracy']:.2%}"
                update(steps, status)

            self.history = cache.load_or_train(built.adapter, job, path, self._device, report)
        self.path = path
        built.adapter.eval().requires_grad_(False)
