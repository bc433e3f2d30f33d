"""The few images that a run keeps to show."""

import zipfile
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.analysis.outcomes import Outcomes
from harness.analysis.statistics import Array
from harness.records.schema import CLEAN


@dataclass(frozen=True)
class Examples:
    images: Array
    reconstructions: Array | None
    records: pd.DataFrame


def examples_of(model: Outcomes, attack: str) -> dict[float, Examples]:
    """By budget. They are the very images that were judged, in half precision."""
    found = {}
    for stem in model.entry.attacks[attack].files:
        try:
            with np.load(model.folder.examples(stem)) as file:
                stored = dict(file)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # only a first slice has any
            continue
        for at, eps in enumerate(stored["eps"].tolist()):
            records = model.clean if attack == CLEAN else model.at(attack, eps)
            drawn = (
                stored["reconstructions"][at].astype(float) if "reconstructions" in stored else None
            )
            rows = records.set_index("index").loc[stored["index"]]
            found[eps] = Examples(stored["images"][at].astype(float), drawn, rows)
    return dict(sorted(found.items()))
