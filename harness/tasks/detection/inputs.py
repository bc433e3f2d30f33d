"""Object detectors, and their data with boxes."""

from typing import Any

from harness.core.adapter import ModelAdapter
from harness.core.input_spec import InputSpec
from harness.data.loader import Loader
from harness.data.splits import Dataset
from harness.tasks.detection import data, models
from harness.tasks.inputs import Claim, TaskInputs


class DetectionInputs(TaskInputs):
    options = ("score_threshold",)
    loaders = models.LOADERS
    keeps_whole_images = True

    def claim(self, source: Any, loader: Loader) -> Claim:
        return data.claim(source)

    def read(self, source: Any, loader: Loader) -> Dataset:
        return data.read(source, loader)

    def adapt(self, bare: ModelAdapter, spec: InputSpec) -> ModelAdapter:
        return models.adapt(bare, spec)


INPUTS = DetectionInputs()
