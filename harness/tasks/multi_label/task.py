"""The outputs are N × labels logits, and a label is predicted where its logit is above 0.

A score threshold other than 0.5 is subtracted from the logits as they are read.

The truth has the same shape, with 1 for a label that is present and 0 for one that is absent.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import short_list
from harness.core.inference.frozen_model import FrozenModel
from harness.core.losses import soft_errors
from harness.core.outputs import MAX_LOGIT, OutputKind
from harness.core.scoring import rows_of_arrays
from harness.core.task import LARGEST_MARGIN, UNSCORED, Drawing, Task, TaskLoss, as_picture
from harness.tasks.multi_label.scoring import verdicts_of
from harness.tasks.probabilities import is_at_a_limit, logits_before_sigmoid


class MultiLabel(Task):
    def read(self, output: Any, images: Tensor, model: FrozenModel) -> Tensor:
        scores = model._scores(output, len(images))
        if model.output == "probabilities":
            scores = logits_before_sigmoid(scores)
        return scores.clamp(-MAX_LOGIT, MAX_LOGIT) - self._logit_of_threshold

    @property
    def _logit_of_threshold(self) -> float:
        threshold = 0.5 if self.score_threshold is None else self.score_threshold
        return float(torch.tensor(threshold, dtype=torch.float64).logit(1e-7))

    def output_kind(self, outputs: Tensor) -> OutputKind:
        return "logits" if ((outputs < 0) | (outputs > 1)).any() else "probabilities"

    def saturated(self, outputs: Tensor) -> Tensor:
        logits = outputs + self._logit_of_threshold
        return logits.abs().where(is_at_a_limit(logits), 0).sum(1)

    def relabel(self, truth: Tensor, outputs_of_classes: Tensor) -> Tensor:
        """Move each label to its output's column. Outputs that the data lacks are not scored."""
        moved = truth.new_full((len(truth), len(self.class_names)), UNSCORED)
        moved[:, outputs_of_classes] = truth
        return moved

    def margins(self, outputs: Tensor, truth: Tensor) -> Tensor:
        # A logit of exactly 0 predicts that the label is absent.
        margins = torch.where(truth == 1, torch.finfo(torch.float32).tiny - outputs, outputs)
        return margins.float().nan_to_num(LARGEST_MARGIN).where(truth != UNSCORED, torch.inf)

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return _towards_wrong(outputs, truth).where(truth != UNSCORED, 0).sum(1)

    def losses(self) -> Sequence[TaskLoss]:
        return [TaskLoss(_loss_of_a_search)]

    def searches(self, truth: Tensor) -> Iterator[Tensor]:
        """Attack each label alone, since a perturbation that is shared among labels is weaker."""
        columns = torch.arange(truth.shape[1], device=truth.device)
        scored = columns[(truth != UNSCORED).any(0)]
        for label in scored if len(scored) else columns[:1]:
            yield truth.where(columns == label, UNSCORED)

    def score(self, outputs: Tensor, truth: Tensor) -> dict[str, Any]:
        margins, answers = self.margins(outputs, truth).cpu().numpy(), truth.cpu().numpy()
        return verdicts_of(margins) | {"truth": rows_of_arrays(answers.astype("int8"))}

    def draw(self, image: Tensor, outputs: Tensor, truth: Tensor) -> Drawing:
        def names(mask: Tensor) -> str:
            return short_list(self.class_names[label] for label in mask.nonzero()[:, 0].tolist())

        is_predicted = outputs > 0
        parts = {
            "finds": names(is_predicted & (truth == 1)),
            "misses": names(~is_predicted & (truth == 1)),
            "wrongly adds": names(is_predicted & (truth == 0)),
        }
        caption = "; ".join(f"{verb} {labels}" for verb, labels in parts.items() if labels)
        return Drawing(as_picture(image), caption or "rightly finds no label")


def _towards_wrong(logits: Tensor, truth: Tensor) -> Tensor:
    return torch.where(truth == 1, -logits, logits)


def _loss_of_a_search(logits: Tensor, truth: Tensor, _: Tensor, __: float) -> Tensor:
    """Return a lone label's margin, whose gradient never vanishes.

    Several labels share a perturbation only if it is universal. Their loss is a smooth count of
    the errors, which spends the effort on the labels that are near the boundary.
    """
    is_scored, margins = truth != UNSCORED, _towards_wrong(logits, truth)
    is_alone = is_scored.sum(1, keepdim=True) == 1
    return margins.where(is_alone, soft_errors(margins)).where(is_scored, 0).sum(1)


TASK = MultiLabel
