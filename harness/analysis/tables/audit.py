"""Rows of the audit table: how many survivors got the full attack, and what it could miss."""

from collections.abc import Iterator

from harness.analysis.tables.accuracy import Row
from harness.records.audit import audit_of
from harness.records.model_records import ModelRecords


def audit_rows(model: ModelRecords) -> Iterator[Row]:
    """Yield a row for each budget above 0.

    `missed_bound` bounds the expected number of images that the full attack would break among the
    survivors that did not get it. `records/audit.py` derives the bound.
    """
    audit, size = audit_of(model), model.entry.audit_size
    if not (audit.stages and model.has_worst_case):
        return
    for position, eps in enumerate(model.budgets):
        survivors, full = (
            int(audit.survivors[position].sum()),
            int(audit.fully_attacked[position].sum()),
        )
        audited = survivors if size is None else min(size, survivors)
        above_the_slack = (survivors - audited) / (audited + 1)
        bound = sum(min(count, above_the_slack) for count in audit.left_out(position))
        if eps:
            yield model.names | {
                "threat": model.entry.threat,
                "eps": eps,
                "survivors": survivors,
                "audited": audited,
                "full": full,
                "broke": int(audit.harmed(position).sum()),
                "missed_bound": float(bound),
            }
