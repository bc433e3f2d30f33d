"""Findings: what could make a result mislead, each saying what was seen and what to do."""

from dataclasses import dataclass

from harness.analysis.statistics import paired
from harness.records.schema import Array

MASKING = (
    "zero-gradient",
    "nan-gradient",
    "gradient-error",
    "saturated-outputs",
    "coarse-outputs",
    "unbounded-survivors",
    "black-box-beats-white-box",
    "queries-break-more",
    "one-step-beats-many",
    "accuracy-rises",
    "flat-near-images",
)
"""The codes that point to masked gradients."""
_GAP = 0.02


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str


def clearly_above(first: Array, second: Array) -> bool:
    gap = paired(first, second)
    return gap.difference > _GAP and gap.p < 0.01
