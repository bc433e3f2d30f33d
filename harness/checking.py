"""`check`: the adapter contract, tested on a few images. Nothing is trained or written."""

from collections.abc import Iterator
from functools import partial

import torch

from harness.analysis.findings.model import from_diagnosis, near_chance
from harness.core.losses import predicted
from harness.planning.setup import DatasetModels, Setup
from harness.subjects.subject import Subject

Verdict = tuple[str, str, str]
"""A check's name; ok, FAIL or skip; and what was seen or what to do."""

_IMAGES = 200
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


def check_contract(setup: Setup) -> Iterator[tuple[str, list[Verdict]]]:
    setup.build_models(with_surrogate=False)
    for failure in setup.failures:
        yield failure["model"], [("shapes", "FAIL", failure["message"])]
    for arena in setup.arenas:
        for subject in arena.subjects:
            verdicts: list[Verdict] = []
            checking = partial(verdicts.extend, _verdicts(subject, arena))
            if not setup.attempt(subject.name, arena.data.info.name, checking):
                verdicts.append(("running", "FAIL", setup.failures[-1]["message"]))
            yield f"{subject.name} on {arena.data.info.name}", verdicts


def _verdicts(subject: Subject, arena: DatasetModels) -> Iterator[Verdict]:
    trained, model = subject.weights.load_cached(), subject.model
    subject.examine(arena.protocol.threat)
    view, indices = subject.view(arena.data.test), arena.protocol.indices[:_IMAGES]
    images, outputs = view.read(indices).to(subject.device), len(subject.classes.names)
    signals = ", ".join(subject.signals) or "none"
    yield (
        "shapes",
        "ok",
        f"{'×'.join(map(str, view.shape))} in, {outputs} classes out; signals: {signals}",
    )

    prediction = model.predict(torch.cat([images, images[:1] * 0, images[:1] * 0 + 1]))
    if any(values.isnan().any() for values in (prediction.logits, *prediction.signals.values())):
        fix = (
            "Outputs are NaN on real, black or white images. Guard divisions, roots and logarithms."
        )
        yield "range", "FAIL", fix
    else:
        yield "range", "ok", "no NaN on real, black or white images"

    findings = {finding.code: finding.message for finding in from_diagnosis(subject.diagnosis)}
    if not trained:  # an untrained network is too flat for this to mean anything
        for code in ("unbounded-survivors", "coarse-outputs"):
            findings.pop(code, None)
    for name, (codes, fine) in _CHECKS.items():
        faults = " ".join(findings[code] for code in codes if code in findings)
        yield name, "FAIL" if faults else "ok", faults or fine

    if not trained:
        yield "clean accuracy", "skip", f"not trained yet; run `train --models {subject.name}`"
        return
    correct = (predicted(prediction.logits[:-2]).cpu() == subject.labels(view, indices)).numpy()
    poor = " ".join(finding.message for finding in near_chance(correct, outputs))
    yield (
        "clean accuracy",
        "FAIL" if poor else "ok",
        poor or f"{correct.mean():.1%} of {len(correct)} images",
    )
