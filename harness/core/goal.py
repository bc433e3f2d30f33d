"""What an attacker is after."""

from dataclasses import dataclass

from torch import Tensor

from harness.core.losses import margin


@dataclass(frozen=True)
class Goal:
    """Any wrong class, for images with these labels."""

    labels: Tensor

    def margin(self, logits: Tensor) -> Tensor:
        """For each image, how far it is past the goal. Above 0 is a success."""
        return margin(logits, self.labels)

    def __getitem__(self, rows: Tensor) -> "Goal":
        """The goal for some of the images."""
        return Goal(self.labels[rows])
