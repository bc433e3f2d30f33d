"""The report on the audit: a few sentences in the verdict, and a table."""

import math
from collections.abc import Iterator

from harness.reports.document import Table
from harness.reports.render.formatting import listing, plural
from harness.reports.view import View

_SUMMED_OVER = {"model": "models", "threat": "threats", "eps": "budgets"}


def sentence(view: View, eps: float | None) -> Iterator[str]:
    """Describe the audit at one budget, or with None, summed over all threats and budgets."""
    rows = view.rows("audit") if eps is None else view.rows("audit", eps=eps)
    if not rows["survivors"].sum():
        return
    columns = ("survivors", "audited", "full", "broke")
    survivors, audited, full, broke = (round(rows[name].sum()) for name in columns)
    summed = [words for column, words in _SUMMED_OVER.items() if len({*rows[column]}) > 1]
    left = f"The first attacks left {plural(survivors, 'image')} unbroken"
    breaks, broke_some = "break", "broke"
    if not view.scoring.has_one_class:
        units = f"{view.scoring.unit}s"
        left = f"The first attacks left some {units} right in {plural(survivors, 'image')}"
        breaks, broke_some = f"break more {units} in", f"broke more {units} in"
    left += f", summed over the {listing(summed)}" if summed else ""
    models = [model for records in view.under_each_threat for model in records]
    if any(model.entry.is_one_draw for model in models):
        left += " (for a random model, by the mean of several draws)"
    yield f"{left}."
    outcome = f"{broke_some} {broke:,}" if broke else f"{broke_some} none"
    is_shared = any(
        model.entry.audit_shares_budgets and max(model.budgets) > rows["eps"].min()
        for model in models
    )
    where = ", at its budget or a larger one" if is_shared else ""
    if not (audited or any(model.entry.audit_size for model in models)):
        yield "The time limit left no time to audit them, so the full attack may break more."
    elif full == survivors:
        yield f"An audit then ran the slower, full attack on every one{where}, and {outcome}."
    else:
        further = full - audited
        reason = "were close to breaking" + (" or had it at a larger budget" if is_shared else "")
        near = f", and on {further:,} more that {reason}" if further else ""
        if audited:
            pool = "those that a larger budget does not cover" if is_shared else "them"
            yield f"An audit ran the slower, full attack on a random {audited:,} of {pool}{near}."
        else:
            yield f"All withstood a larger budget too, where an audit fully attacked {full:,}."
        bound = math.ceil(rows["missed_bound"].sum())
        remainder = (
            f"and we expect it to {breaks} at most {bound:,} of the other {survivors - full:,}"
        )
        if any(model.entry.audit_was_cut_short for model in models):
            remainder = "but so small a sample shows little about the others"
        yield f"It {outcome} of those {full:,}, {remainder}."


def table(view: View) -> Iterator[Table]:
    records = view.lookup("audit")
    rows = [
        [
            row["model"],
            view.units.short(row["eps"]),
            *(f"{row[name]:,.0f}" for name in ("survivors", "audited", "full", "broke")),
            f"{row['missed_bound']:,.1f}",
        ]
        for row in records
    ]
    if rows:
        caption = (
            f"The audit on {view.name}. Survivors are the images that the first attacks did not "
            "break. The audit ran the full attack on a random sample of them, and measured how "
            "much more of the clean margin it removed. Other survivors got the full attack if "
            "twice the largest such gain would break them. The last column bounds the expected "
            "number of further images that the full attack would break if it ran on all."
        )
        if any(model.entry.audit_shares_budgets for model in view.models):
            caption += " An image that withstood a larger budget is not attacked again."
        if not view.scoring.has_one_class:
            caption = (
                f"The audit on {view.name}. Survivors are the images in which the first attacks "
                f"left some {view.scoring.unit}s right. The full attack ran on a random sample of "
                "them, and on all if it broke more in any. “Broken” counts the images in which it "
                "did. The last column bounds the expected number of further such images."
            )
        header = ["Model", "ε", "Survivors", "Audited", "Full attack", "Broken", "Missed, at most"]
        budgets = [row["eps"] for row in records]
        yield Table(view.file("audit"), caption, header, rows, 2, row_budgets=budgets)
