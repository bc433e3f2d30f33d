"""A model bound to a data set: its view of the images, its classes, and its weights."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.core.sources import BUILT_IN
from harness.core.storage import digest
from harness.core.target import Target
from harness.core.threat import Threat
from harness.data.class_mapping import ClassMap, map_classes
from harness.data.splits import Dataset, Indices, Split, shuffled
from harness.records.manifest import Diagnosis
from harness.run.environment import seed_everything
from harness.run.progress import Messenger
from harness.run.settings import Settings
from harness.subjects.building import Built
from harness.subjects.diagnosis import diagnose, first_contact
from harness.training import cache
from harness.training.loop import History


@dataclass(eq=False)
class Subject:
    built: Built
    data: Dataset
    device: torch.device
    settings: Settings
    target: Target = field(init=False)
    signals: tuple[str, ...] = field(init=False)
    classes: ClassMap = field(init=False)
    diagnosis: Diagnosis = field(init=False)
    weights: str = field(init=False, default="")
    fingerprint: str = field(init=False, default="")
    history: History = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        built, adapter = self.built, self.built.adapter
        self.weights_path: Path | None = (
            cache.weights_path(built.name, built.code, adapter, built.job) if built.job else None
        )
        self._views: dict[int, Split] = {}
        self._trainable = [weight for weight in adapter.parameters() if weight.requires_grad]
        contact = first_contact(adapter, self.probe()[0], self.settings.batch_size)
        self.target = contact.target
        self.signals = () if self.settings.no_detection else contact.signals
        self.classes = map_classes(self.data, self.name, contact.outputs, adapter.class_names)
        if built.job and self.classes.outputs.tolist() != [*range(self.data.info.classes)]:
            raise InputError(
                f"{self.name} would be trained on the data's class order, but its class_names "
                "give another. Remove them, or set them to dataset.class_names."
            )

    @property
    def name(self) -> str:
        return self.built.name

    @property
    def thorough(self) -> bool:
        # With random outputs, an early stop would settle for one lucky draw.
        return bool(self.signals) or self.diagnosis.random

    def view(self, split: Split) -> Split:
        framing = self.built.adapter.framing
        if id(split) not in self._views:
            self._views[id(split)] = split.framed(framing) if framing else split
        return self._views[id(split)]

    def labels(self, split: Split, indices: Indices) -> Tensor:
        return torch.from_numpy(self.classes.outputs[split.labels[indices]])

    def probe(self) -> tuple[Tensor, Indices]:
        """A few fixed test images on the device, and their indices."""
        view = self.view(self.data.test)
        count = 32 if math.prod(view.shape) <= 3 * 64 * 64 else 8
        indices = shuffled(len(view), 0)[:count]
        return view.read(indices).to(self.device), indices

    def load_cached(self) -> bool:
        """Take the trained weights from the cache. False if they must still be trained."""
        if self.weights_path and not self.history:
            self.history = cache.load(self.built.adapter, self.weights_path) or []
        return self.weights_path is None or bool(self.history)

    def train(self, messenger: Messenger) -> None:
        built, job, path = self.built, self.built.job, self.weights_path
        if job is None or path is None or self.load_cached():
            return
        if path.exists():
            messenger.say(f"The cached weights of {self.name} are damaged, and are made again.")
        for weight in self._trainable:
            weight.requires_grad_()
        title = f"Training {self.name} on {self.data.info.name}"
        with messenger.progress(title, job.epochs * job.steps_per_epoch) as update:

            def report(steps: int, history: History) -> None:
                status = f"epoch {len(history) + 1}/{job.epochs}"
                if history:
                    status += f", validation {history[-1]['validation_accuracy']:.2%}"
                update(steps, status)

            self.history = cache.load_or_train(built.adapter, job, path, self.device, report)
        built.adapter.eval().requires_grad_(False)

    def examine(self, threat: Threat) -> None:
        """Diagnose the trained model, and fingerprint all that decides its answers."""
        images, indices = self.probe()
        labels = self.labels(self.data.test, indices).to(self.device)
        seed_everything(0)
        behaviour = None
        if self.built.code != BUILT_IN or self.built.job is None:
            # Its outputs catch what no file shows, such as an attribute set in a notebook.
            prediction = self.target.predict(images[:2])
            outputs = [prediction.logits.flatten(), *prediction.signals.values()]
            behaviour = [f"{value:.1e}" for value in torch.cat(outputs)[-64:].tolist()]
        self.diagnosis = diagnose(self.target, images, labels, threat)
        self.weights = cache.state_hash(self.built.adapter.state_dict())
        parts = (self.weights, self.built.code, behaviour, self.classes.outputs.tolist())
        self.fingerprint = digest(self.name, *parts)
