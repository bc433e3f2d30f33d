"""The report's tables. Each cell is a value from the results, as text."""

import math
from collections.abc import Iterator

from harness.core.traits import Kind
from harness.records.saved_images import FILE_FORMATS, JPEG_QUALITY
from harness.records.schema import BASELINES, WORST_CASE
from harness.reports.document import ABSENT, Table
from harness.reports.render.formatting import (
    auc_interval,
    decimal,
    listing,
    percent,
    percent_interval,
)
from harness.reports.view import Row, View, detection_attacks, has_target

_DETECTION_COUNTS = ("n", "n_successful", "n_false_alarm", "n_scored")


def uncertainty_note(view: View) -> str:
    counts = [view.seed_count(name) for name in view.names]
    notes = ["± is the standard deviation over the training seeds."] if max(counts) > 1 else []
    if min(counts) == 1:
        notes.append("Brackets give 95% confidence intervals over the test images.")
    return " ".join(notes)


def clean_summary(view: View) -> Iterator[Table]:
    clean = view.lookup("clean")
    signals = sorted({signal for row in clean for signal in row["signals"]})
    rows = [
        [
            row["model"],
            percent_interval(row, "accuracy", "low", "high", 2),
            *(decimal(row["signals"].get(signal), ".3g") for signal in signals),
            percent(row["calibration_error"], 2),
        ]
        for row in clean
    ]
    header = ["Model", "Accuracy", *(f"Mean {signal}" for signal in signals), "Calibration error"]
    caption = (
        f"The {view.images}, with no attack. Calibration error is the mean gap between "
        f"confidence and accuracy. {uncertainty_note(view)}"
    )
    yield Table(view.file("clean-images"), caption, header, rows)


def by_attack(view: View) -> Table:
    rows, budgets = [], []
    for eps in view.budgets:
        for model in view.models:
            for attack in model.scored_attacks:
                row = view.row("robustness", model=model.entry.model, attack=attack, eps=eps)
                name = f"{attack} (cumulative)" if row["cumulative"] else attack
                labels = [model.entry.model, name, view.units.short(eps)]
                targeted = [goal_cell(row)] if view.is_targeted else []
                rows.append([*labels, accuracy_cell(row), percent(row["success_rate"]), *targeted])
                budgets.append(eps)
    caption = (
        f"Each attack on {view.images}. Accuracy is over all of them, and the success rate is over "
        f"the images that are correct when clean.{view.cumulative_note()} The worst case counts "
        "an image only if it withstands all the attacks, so it can lie below each of them."
    )
    measure = view.measure.capitalize()
    if not view.scoring.has_one_class:
        caption = (
            f"Each attack on {view.images}. Its success is the share of the right "
            f"{view.scoring.unit}s that it takes away.{view.cumulative_note()} {view.rule}"
        )
    header = ["Model", "Attack", "ε", measure, "Attack success"]
    header += ["Target reached"] if view.is_targeted else []
    main = "Target reached" if view.is_targeted else measure
    return Table(view.file("attacks"), caption, header, rows, 3, row_budgets=budgets, main=main)


def radii(view: View) -> Iterator[Table]:
    rows = [
        [row["model"], row["attack"], _radius(view, row["median"]), f"{row['not_found']:.0f}"]
        for row in view.lookup("radii")
    ]
    if rows:
        caption = f"The smallest {view.units.label} perturbation found for images of {view.name}."
        header = ["Model", "Attack", "Median radius", "None found"]
        yield Table(view.file("radii"), caption, header, rows, 2)


def saved_images(view: View) -> Iterator[Table]:
    def cell(count: int, fooled: int) -> str:
        return f"{count:,.0f} ({count / fooled:.1%})" if fooled else ABSENT

    records = view.lookup("saved")
    rows = [
        [
            row["model"],
            view.units.short(row["eps"]),
            f"{row['fooled']:,.0f}",
            *(cell(row[kind], row["fooled"]) for kind in FILE_FORMATS),
        ]
        for row in records
    ]
    if rows:
        caption = (
            f"The broken images of {view.name}, and how many stay adversarial when saved as an "
            f"8-bit PNG, or as a JPEG of quality {JPEG_QUALITY}."
        )
        if not view.results.manifest.settings.get("full_budget"):
            caption += " More may do so with --full-budget, which goes past the decision boundary."
        header = ["Model", "ε", "Broken", "As PNG", "As JPEG"]
        budgets = [row["eps"] for row in records]
        yield Table(view.file("saved"), caption, header, rows, 2, row_budgets=budgets)


def cost(view: View) -> Iterator[Table]:
    def cells(model: str, work: str, forward: float, backward: float) -> list[str]:
        return [model, work, *(f"{n / view.dataset.evaluated:,.1f}" for n in (forward, backward))]

    rows, threats = [], view.results.manifest.threats
    costs = view.rows("cost")
    if len(threats) > 1:
        names = {name: threat.group or threat.label for name, threat in threats.items()}
        under = costs["threat"].map(lambda name: f" ({names[name]})" if name in names else "")
        costs = costs.assign(attack=costs["attack"] + under)
    for model, model_costs in costs.groupby("model", sort=False):
        sums = (
            model_costs.groupby("attack", sort=False)[["forward", "backward"]].sum().reset_index()
        )
        rows += [cells(str(model), *row) for row in sums.values]
        rows.append(
            cells(str(model), "total", model_costs["forward"].sum(), model_costs["backward"].sum())
        )
    if rows:
        caption = (
            f"Passes through each model per evaluated image of {view.name}, summed over all "
            "budgets. They include the passes that check each attack's result, but not training, "
            "or passes through another model for a transfer attack."
        )
        header = ["Model", "Work", "Forward", "Backward"]
        yield Table(view.file("passes"), caption, header, rows, 2)


def pooled_auc(view: View) -> Iterator[Table]:
    pooled, rows = view.rows("detection", eps=None), []
    for model in view.models:
        name, pair = model.entry.model, detection_attacks(model)
        for signal in model.detectors.names:
            key = {"model": name, "signal": signal, "eps": None}
            cells = [auc_interval(view.row("detection", attack=attack, **key)) for attack in pair]
            if cells != [ABSENT, ABSENT]:
                rows.append([name, signal_cell(signal), pair[0] or ABSENT, *cells])
    if rows:
        caption = (
            f"AUC of each signal on {pooled['n'].max():,.0f} images of {view.name}, clean "
            "against attacked, pooled over all budgets above 0. Chance is 0.5. Black-box is the "
            f"transfer attack. {uncertainty_note(view)}"
        )
        direct = [(model, detection_attacks(model)[0]) for model in view.models]
        by_queries = any(name and model.kind(name) is Kind.QUERY for model, name in direct)
        side = "Direct" if by_queries else "White-box"
        header = ["Model", "Signal", f"{side} attack", side, "Black-box"]
        yield Table(view.file("pooled-auc"), caption, header, rows, 3, main=side)


def at_threshold(view: View) -> Iterator[Table]:
    records = [row for row in view.lookup("detection") if row["eps"] in view.budgets]
    records.sort(key=lambda row: row["attack"] != WORST_CASE)
    rows = [
        [
            row["model"],
            row["attack"],
            signal_cell(row["signal"]),
            view.units.short(row["eps"]),
            auc_interval(row),
            decimal(row.get("auc_successful")),
            percent(row["false_alarm_rate"]),
            percent(row["detection_rate"]),
            percent_interval(
                row, "wrong_and_unflagged", "wrong_and_unflagged_low", "wrong_and_unflagged_high"
            ),
            " / ".join(decimal(row.get(column), ",.0f") for column in _DETECTION_COUNTS),
        ]
        for row in records
    ]
    if rows:
        caption = (
            f"Detection on {view.images}. Each signal has one threshold, set for 5% false alarms "
            "on other clean images. The attacker wins on an image that is wrong and unflagged. "
            f"{_worst_case_note(view, records)}The last column gives four numbers of images: "
            "one for each of the two AUCs, one for the false alarms, and one for the last two "
            "rates."
        )
        header = ["Model", "Attack", "Signal", "ε", "AUC", "AUC, successful only", "False alarms"]
        main, budgets = "Wrong and unflagged", [row["eps"] for row in records]
        header += ["Flagged", main, "Images"]
        name = view.file("thresholds")
        yield Table(name, caption, header, rows, 4, row_budgets=budgets, main=main)


def _worst_case_note(view: View, records: list[Row]) -> str:
    """Explain how the worst case can exceed the row of every attack in the table."""
    listed = {row["attack"] for row in records}
    if WORST_CASE not in listed:
        return ""
    smaller = " or a smaller one" if view.models[0].threat.nested else ""
    note = (
        "The worst case can be far above every attack's row, because it counts an image that is "
        f"wrong and unflagged when clean, or under any attack at this budget{smaller}. "
    )
    if unlisted := [attack for attack in view.attacks if attack not in listed]:
        note += (
            "It also counts the attacks that have no row here, because they saw only some images "
            f"or stopped at the decision boundary: {listing(unlisted, None)}. "
        )
    if smaller:
        note += "A smaller perturbation is often harder to flag. "
    return note


def out_of_distribution(view: View) -> Iterator[Table]:
    records = view.lookup("ood")
    rows = [
        [r["model"], signal_cell(r["signal"]), auc_interval(r), percent(r["detection_rate"])]
        for r in records
    ]
    if rows:
        other = f"{records[0]['n']:,} images of {records[0]['other']}"
        caption = f"Out-of-distribution detection: {other} against clean {view.name}."
        yield Table(view.file("ood"), caption, ["Model", "Signal", "AUC", "Flagged"], rows, 2)


def _radius(view: View, median: float) -> str:
    return view.units.long(median) if math.isfinite(median) else "none found for most images"


def goal_cell(row: Row) -> str:
    """Format the targeted success rate, or the accuracy if there is no target."""
    if not has_target(row):
        return accuracy_cell(row)
    return percent_interval(row, "reached_rate", "reached_low", "reached_high")


def accuracy_cell(row: Row) -> str:
    return percent_interval(row, "accuracy", "low", "high")


def signal_cell(name: str) -> str:
    return f"{name} (baseline)" if name in BASELINES else name
