"""The few images that a run keeps to show."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.records.model_records import ModelRecords
from harness.records.schema import CLEAN, Array


@dataclass(frozen=True)
class Examples:
    images: Array
    reconstructions: Array | None
    records: pd.DataFrame


def examples_of(
    model: ModelRecords, attack: str, near: float | None = None
) -> dict[float, Examples]:
    """By budget, or at the one `near` a budget. They are the images judged, in half precision."""
    found: dict[float, tuple[dict[str, Array], int]] = {}
    for stored in (each for each in stored_examples(model, attack) if "eps" in each):
        found |= {eps: (stored, at) for at, eps in enumerate(stored["eps"].tolist())}
    budgets = sorted(found)
    if near is not None:
        budgets = sorted(budgets, key=lambda eps: abs(eps - near))[:1]
    return {eps: _examples(model, attack, eps, *found[eps]) for eps in budgets}


def stored_examples(model: ModelRecords, attack: str) -> Iterator[dict[str, Array]]:
    for stem in model.entry.attacks[attack].files:
        try:
            with np.load(model.folder.examples(stem)) as file:
                stored = dict(file)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # not every slice has any
            continue
        yield stored


def _examples(
    model: ModelRecords, attack: str, eps: float, stored: dict[str, Array], at: int
) -> Examples:
    records = model.clean if attack == CLEAN else model.at(attack, eps)
    drawn = stored["reconstructions"][at].astype(float) if "reconstructions" in stored else None
    rows = records.set_index("index").loc[stored["index"]]
    return Examples(stored["images"][at].astype(float), drawn, rows)
