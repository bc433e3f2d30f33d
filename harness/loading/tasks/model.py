"""A loaded multi-label model, segmenter or object detector."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.core.task import Task
from harness.core.task_names import task_part
from harness.core.threat import Threat
from harness.data.splits import Indices, Split, shuffled
from harness.loading.input_spec.discovery import discover_interface
from harness.loading.loaded_model import LoadedModel
from harness.loading.tasks.classes import match_beside_background, match_classes
from harness.loading.tasks.probe import diagnose, discover_output_kind, freeze
from harness.models.declarations import DeclaredNames
from harness.training.cache import state_hash

# These numbers are our choice. One pass of a detector on a photograph can take seconds.
_CANDIDATES = 64
_PROBE_IMAGES = (2, 8)
_PROBE_VALUES = 2**17
"""The probe takes as many images as hold this many values, within `_PROBE_IMAGES`."""


class TaskModel(LoadedModel):
    """A model whose images have several units. It offers gradients, and has no signals."""

    def _bind(self) -> None:
        adapter, info = self.built.adapter, self.data.info
        if self.is_black_box:
            cause = "".join(f" It {note}" for note in adapter.model_traits.notes)
            raise InputError(
                f"{self.name} offers only its {self.traits.offers}, and black boxes are attacked "
                f"only as classifiers. Give a torch model.{cause}"
            )
        task: Task = task_part(info.task, "task")()
        images, _ = self.probe_images()
        notes: tuple[str, ...] = ()
        if task_part(info.task, "inputs").keeps_whole_images:
            self.model = freeze(adapter, task, images, self.settings.batch_size)
        else:
            interface = discover_interface(self.name, adapter, images, self.settings.batch_size)
            self.model, notes = replace(interface.model, task=task, signals=None), interface.notes
        self.probe_tally, self.awaits_fitting = self.model.tally, False
        outputs = self.model.logits(images[:1])
        count, names = task.class_count(outputs), adapter.class_names
        if isinstance(names, DeclaredNames) and count not in (None, len(names)):
            notes += (
                f"{self.name} lists {len(names)} classes but has {count}, so the list is unused.",
            )
            names = None
        if background := getattr(adapter, "background_class", None):
            self.classes = match_beside_background(self.data, self.name, background, names)
        else:
            self.classes = match_classes(self.data, self.name, count, names)
        self.model.output = discover_output_kind(self.model, images, outputs)
        threshold = self.settings.score_threshold
        if threshold is None:
            threshold = getattr(adapter, "score_threshold", task.score_threshold)
        self.model.task = replace(task, class_names=self.classes.names, score_threshold=threshold)
        self._outputs_per_pixel = outputs.numel() / math.prod(images.shape[2:])
        declared = (f"{self.name} {note}" for note in adapter.model_traits.notes)
        self.notes = (*self.built.notes, *declared, *notes)

    def values_per_image(self, size: Sequence[int]) -> int:
        """A segmenter's outputs are far larger than its images, so they bound a slice's size."""
        return math.ceil(max(self.image_shape[0], self._outputs_per_pixel) * math.prod(size))

    def labels(self, split: Split, indices: Indices) -> Tensor:
        return self.model.task.relabel(split.truth(indices), torch.from_numpy(self.classes.outputs))

    def probe_images(self) -> tuple[Tensor, Indices]:
        """Return a few fixed test images of the commonest size, and their indices."""
        view = self.view(self.data.test)
        candidates = shuffled(len(view), 0)[:_CANDIDATES]
        indices = candidates[max(view.same_size_groups(candidates), key=len)]
        fewest, most = _PROBE_IMAGES
        values = view.shape[0] * int(view.sizes(indices[:1]).prod())
        indices = indices[: min(max(_PROBE_VALUES // values, fewest), most)]
        return view.read(indices).to(self.device), indices

    def fit_and_probe(self, threats: Sequence[Threat], *, random: bool = False) -> None:
        self.model.tally = self.probe_tally
        is_attacked = self.settings.runs_preset or self.settings.attacks != ("none",)
        images, truth = self.labelled_probe_images()
        self.diagnosis = diagnose(self.model, images, truth, random=random, is_attacked=is_attacked)
        self.weights_hash = state_hash(self.built.adapter.state_dict())

    @property
    def _fits_on_images(self) -> bool:
        return False

    def _behaviour(self) -> list[object]:
        return [self.data.info.task, self.model.task.score_threshold, self.model.output]
