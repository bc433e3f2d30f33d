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
    samples, bounds = [], []
    for position, candidates in enumerate(audit.candidates.sum(1).tolist()):
        samples.append(candidates if size is None else min(size, candidates))
        expected_misses = (candidates - samples[-1]) / (samples[-1] + 1)
        bounds.append(sum(min(count, expected_misses) for count in audit.left_out(position)))
    for position, eps in enumerate(model.budgets):
        bound = sum(bounds[position:]) if audit.shares_budgets else bounds[position]
        if eps:
            yield model.names | {
                "threat": model.entry.threat,
                "eps": eps,
                "survivors": int(audit.survivors[position].sum()),
                "audited": samples[position],
                "full": int(audit.fully_attacked[position].sum()),
                "broke": int(audit.harmed(position).sum()),
                "missed_bound": float(bound),
            }
