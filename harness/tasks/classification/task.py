"""A classifier's outputs are N × classes logits, and its truth is N class numbers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness.core.inference.frozen_model import FrozenModel
from harness.core.losses import log_odds, margin, predicted, soft_errors
from harness.core.outputs import as_logits
from harness.core.task import Task, TaskLoss


class Classification(Task):
    """The report draws a classifier's images from its records, so `draw` is not needed."""

    def read(self, output: Any, images: Tensor, model: FrozenModel) -> Tensor:
        return as_logits(model._scores(output, len(images)), model.output)

    def margins(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return margin(outputs, truth)[:, None]

    def margin(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return the margin of the only unit, in logits, in which the audit measures progress."""
        return margin(outputs, truth)

    def is_unbroken(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return outputs.argmax(1) == truth

    def expects_gradient(self, losses: Tensor) -> Tensor:
        return losses.new_ones(len(losses)).bool()

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return log_odds(outputs, truth)

    def losses(self) -> Sequence[TaskLoss]:
        return [TaskLoss(_soft_error)]

    def score(self, outputs: Tensor, truth: Tensor) -> dict[str, Any]:
        return {"label": truth, "prediction": predicted(outputs)}


def _soft_error(logits: Tensor, labels: Tensor, _: Tensor, __: float) -> Tensor:
    return soft_errors(log_odds(logits, labels))


TASK = Classification
