"""Checks of the probe's diagnosis. Each returns a sentence on what is wrong, or an empty string."""

from harness.records.manifest import Diagnosis

_ZERO_GRADIENT_SHARE = 0.05
"""The limit that `Diagnosis.lacks_gradients` also uses."""
_LARGE_LOGIT_SPREAD = 200
"""Logits that are this far apart count as large. The limit is our choice: in float32, softmax gives
exactly 0 to a class that is about 104 below the top."""


def gradient_error(probe: Diagnosis) -> str:
    error = probe.gradient_error.rstrip(".")
    return f"A backward pass through the model raised {error}." if error else ""


def zero_gradients(probe: Diagnosis) -> str:
    if probe.zero_gradients <= _ZERO_GRADIENT_SHARE * probe.probed:
        return ""
    cause = f" The cause: {probe.no_derivative.rstrip('.')}." if probe.no_derivative else ""
    return (
        f"The gradient is zero or missing on {probe.zero_gradients} of {probe.probed} probed "
        f"images, so gradient attacks do nothing there.{cause}{_fallback_note(probe)}"
    )


def nan_gradients(probe: Diagnosis) -> str:
    if not probe.nan_gradients:
        return ""
    return (
        f"The gradient contains NaN on {probe.nan_gradients} of {probe.probed} probed images, and "
        f"attacks read that as zero.{_fallback_note(probe)}"
    )


def coarse_outputs(probe: Diagnosis) -> str:
    if not probe.coarse or probe.offers == "labels":
        return ""
    return (
        "The scores take only a few values or move in steps, as with votes or decision trees, so "
        "an attack can hardly tell when it is getting closer. The true robust accuracy may be far "
        "below the worst case."
    )


def saturated_outputs(probe: Diagnosis) -> str:
    if not probe.saturated or probe.coarse:
        return ""
    return (
        "The scores are saturated: many sit at the same ceiling, as they do after a sigmoid for "
        f"each class.{_fallback_note(probe)}"
    )


def unbounded_survivors(probe: Diagnosis) -> str:
    if not probe.gradients_mislead or probe.lacks_gradients:
        return ""
    return (
        f"With an unbounded budget, PGD still left {probe.unbounded_survivors} of {probe.probed} "
        "probed images correct, so the gradients mislead."
    )


def probabilities(probe: Diagnosis) -> str:
    return _not_logits(probe, "probabilities")


def log_probabilities(probe: Diagnosis) -> str:
    return _not_logits(probe, "log-probabilities")


def large_logits(probe: Diagnosis) -> str:
    if probe.output == "logits" and probe.logit_spread > _LARGE_LOGIT_SPREAD:
        return (
            f"The logits are very large (they span about {probe.logit_spread:,.0f}), which makes "
            "plain cross-entropy flat."
        )
    return ""


def random_output(probe: Diagnosis) -> str:
    text = "The same image gives different outputs, so the attacks averaged over several passes."
    return text if probe.random else ""


def batch_dependent(probe: Diagnosis) -> str:
    if not probe.batch_dependent:
        return ""
    return (
        "An image's output depends on the rest of its batch, so these results depend on "
        "--batch-size."
    )


def predict_differs(probe: Diagnosis) -> str:
    if not probe.predict_differs:
        return ""
    return (
        "predict and forward give different logits, so attacks run against one classifier and are "
        "judged on another."
    )


def _not_logits(probe: Diagnosis, kind: str) -> str:
    text = (
        f"The model returns {kind}, not logits, so it was attacked through the log-probabilities."
    )
    return text if probe.output == kind and not probe.is_black_box else ""


def _fallback_note(probe: Diagnosis) -> str:
    note = " The worst case may be too high, even for a classifier, which gets attacks by queries."
    return note if probe.lacks_gradients else ""
