"""What counts as a successful attack."""

from dataclasses import dataclass, field

from torch import Tensor

from harness.core.losses import likeliest_rivals, target_margin
from harness.core.task import Task, classification


@dataclass(frozen=True)
class Goal:
    """The attacker's goal for some images: any wrong class, or one target class for each."""

    labels: Tensor
    """The true class of each image, or the truth in the form of another task."""
    targets: Tensor | None = None
    """The target class of each image under `--target`, and otherwise None."""
    task: Task = field(default_factory=classification)

    def margin(self, logits: Tensor) -> Tensor:
        """Return how far each image is past the goal, in logits. A value above 0 is a success."""
        if self.targets is None:
            return self.task.margin(logits, self.labels)
        return target_margin(logits, self.targets)

    def is_met(self, predictions: Tensor) -> Tensor:
        """Return whether each of these predicted classes meets the goal."""
        return predictions != self.labels if self.targets is None else predictions == self.targets

    @property
    def aim(self) -> Tensor:
        """The target of each image. With no target it is the label, which means any other class."""
        return self.labels if self.targets is None else self.targets

    def aims(self, logits: Tensor, most: int | None) -> Tensor:
        """Return the classes that would each meet the goal, likeliest first, as classes × images.

        Args:
            logits: The logits by which the classes are ranked.
            most: The most classes to return, or None for all of them.
        """
        if self.targets is None:
            return likeliest_rivals(logits, self.labels, most or logits.shape[1])
        return self.targets[None]

    def __getitem__(self, rows: Tensor) -> "Goal":
        """Return the goal for the images in these rows."""
        targets = None if self.targets is None else self.targets[rows]
        return Goal(self.labels[rows], targets, self.task)
