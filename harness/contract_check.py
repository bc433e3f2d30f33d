"""The work of `check`, which tests models on a few images. Nothing is trained or written."""

from collections.abc import Iterator
from functools import partial

import torch

from harness.analysis.findings.collecting import make_finding, probe_findings
from harness.analysis.findings.model import describe_near_chance
from harness.core.losses import predicted
from harness.core.scoring import CORRECT, UNITS
from harness.loading.loaded_model import LoadedModel
from harness.loading.models import build_models
from harness.loading.run_inputs import RunInputs
from harness.protocol.data_protocol import Protocol
from harness.runtime.journal import Journal

CheckResult = tuple[str, str, str]
"""A result holds the check's name, its status (ok, FAIL or skip), and a sentence of detail."""

_IMAGES = 200
"""We chose enough images to tell a working model from chance, and few enough to take seconds."""
_CHECKS = {
    "outputs": (
        ("probabilities", "saturated-outputs", "coarse-outputs", "predict-differs"),
        "logits, the same from forward and predict",
    ),
    "gradients": (
        ("zero-gradient", "nan-gradient", "gradient-error", "unbounded-survivors"),
        "finite and useful",
    ),
    "repeatability": (("random-output",), "the same answer every time"),
    "batch independence": (("batch-dependent",), "the same answer in any batch"),
}
"""Each check has the codes of the probe's findings that fail it, and its text if it passes."""


def check_contract(inputs: RunInputs, journal: Journal) -> Iterator[tuple[str, list[CheckResult]]]:
    """Yield a title and the results of the checks for each model on each data set."""
    groups = build_models(inputs, journal, with_surrogate=False)
    for failure in journal.failures:
        yield failure["model"], [("shapes", "FAIL", failure["message"])]
    for group in groups:
        for loaded in group.loaded_models:
            results: list[CheckResult] = []
            checking = partial(results.extend, _check_model(loaded, group.protocol))
            if not journal.attempt(loaded.name, group.protocol.name, checking):
                results.append(("running", "FAIL", journal.failures[-1]["message"]))
            yield f"{loaded.name} on {group.protocol.name}", results


def _check_model(loaded: LoadedModel, protocol: Protocol) -> Iterator[CheckResult]:
    trained = loaded.weights.load_cached()
    loaded.fit_and_probe(protocol.threats)
    if not loaded.scoring.has_one_class:
        yield from _check_several_units(loaded)
        return
    view = loaded.view(protocol.data.test)
    indices = protocol.indices[:_IMAGES]
    images = view.read(indices).to(loaded.device)
    classes = len(loaded.classes.names)
    shape = "×".join(map(str, view.shape))
    signals = ", ".join(loaded.signals) or "none"
    yield "shapes", "ok", f"{shape} in, {classes} classes out; signals: {signals}"

    black = torch.zeros_like(images[:1])
    prediction = loaded.model.predict(torch.cat([images, black, black + 1]))
    if any(values.isnan().any() for values in (prediction.logits, *prediction.signals.values())):
        fix = (
            "Outputs are NaN on real, black or white images. Guard divisions, roots and logarithms."
        )
        yield "range", "FAIL", fix
    else:
        yield "range", "ok", "no NaN on real, black or white images"

    findings = {found.code: found.message for found in probe_findings(loaded.diagnosis)}
    if not trained:  # An untrained network is too flat for these two findings to mean anything.
        for code in ("unbounded-survivors", "coarse-outputs"):
            findings.pop(code, None)
    for name, (codes, passed) in _CHECKS.items():
        faults = " ".join(findings[code] for code in codes if code in findings)
        if name == "gradients" and loaded.is_black_box:
            yield name, "skip", f"it offers only {loaded.traits.offers}"
        else:
            yield name, "FAIL" if faults else "ok", faults or passed

    if (trial := loaded.built.source.trial) and trial.fits_better:
        yield "preprocessing", "FAIL", make_finding("preprocessing", trial.fits_better).message

    if not trained:
        yield "clean accuracy", "skip", f"not trained yet; run `train --models {loaded.name}`"
        return
    correct = (predicted(prediction.logits[:-2]).cpu() == loaded.labels(view, indices)).numpy()
    faults = " ".join(
        make_finding("near-chance", text).message for text in describe_near_chance(correct, classes)
    )
    passed = f"{correct.mean():.1%} of {len(correct)} images"
    yield "clean accuracy", "FAIL" if faults else "ok", faults or passed


def _check_several_units(loaded: LoadedModel) -> Iterator[CheckResult]:
    """The probe of such a model has already refused wrong shapes, randomness and no gradients."""
    yield "shapes", "ok", f"{loaded.settings.task} with {len(loaded.classes.names)} classes"
    findings = {found.code: found.message for found in probe_findings(loaded.diagnosis)}
    for name, (codes, passed) in _CHECKS.items():
        faults = " ".join(findings[code] for code in codes if code in findings)
        if name != "outputs":
            yield name, "FAIL" if faults else "ok", faults or passed
    images, truth = loaded.labelled_probe_images()
    counts = loaded.model.task.score(loaded.model.logits(images), truth)
    right, units = int(counts[CORRECT].sum()), int(counts[UNITS].sum())
    detail = f"{right:,} of {units:,} {loaded.scoring.unit}s in {len(images)} images"
    yield f"clean {loaded.scoring.measure}", "FAIL" if units and not right else "ok", detail
