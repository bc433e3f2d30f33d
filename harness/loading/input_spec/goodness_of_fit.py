"""How well a model's predictions fit the labels, and whether one input spec fits better."""

from dataclasses import dataclass

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.losses import of_class, predicted, rivals

_SIGNIFICANCE = 0.05
"""The conventional level, before the correction for the number of candidates."""
_TEMPERATURES = 2 ** torch.arange(-6, 8.1, 0.25)
"""Our grid for temperature scaling, for logits that have been scaled to unit variance."""


@dataclass(frozen=True)
class Fit:
    """A model's results on labelled images. Each array has a value for each image."""

    predictions: NDArray[np.int64]
    correct: NDArray[np.bool_]
    losses: NDArray[np.float64]
    margins: NDArray[np.float64]
    """The logit of the true class, less the largest other logit."""
    weights: NDArray[np.float64]
    """Weights that balance the classes, so that always predicting the commonest cannot win."""
    class_count: int
    """The number of classes among the labels, and at least 2."""

    @classmethod
    def measure(cls, logits: Tensor, labels: Tensor) -> "Fit":
        weights = 1 / labels.bincount()[labels].double().numpy()
        predictions = predicted(logits).numpy()
        losses = _calibrated_losses(logits, labels, torch.from_numpy(weights))
        margins = (of_class(logits, labels) - rivals(logits, labels).amax(1)).double().nan_to_num()
        return cls(
            predictions=predictions,
            correct=predictions == labels.numpy(),
            losses=losses.numpy(),
            margins=margins.numpy(),
            weights=weights / weights.mean(),
            class_count=max(len(labels.unique()), 2),
        )

    @property
    def loss(self) -> float:
        return float((self.weights * self.losses).mean())

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def beats_guessing(self) -> bool:
        """False at chance accuracy, as under wrong labels, where no input spec is better."""
        gains = self.weights * (self.correct - 1 / self.class_count)
        return _p_of_a_gain(gains) < _SIGNIFICANCE / 10

    def is_clearly_better_than(self, other: "Fit", tests: int, *, by_margins: bool = False) -> bool:
        """Return whether this fit has significantly fewer errors, or half the loss.

        The level has Bonferroni's correction for this number of `tests`. The loss is needed on
        training images, which a network may get right under any preprocessing. A smaller gain in
        loss does not count, since many networks gain a little from larger images than they were
        trained on (Touvron et al., 2019).

        With `by_margins`, significantly larger margins count too. They are a sharper test, but fair
        only between images of one size and contrast, since those set the scale of the logits.
        """
        has_more_errors = self.weights @ self.correct < self.weights @ other.correct
        if has_more_errors or not self.beats_guessing:
            return False
        level = _SIGNIFICANCE / tests
        gains = self.weights * (self.margins - other.margins)
        if by_margins and self.loss < other.loss and _p_of_a_gain(gains) < level:
            return True
        has_half_the_loss = self.loss < other.loss / 2 and self.p_of_lower_loss(other) < level
        return has_half_the_loss or p_of_fewer_errors(self.correct, other.correct) < level

    def p_of_lower_loss(self, other: "Fit") -> float:
        return _p_of_a_gain(self.weights * (other.losses - self.losses))


def _p_of_a_gain(gains: NDArray[np.float64]) -> float:
    """Return the p-value of a one-sided paired t-test that the mean gain is above 0."""
    if len(gains) < 2 or not gains.std():
        return 0.5 ** len(gains) if (gains > 0).all() else 1
    return float(scipy.stats.t.sf(gains.mean() / scipy.stats.sem(gains), len(gains) - 1))


def p_of_fewer_errors(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float:
    """Return the p-value of McNemar's exact one-sided test that `first` is right more often."""
    gained, lost = int((first & ~second).sum()), int((second & ~first).sum())
    if not gained:
        return 1.0
    return float(scipy.stats.binomtest(gained, gained + lost, alternative="greater").pvalue)


def _calibrated_losses(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the cross-entropy after temperature scaling, so that larger logits gain nothing.

    The temperature is fitted to smoothed labels (Platt, 1999), which keeps it above zero where
    every image is right.
    """
    logits = logits.double().nan_to_num(0, 1e30, -1e30)
    logits = logits - logits.mean(1, keepdim=True)
    logits = logits / logits.std().clamp_min(1e-30)
    smoothing = 1 / (len(labels) + 2)

    def losses(temperature: Tensor, smoothing: float) -> Tensor:
        return torch.nn.functional.cross_entropy(
            logits / temperature, labels, reduction="none", label_smoothing=smoothing
        )

    best = min(_TEMPERATURES, key=lambda value: float(weights @ losses(value, smoothing)))
    return losses(best, 0)
