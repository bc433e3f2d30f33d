"""Comparing a run on the device with one on the CPU, on the same weights and image by image."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from harness.records.certificates import Certificates
from harness.records.folder import RunFolder
from harness.records.model_records import ModelRecords
from harness.records.opening import open_all_records
from harness.records.schema import Array

# These shares of the images may differ. They are our choices.
_CLEAN_TOLERANCE = 0.005
"""Rounding changes a prediction only where two logits almost tie."""
_SEARCH_TOLERANCE = 0.02
"""Rounding changes the path that an attack or the optimisation of a bound takes."""


class Check(NamedTuple):
    subject: str
    figures: str
    holds: bool


def tests(results: Path) -> list[Check]:
    """Read pytest's JUnit file, since pytest's status does not show that it skipped a test."""
    cases = ElementTree.parse(results).findall(".//testcase")
    passed = sum(not {"skipped", "failure", "error"} & {part.tag for part in c} for c in cases)
    return [Check("Tests that passed", f"{passed} of {len(cases)}", 0 < passed == len(cases))]


def agreement(on_device: Path, on_cpu: Path) -> list[Check]:
    """Compare the clean predictions and the robust images of each model that the CPU evaluated."""
    found = []
    for device, cpu in _pairs(on_device, on_cpu):
        predictions = [model.clean["prediction"].to_numpy() for model in (device, cpu)]
        correct = [int(model.clean_correct.sum()) for model in (device, cpu)]
        subject = f"{device.entry.model}: clean predictions, with the number correct"
        found.append(_compare(subject, predictions, correct, _CLEAN_TOLERANCE))
        # The solver's counterexamples depend on the speed of the device.
        robust = [m.survivors([a for a in m.attacks if a != "solver"]) for m in (device, cpu)]
        found += _by_budget(device, "robust", robust)
    return found


def hardening(on_device: Path, on_cpu: Path) -> list[Check]:
    before, after = (m.survivors(m.attacks)[-1].sum() for m in _records(on_device))
    gain = Check("Robust images before and after", f"{before} and {after}", bool(after > before))
    return [gain, *agreement(on_device, on_cpu)]


def certificates(on_device: Path, on_cpu: Path) -> list[Check]:
    """The faster device settles more images, so the solver's verdicts must only not conflict."""
    ((model, reference),) = _pairs(on_device, on_cpu)
    device, cpu = both = Certificates(model), Certificates(reference)
    conflicts = (device.verified() & ~cpu.unbroken) | (cpu.verified() & ~device.unbroken)
    gains = [int((each.verified() & ~each.verified("linear")).sum()) for each in both]
    unknown = [int(each.unknown.sum()) for each in both]
    return [
        *agreement(on_device, on_cpu),
        *_by_budget(model, "verified by linear", [each.verified("linear") for each in both]),
        Check("Verified only by the solver", _both(gains), min(gains) > 0),
        Check(
            "Verified on one and broken on the other",
            f"{conflicts.sum()}; unknown: {_both(unknown)}",
            not conflicts.any(),
        ),
    ]


def _records(run: Path) -> list[ModelRecords]:
    folder = RunFolder(str(run))
    if failures := folder.finished_manifest().failures:
        raise ValueError(failures[0]["message"])
    return [*open_all_records(folder)]


def _pairs(on_device: Path, on_cpu: Path) -> Iterator[tuple[ModelRecords, ModelRecords]]:
    by_weights = {model.entry.weights_hash: model for model in _records(on_device)}
    for cpu in _records(on_cpu):
        device = by_weights.get(cpu.entry.weights_hash)
        if device is None:
            raise ValueError(f"the CPU had other weights for {cpu.entry.model}")
        if device.budgets != cpu.budgets or not device.clean["index"].equals(cpu.clean["index"]):
            raise ValueError(f"the CPU had other images or budgets for {cpu.entry.model}")
        yield device, cpu


def _by_budget(model: ModelRecords, verdict: str, grids: list[Array]) -> Iterator[Check]:
    for eps, *rows in zip(model.budgets, *grids, strict=True):
        subject = f"{model.entry.model}: {verdict} at {eps:g}"
        yield _compare(subject, rows, [int(row.sum()) for row in rows], _SEARCH_TOLERANCE)


def _compare(subject: str, verdicts: list[Array], counts: list[int], tolerance: float) -> Check:
    images, differing = len(verdicts[0]), int(np.not_equal(*verdicts).sum())
    allowed = int(tolerance * images)
    figures = f"{_both(counts)}; {differing} of {images} differ, and {allowed} may"
    return Check(subject, figures, differing <= allowed)


def _both(counts: list[int]) -> str:
    return "{} on the device, {} on the CPU".format(*counts)
