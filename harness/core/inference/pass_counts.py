"""Counting a model's passes, and capping its queries."""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from harness.core.errors import InputError, OutOfQueries
from harness.core.storage import write_json

PROBE_QUERIES = 500
"""The queries that we set aside for loading, probing and replay, for each draw."""


@dataclass
class Tally:
    """What a model's passes have shown so far. Counts stay on the device until they are read."""

    forward: int = 0
    """The number of images in forward passes."""
    backward: int = 0
    """The number of images in backward passes."""
    in_bfloat16: int = 0
    """The forward passes that a bfloat16 copy of the model made. `forward` includes them."""
    repeats: int = 0
    """The further queries to a service, for retries and for checks on suspect answers."""
    contradictions: int = 0
    """The images on which a service showed an attack a success and then denied it, every time."""
    gradients: int = 0
    nan_gradients: Tensor | int = 0
    zero_gradients: Tensor | int = 0
    """The zero gradients in the first call, which an attack makes at or near the clean images."""
    stalled_gradients: Tensor | int = 0
    """The zero gradients of the model's attack loss, at any step, on images still correct."""
    non_probabilities: Tensor | int = 0
    """The scores outside [0, 1], from a model that was taken to return probabilities."""

    def note_gradients(self, gradient: Tensor, is_expected: Tensor | bool = True) -> None:
        if not self.gradients:
            self.zero_gradients = ((gradient.flatten(1) == 0).all(1) & is_expected).sum()
        self.gradients += len(gradient)
        self.nan_gradients = self.nan_gradients + gradient.flatten(1).sum(1).isnan().sum()

    def note_stalls(self, gradient: Tensor, is_correct: Tensor) -> None:
        stalled = is_correct & ~gradient.flatten(1).any(1)
        self.stalled_gradients = self.stalled_gradients + stalled.sum()

    def note_probabilities(self, scores: Tensor) -> None:
        # A score may lie 0.005 outside [0, 1], which allows for rounded outputs.
        self.non_probabilities = self.non_probabilities + ((scores - 0.5).abs() > 0.505).sum()


@dataclass
class QueryCap:
    """The count of queries under `--max-queries`. It spans all the commands of a run."""

    most: int
    """The most queries that the model may be sent."""
    spent: int = 0
    share: int = 0
    """The queries for one search, which is one attack on one image at one budget."""
    searches: int = 0
    """The number of searches among which the queries are shared."""
    earlier: "QueryCap | None" = None
    """The cap as the previous command left it."""
    file: Path | None = None

    @classmethod
    def stored(cls, file: Path) -> "QueryCap":
        """Read a cap from its file. A missing file gives a cap with nothing spent."""
        try:
            most, spent, share, searches = map(int, json.loads(file.read_bytes()))
        except FileNotFoundError:
            return cls(0)
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} is damaged. Delete it, to count the queries anew.") from error
        return cls(most, spent, share, searches)

    def persist_to(self, file: Path, *, afresh: bool) -> None:
        """Add the count in this file unless `afresh`, and keep the file up to date from now on."""
        self.file = file
        self.earlier = QueryCap(0) if afresh else self.stored(file)
        self.spent += self.earlier.spent
        self.allot(self.earlier.share, self.earlier.searches)

    def allot(self, share: int, searches: int) -> None:
        self.share, self.searches = share, searches
        self._save()

    def spend(self, count: int) -> None:
        """Count queries that are about to be sent, or raise `OutOfQueries`."""
        if self.spent + count > self.most:
            raise OutOfQueries(
                f"it has had {self.spent:,} queries, and --max-queries {self.most} allows no more. "
                "Finished work is kept: raise that, and give the same --out."
            )
        self.spent += count
        self._save()

    def _save(self) -> None:
        if self.file:
            write_json(self.file, [self.most, self.spent, self.share, self.searches])
