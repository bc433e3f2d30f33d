"""Multi-label data has its own readers. The models are loaded and framed as classifiers are."""

from typing import Any

from harness.data.loader import Loader
from harness.data.splits import Dataset
from harness.tasks.inputs import Claim, TaskInputs
from harness.tasks.multi_label import data


class MultiLabelInputs(TaskInputs):
    options = ("score_threshold",)

    def claim(self, source: Any, loader: Loader) -> Claim:
        return data.claim(source, loader)

    def read(self, source: Any, loader: Loader) -> Dataset:
        return data.read(source, loader)


INPUTS = MultiLabelInputs()
