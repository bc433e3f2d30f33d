"""Results for each image: the smallest budget that broke it, the attack, and the prediction."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.analysis.tables import several_units
from harness.analysis.tables.accuracy import Row
from harness.core.traits import Kind
from harness.records.certificates import Certificates
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import WORST_CASE, Array
from harness.records.unit_records import UnitRecords

_NOTABLE_SHARE = 0.02
"""Our choice of how much a further attack must add to be named. A lower share names more."""


@dataclass(frozen=True)
class FirstBreaks:
    """How each image was first broken as the budget grew. Each array has one entry per image."""

    eps: Array
    """The budget. It is 0 if the clean image meets the goal, and NaN if no attack succeeded."""
    attack: Array
    prediction: Array
    """The prediction under that attack, or −1 where there is no attack."""


def first_breaks(model: ModelRecords) -> FirstBreaks:
    count = len(model.clean)
    clean_meets_goal = model.meets_goal(model.clean["prediction"].to_numpy())
    first = FirstBreaks(
        np.where(clean_meets_goal, 0, np.nan), np.full(count, None), np.full(count, -1)
    )
    for attack in most_informative_first(model):
        broken = model.broken_by(attack)
        if model.entry.is_one_draw and model.has_worst_case:
            broken = broken & ~model.unbroken(WORST_CASE)
        positions = broken.argmax(0)
        eps = np.array(model.budgets)[positions]
        predictions = model.records(attack)["prediction"][positions, np.arange(count)]
        # Unlike `first.eps > eps`, the negated test is true for NaN, which means unbroken so far.
        earlier = broken.any(0) & ~(first.eps <= eps)
        first.eps[earlier] = eps[earlier]
        first.attack[earlier] = attack
        first.prediction[earlier] = predictions[earlier]
    return first


def most_informative_first(model: ModelRecords) -> list[str]:
    """Return the attacks in the order of `Kind`, from iterative white-box attacks down to noise."""
    return [name for kind in Kind for name in model.attacks_of_kind(kind)]


def attacks_on_all_images(model: ModelRecords) -> list[str]:
    """Return the attacks that are not cumulative, the most informative first."""
    return [name for name in most_informative_first(model) if not model.is_cumulative(name)]


def image_table(model: ModelRecords, files: "pd.Series[str] | None") -> pd.DataFrame:
    if isinstance(model, UnitRecords):
        return several_units.image_table(model, files)
    breaks, clean = first_breaks(model), model.clean
    table = pd.DataFrame(model.names | {"threat": model.entry.threat, "index": clean["index"]})
    table["file"] = None if files is None else files.reindex(clean["index"]).to_numpy()
    table["label"] = clean["label"]
    table["class"] = np.array(model.entry.class_names, object)[clean["label"]]
    table["prediction"] = clean["prediction"]
    table["eps"] = breaks.eps
    table["attack"] = breaks.attack
    predictions = pd.Series(breaks.prediction, dtype="Int64")
    table["attacked_prediction"] = predictions.where(table["attack"].notna())
    if model.entry.certificates:
        budgets = np.array(model.budgets)[:, None]
        table["proved_eps"] = np.fmax.reduce(
            np.where(Certificates(model).verified(), budgets, np.nan)
        )
    return table


def class_rows(model: ModelRecords, breaks: FirstBreaks, eps: float) -> Iterator[Row]:
    """Yield a row for each class. `turns_into` is the commonest prediction of its broken images."""
    labels, before = model.clean["label"].to_numpy(), is_correct(model.clean)
    names = model.entry.class_names
    after = model.correct(WORST_CASE)[model.budgets.index(eps)] if model.has_worst_case else None
    broken = before & (breaks.eps <= eps) & (breaks.prediction >= 0)
    for label in np.unique(labels).tolist():
        members = labels == label
        counts = np.bincount(breaks.prediction[members & broken], minlength=1)
        yield model.names | {
            "label": label,
            "class": names[label],
            "threat": model.entry.threat,
            "eps": eps,
            "n": int(members.sum()),
            "clean_accuracy": float(before[members].mean()),
            "worst_case_accuracy": None if after is None else float(after[members].mean()),
            "turns_into": names[counts.argmax()] if counts.any() else None,
            "turned": int(counts.max()),
        }


def strongest_attacks(model: ModelRecords) -> list[str | None]:
    """Name, for each budget, the attack that broke the most images and any that added many more."""
    if isinstance(model, UnitRecords):
        return several_units.strongest_attacks(model)
    attacks, breakable = most_informative_first(model), model.survivors([])[0]
    broken = np.array([~model.survivors([attack]) for attack in attacks]) & breakable
    names = []
    for uncredited in broken.swapaxes(0, 1):  # Each item is attacks × images.
        chosen: list[str] = []
        needed = 0.0
        while (counts := uncredited.sum(1)).max() > needed:
            chosen.append(attacks[counts.argmax()])
            uncredited = uncredited & ~uncredited[counts.argmax()]
            needed = _NOTABLE_SHARE * len(breakable)
        names.append(" + ".join(chosen) or None)
    return names
