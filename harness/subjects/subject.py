"""A model bound to a data set: its view of the images, its classes, and its weights."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.core.frozen_model import FrozenModel
from harness.core.storage import digest
from harness.core.tally import Tally
from harness.core.threat import Threat
from harness.data.class_mapping import ClassMap, map_classes
from harness.data.splits import Dataset, Indices, Split, shuffled
from harness.records.manifest import Diagnosis
from harness.runtime.environment import seed_everything
from harness.subjects.building import Built
from harness.subjects.diagnosis import diagnose
from harness.subjects.feeding import find_feeding
from harness.subjects.weights import Weights
from harness.training.cache import state_hash


@dataclass(eq=False)
class Subject:
    built: Built
    data: Dataset
    device: torch.device
    settings: Settings
    model: FrozenModel = field(init=False)
    probing: Tally = field(init=False)
    """Counts the passes that belong to no work item."""
    signals: tuple[str, ...] = field(init=False)
    classes: ClassMap = field(init=False)
    diagnosis: Diagnosis = field(init=False)
    weights: Weights = field(init=False)
    weights_hash: str = field(init=False, default="")
    revision: str = field(init=False, default="")
    """Changes whenever a replay shows that the model no longer behaves as it did."""

    def __post_init__(self) -> None:
        built, adapter = self.built, self.built.adapter
        self._views: dict[int, Split] = {}
        self.weights = Weights(built, self.device, fresh=self.settings.fresh)
        feeding = find_feeding(self.name, adapter, self.probe()[0], self.settings.batch_size)
        self.model, self.probing = feeding.model, feeding.model.tally
        self.signals = () if self.settings.no_detection else feeding.signals
        try:
            self.classes = map_classes(self.data, self.name, feeding.outputs, adapter.class_names)
        except InputError as error:  # another output may be the one that fits
            raise InputError(" ".join([str(error), *feeding.notes])) from error
        self.notes = (*built.notes, *feeding.notes, *self.classes.notes)
        if built.job and self.classes.outputs.tolist() != [*range(self.data.info.classes)]:
            raise InputError(
                f"{self.name} would be trained on the data's class order, but its class_names "
                "give another. Remove them, or set them to dataset.class_names."
            )

    @property
    def name(self) -> str:
        return self.built.name

    @property
    def past_boundary(self) -> bool:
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

    def labelled_probe(self) -> tuple[Tensor, Tensor]:
        images, indices = self.probe()
        return images, self.labels(self.data.test, indices).to(self.device)

    def examine(self, threat: Threat, *, random: bool = False) -> None:
        """Diagnose the trained model. `random` says that it is known to be."""
        seed_everything(0)
        self.model.tally = self.probing
        self.diagnosis = diagnose(self.model, *self.labelled_probe(), threat, random=random)
        self.weights_hash = state_hash(self.built.adapter.state_dict())

    @property
    def fingerprint(self) -> str:
        """All that can be hashed of what decides its answers. `revision` stands for the rest."""
        return digest(self.name, self.weights_hash, self.built.code, self.classes.outputs.tolist())
