"""Rows of the cost table: the passes through each model."""

from collections.abc import Iterator

from harness.analysis.accuracy import Row
from harness.records.model_records import ModelRecords

PROBE = "probe"


def cost_rows(model: ModelRecords) -> Iterator[Row]:
    """Passes are totals, counted in images. `n` is the number of evaluated images."""
    if model.entry.probe is None:  # format 1 did not count them
        return
    counts = [(name, attack.observed) for name, attack in model.entry.attacks.items()]
    for name, seen in [(PROBE, model.entry.probe), *counts]:
        passes = {"forward": seen.forward, "backward": seen.backward}
        yield model.names | {"attack": name, "n": model.dataset.evaluated} | passes
