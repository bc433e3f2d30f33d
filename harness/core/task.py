"""The contract of a task, through which attacks and the judge read any kind of model.

An image has *units*, each of which the model gets right or wrong: the one class of a classifier,
the labels of a multi-label model, the pixels of a segmenter, or the objects of a detector.
*Outputs* and *truth* are tensors with a row for each image, whose further axes the task defines.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from harness.core.outputs import OutputKind
from harness.core.task_names import CLASSIFICATION, task_part

if TYPE_CHECKING:
    from harness.core.inference.frozen_model import FrozenModel

UNSCORED = -1
"""The truth of a unit that is not scored, such as an ignored pixel."""
LARGEST_MARGIN = torch.finfo(torch.float32).max
"""The margin of a unit whose output is NaN, which is never right."""
DRAWING_SIDE = 384
"""The longer side of a drawing, in pixels. We chose it so that the names on boxes can be read."""


class TaskLoss(NamedTuple):
    """One of the losses that a strong attack raises in turn."""

    function: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    """It takes the outputs, the truth, the clean outputs and the share of the run that is over."""
    refines: bool = False
    """Whether its run is a short one from the best image so far, and not a new start."""

    def at(self, progress: float) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return the loss of the outputs, the truth and the clean outputs, at a point of a run."""
        return lambda outputs, truth, clean: self.function(outputs, truth, clean, progress)


class BackgroundClass(NamedTuple):
    """An adapter's `background_class` says that its architecture keeps class 0 for no object."""

    class_count: int
    """The number of the model's classes, with the background."""
    is_certain: bool
    """False if that is only a convention, so that the model could be trained to report class 0."""


class Drawing(NamedTuple):
    picture: Image.Image
    caption: str


@dataclass(frozen=True)
class Task:
    """A task as it applies to one model."""

    class_names: Sequence[str] = ()
    """The model's name for each of its classes."""
    score_threshold: float | None = None
    """The lowest score at which the deployed model reports a unit, if the task has such scores."""

    def read(self, output: Any, images: Tensor, model: "FrozenModel") -> Tensor:
        """Return what the model said about one batch, in the task's one form of outputs."""
        raise NotImplementedError

    def output_kind(self, outputs: Tensor) -> OutputKind:
        """Return what kind of scores these outputs are, which were read as if they were logits."""
        return "logits"

    def saturated(self, outputs: Tensor) -> Tensor:
        """Return each image's sum of those outputs that stand for a probability of 0 or 1."""
        return outputs.new_zeros(len(outputs))

    def class_count(self, outputs: Tensor) -> int | None:
        """Return the number of the model's classes, if its outputs show it."""
        return outputs.shape[1]

    def relabel(self, truth: Tensor, outputs_of_classes: Tensor) -> Tensor:
        """Return the truth with the model's numbers for the data's classes.

        A class that only training images have may be beyond the table, and is not scored.
        """
        is_known = (truth != UNSCORED) & (truth < len(outputs_of_classes))
        return outputs_of_classes[truth * is_known].where(is_known, UNSCORED)

    def margins(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return N × units margins, which are at most 0 exactly where a unit is right.

        An unscored unit has +∞, so it never counts as right. A wrong one has a finite margin.
        """
        raise NotImplementedError

    def margin(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return a value for each image that rises with the harm. Above 0, no unit is right.

        It falls by 1 for each unit that is right. The mean margin adds less than ±¼, to break ties.
        """
        margins = self.margins(outputs, truth)
        is_scored = margins.isfinite()
        squashed = torch.nn.functional.softsign(margins.where(is_scored, 0))
        return 0.5 - (margins <= 0).sum(1) + squashed.sum(1) / is_scored.sum(1).clamp_min(1) / 4

    def is_unbroken(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return whether each image still has a unit that is right."""
        return self.margin(outputs, truth) <= 0

    def expects_gradient(self, losses: Tensor) -> Tensor:
        """Return where a zero gradient is a fault. An image with nothing to attack has no loss."""
        return losses != 0

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return the loss of each image that a plain attack, such as `pgd`, raises."""
        return self.losses()[0].function(outputs, truth, outputs.detach(), 0)

    def losses(self) -> Sequence[TaskLoss]:
        """Return the losses that suit the task, with the most useful first."""
        raise NotImplementedError

    def searches(self, truth: Tensor) -> Iterator[Tensor]:
        """Yield the truth that each separate search attacks. Usually one search has all units."""
        yield truth

    def score(self, outputs: Tensor, truth: Tensor) -> dict[str, Any]:
        """Return the columns of the records, which hold what the task's `Scoring` needs."""
        raise NotImplementedError

    def summary(self, outputs: Tensor) -> Tensor:
        """Return a few values for each image that move if the model changes, beyond rounding."""
        return outputs

    def draw(self, image: Tensor, outputs: Tensor, truth: Tensor) -> Drawing:
        """Draw what the model said about one image. No argument has an axis for the batch."""
        raise NotImplementedError

    def draw_truth(self, image: Tensor, truth: Tensor) -> list[Drawing]:
        """Draw the pictures that go before those of the model's answers."""
        return []


def classification() -> Task:
    """Return the task of a model for which nothing else has been said."""
    task: Task = task_part(CLASSIFICATION, "task")()
    return task


def as_picture(image: Tensor) -> Image.Image:
    """Return a C×H×W image as an RGB picture whose longer side is `DRAWING_SIDE`."""
    colours = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    levels = (colours.detach().nan_to_num().clamp(0, 1) * 255).round().byte()
    picture = Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())
    scale = DRAWING_SIDE / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    resampling = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR
    return picture.resize((width, height), resampling)
