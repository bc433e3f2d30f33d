"""`check`: the adapter contract, tested on a few images. Nothing is trained or written."""

from collections.abc import Iterator

import torch

from harness.analysis.findings import from_diagnosis, near_chance
from harness.core.losses import predicted
from harness.run.setup import Arena, Setup
from harness.subjects.subject import Subject

Verdict = tuple[str, str, str]
"""A check's name; ok, FAIL or skip; and what was seen or what to do."""

_IMAGES = 200
_CHECKS = {
    "outputs": (("probabilities", "predict-differs"), "logits, the same from forward and predict"),
    "gradients": (("zero-gradient", "nan-gradient", "unbounded-survivors"), "finite and useful"),
    "repeatability": (("random-output",), "the same answer every time"),
    "batch independence": (("batch-dependent",), "the same answer in any batch"),
}


def check_contract(setup: Setup) -> Iterator[tuple[str, list[Verdict]]]:
    setup.build_models(with_surrogate=False)
    for failure in setup.failures:
        yield failure["model"], [("shapes", "FAIL", failure["message"])]
    for arena in setup.arenas:
        for subject in arena.subjects:
            with setup.guarding(subject.name, arena.data.info.name):
                yield f"{subject.name} on {arena.data.info.name}", list(_verdicts(subject, arena))


def _verdicts(subject: Subject, arena: Arena) -> Iterator[Verdict]:
    trained, target = subject.load_cached(), subject.target
    subject.examine(arena.protocol.threat)
    view, indices = subject.view(arena.data.test), arena.protocol.indices[:_IMAGES]
    images, outputs = view.read(indices).to(subject.device), len(subject.classes.names)
    signals = ", ".join(subject.signals) or "none"
    yield (
        "shapes",
        "ok",
        f"{'×'.join(map(str, view.shape))} in, {outputs} classes out; signals: {signals}",
    )

    prediction = target.predict(torch.cat([images, images[:1] * 0, images[:1] * 0 + 1]))
    if any(values.isnan().any() for values in (prediction.logits, *prediction.signals.values())):
        fix = (
            "Outputs are NaN on real, black or white images. Guard divisions, roots and logarithms."
        )
        yield "range", "FAIL", fix
    else:
        yield "range", "ok", "no NaN on real, black or white images"

    findings = {finding.code: finding.message for finding in from_diagnosis(subject.diagnosis)}
    if not trained:  # an untrained network is too flat for this to mean anything
        findings.pop("unbounded-survivors", None)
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
