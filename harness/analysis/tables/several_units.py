"""The columns and rows of a task that has several units in an image, such as mAP and IoU."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from harness.analysis.statistics import jackknife_interval
from harness.core.scoring import CORRECT, Verdicts
from harness.records.schema import CLEAN, WORST_CASE, Array
from harness.records.unit_records import ATTACK, UnitRecords

_NOTABLE_SHARE = 0.02
"""A further attack is named if it adds this share of the units. It is our choice."""


def metric_columns(
    model: UnitRecords, verdicts: Verdicts, *, with_intervals: bool
) -> dict[str, float]:
    """Return the task's metrics. An interval costs ten more evaluations, so it is optional."""

    def metrics(images: Array | slice) -> dict[str, float]:
        chosen = {name: values[images] for name, values in verdicts.items()}
        return model.scoring.metrics(chosen, model.data_classes)

    columns = metrics(slice(None))
    if with_intervals:
        for name, (low, high) in jackknife_interval(metrics, columns, len(model.clean)).items():
            columns |= {f"{name}_low": low, f"{name}_high": high}
    return columns


def attacked_columns(model: UnitRecords, verdicts: Verdicts, attack: str) -> dict[str, float]:
    is_headline = attack == WORST_CASE and model.threat.adversarial
    columns = metric_columns(model, verdicts, with_intervals=is_headline)
    return columns | model.scoring.changes(model.clean_verdicts, verdicts)


def class_rows(model: UnitRecords) -> Iterator[dict[str, object]]:
    """Yield a row for each class at each budget, with clean and worst-case figures."""
    scoring = model.scoring
    clean = [*scoring.by_class(model.clean_verdicts)]
    for position, eps in enumerate(model.budgets if model.attacks else model.budgets[:1]):
        attacked: Iterable[dict[str, float]] = [{}] * len(clean)
        if model.has_worst_case:
            attacked = scoring.by_class(model.verdicts(WORST_CASE)[position])
        for before, after in zip(clean, attacked, strict=True):
            row: dict[str, object] = {"label": before["label"]}
            row |= {"class": model.entry.class_names[before["label"]]}
            row |= {"threat": model.entry.threat, "eps": eps, "n": before["n"]}
            for name in ("accuracy", *scoring.class_metric_names):
                row[f"clean_{name}"] = float(before[name])
                row[f"worst_case_{name}"] = float(after.get(name, math.nan))
            yield {**model.names, **row}


def image_table(model: UnitRecords, files: "pd.Series[str] | None") -> pd.DataFrame:
    """Return a row for each image and budget, with the units that its worst version leaves."""
    indices = model.clean["index"]
    about: dict[str, object] = {**model.names, "threat": model.entry.threat, "index": indices}
    about |= {"file": None if files is None else files.reindex(indices).to_numpy()}
    about |= {"n": model.unit_counts, "clean_correct": model.clean_correct}
    if not model.has_worst_case:
        return pd.DataFrame(about | {"eps": np.nan, "correct": np.nan, "attack": None})
    tables = []
    for eps, worst in zip(model.budgets, model.verdicts(WORST_CASE), strict=True):
        attacks = np.where(worst[ATTACK] == CLEAN, np.array(None), worst[ATTACK])
        tables.append(
            pd.DataFrame(about | {"eps": eps, CORRECT: worst[CORRECT], "attack": attacks})
        )
    return pd.concat(tables, ignore_index=True)


def strongest_attacks(model: UnitRecords) -> list[str | None]:
    """Name, for each budget, the attack that left the least, and any that took many more units."""
    names = []
    for budget in range(len(model.budgets)):
        chosen: list[str] = []
        left, needed = model.clean_correct.sum(), 0.0
        while True:
            totals = {a: model.left_by([*chosen, a])[budget].sum() for a in model.attacks}
            best = min(totals, key=totals.__getitem__)
            if left - totals[best] <= needed:
                break
            chosen.append(best)
            left, needed = totals[best], _NOTABLE_SHARE * model.unit_counts.sum()
        names.append(" + ".join(chosen) or None)
    return names
