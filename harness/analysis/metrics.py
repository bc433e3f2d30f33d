"""A run's figures as one flat dict, under keys that MLflow and TensorBoard accept."""

import math
import re
from collections.abc import Iterator, Mapping

import pandas as pd

from harness.analysis.tables.accuracy import Row
from harness.analysis.units import format_eps
from harness.core.storage import digest
from harness.records.completeness import gaps
from harness.records.manifest import Manifest, checkpoint_label
from harness.records.schema import WORST_CASE

_LONGEST_NAME = 40
"""With four names of this length and their hashes, a key is within MLflow's 250 characters."""
_ACCURACY = ("accuracy", "low", "high")
_REACHED = ("reached_rate", "reached_low", "reached_high")


def flat_metrics(
    tables: Mapping[str, pd.DataFrame], manifest: Manifest, *, is_outdated: bool
) -> dict[str, float]:
    """Return the metrics of tables that are already means over the training seeds."""
    metrics = {
        "complete": not (gaps(manifest) or is_outdated),
        "cut_short": manifest.was_cut_short,
        "warnings": (tables["findings"]["severity"] == "warning").sum(),
        **dict(_figures(tables, manifest)),
    }
    return {key: float(value) for key, value in metrics.items() if math.isfinite(value)}


def _figures(tables: Mapping[str, pd.DataFrame], manifest: Manifest) -> Iterator[tuple[str, float]]:
    # A mean over the seeds that happened to finish would pass for the mean over all of them.
    partial = {
        (manifest.without_seed(gap.model), gap.dataset)
        for gap in gaps(manifest)
        if manifest.further_seeds.get(gap.dataset)
    }

    def rows(table: str) -> Iterator[Row]:
        records: list[Row] = tables[table].to_dict("records")  # type: ignore[assignment]
        return (row for row in records if (row["model"], row["dataset"]) not in partial)

    for row in rows("clean"):
        yield f"images/{_subject(row, manifest)}", row["images" if "images" in row else "n"]
        yield from _with_interval("clean_accuracy", _subject(row, manifest), row, _ACCURACY)
        for name in manifest.scoring.metric_names:
            yield f"clean_{name}/{_subject(row, manifest)}", row[name]
    # A universal perturbation is weaker than one for each image, so its figures have other names.
    kind = "universal" if manifest.settings.get("universal") else "robust"
    for row in (row for row in rows("robustness") if row["attack"] == WORST_CASE):
        # Accuracy under a targeted attack overstates robustness, so it never gets that name.
        if isinstance(row.get("target"), str):
            yield from _with_interval("target_reached", _setting(row, manifest), row, _REACHED)
        else:
            yield from _with_interval(f"{kind}_accuracy", _setting(row, manifest), row, _ACCURACY)
        for name in manifest.scoring.metric_names:
            yield f"{kind}_{name}/{_setting(row, manifest)}", row[name]
    # A later method includes what the earlier ones verified, so its row replaces theirs.
    for row in rows("certified"):
        yield from _with_interval("certified_accuracy", _setting(row, manifest), row, _ACCURACY)


def _with_interval(
    measure: str, about: str, row: Row, columns: tuple[str, str, str]
) -> Iterator[tuple[str, float]]:
    value, low, high = columns
    yield f"{measure}/{about}", row[value]
    if math.isfinite(spread := row.get(f"{value}_spread", math.nan)):
        yield f"{measure}_spread/{about}", spread
    else:
        yield f"{measure}_low/{about}", row[low]
        yield f"{measure}_high/{about}", row[high]


def _subject(row: Row, manifest: Manifest) -> str:
    series = manifest.series_of(row["model"])
    model = [series, checkpoint_label(series, row["model"])] if series else [row["model"]]
    return "/".join(map(_safe, [*model, row["dataset"]]))


def _setting(row: Row, manifest: Manifest) -> str:
    eps = math.nan if row["eps"] is None else float(row["eps"])
    budget = "all" if math.isnan(eps) else _budget(eps, manifest.eps_units)
    return f"{_subject(row, manifest)}/{_safe(row['threat'])}/{budget}"


def _budget(eps: float, units: str) -> str:
    """Write 8/255 as `8_255`, and any other budget with all the digits that tell it apart."""
    levels, is_fraction, _ = format_eps(eps).partition("/")
    is_exact = is_fraction and float(levels) / 255 == eps
    text = f"{levels}_255" if is_exact else repr(eps).removesuffix(".0").replace("+", "")
    return f"{text}std" if units == "normalized" else text


def _safe(name: str) -> str:
    """Return a name as one part of a key. One that has to change gets a hash, to stay distinct."""
    safe = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{digest(name)[:6]}"
