"""Classifiers and their data are read by `harness/data` and `harness/models`."""

from typing import Any

from harness.data.loader import Loader
from harness.data.splits import Dataset
from harness.tasks.inputs import TaskInputs


class ClassificationInputs(TaskInputs):
    def read(self, source: Any, loader: Loader) -> Dataset:
        return loader.load(source)


INPUTS = ClassificationInputs()
