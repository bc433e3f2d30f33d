"""The `harden` command that a bad verdict suggests."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.analysis.comparison import READING_OPTIONS
from harness.analysis.findings.model import why_degenerate
from harness.analysis.next_steps import NextStep, change_command
from harness.analysis.units import format_eps
from harness.config.readers import as_list
from harness.config.settings import NOT_FOR_HARDEN
from harness.core.input_spec import FROM_TRANSFORM, PARTS
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords, is_correct
from harness.records.schema import WORST_CASE

_BAD_SHARE = 0.5
"""A verdict is bad if attacks break over this share of the correct images. It is our choice."""
_BY_MODEL = ("weights", "weights_key", "logits", *PARTS)
_DROPPED = (*NOT_FOR_HARDEN, "attacks", "certify", "epochs", "surrogate", "prompt", "norm", "eps")
_EXPORTS = (".onnx", ".pt2")


def suggest_hardening(
    manifest: Manifest, models: Sequence[ModelRecords], least_eps: float = 0
) -> NextStep | None:
    """Suggest hardening one model against the threats under which it does badly, if it can be.

    Args:
        manifest: The run.
        models: The records of one model, under one threat or several.
        least_eps: Each threat is trained for at its smallest bad budget from this one up.
    """
    first = models[0]
    is_zero_shot = "classified zero-shot" in first.entry.preprocessing
    if is_zero_shot or first.threat.universal or not first.scoring.has_one_class:
        return None
    text = _model_text(manifest, first.entry.model)
    diagnosis = first.entry.diagnosis
    is_trainable = first.entry.parameters and not (diagnosis.lacks_gradients or diagnosis.stand_in)
    if manifest.hardening or not (text and is_trainable) or Path(text).suffix.lower() in _EXPORTS:
        return None
    budgets = {model.entry.threat: _smallest_bad_budget(model, least_eps) for model in models}
    threats = [f"{name}:{format_eps(eps)}" for name, eps in budgets.items() if eps]
    if not threats or why_degenerate(first):
        return None
    words = f"To train a more robust {first.entry.model}:"
    if not first.dataset.train_images:
        words = f"To train a more robust {first.entry.model}, add training images and run:"
    units = manifest.eps_units if manifest.eps_units != "pixel" else None
    if not manifest.command:
        return NextStep(words, _python_call(manifest, first, threats=threats, eps_units=units))
    changes = dict.fromkeys(_DROPPED) | _only_this_pair(manifest, first, text)
    changes |= {"threats": threats, "eps_units": units}
    return NextStep(words, change_command(manifest, **changes).replace(" evaluate", " harden", 1))


def _python_call(manifest: Manifest, model: ModelRecords, **threat_options: Any) -> str:
    """Return a call with every option by which the run loaded this model and read the data."""
    settings, prefix = manifest.settings, f"{model.entry.model}="
    options = {name: settings.get(name) for name in ("classes", *READING_OPTIONS)}
    for name in _BY_MODEL:
        options[name] = next(
            (text.removeprefix(prefix) for text in _own(settings, name, prefix)), None
        )
    given = [f"{name}={value!r}" for name, value in (options | threat_options).items() if value]
    has_transform = FROM_TRANSFORM in model.entry.preprocessing
    return (
        f"harness.harden(model, data, {', '.join(['transform=transform'] * has_transform + given)})"
    )


def _own(settings: Mapping[str, Any], option: str, prefix: str) -> list[str]:
    """Return the values of a `[NAME=]VALUE...` option that apply to the model with this prefix."""
    texts = map(str, as_list(settings.get(option, ())))
    return [text for text in texts if text.startswith(prefix) or "=" not in text]


def _smallest_bad_budget(model: ModelRecords, least_eps: float) -> float | None:
    if not (model.threat.adversarial and model.has_worst_case) or model.is_targeted:
        return None
    limit = (1 - _BAD_SHARE) * is_correct(model.clean).mean()
    accuracies = zip(model.budgets, model.correct(WORST_CASE).mean(1), strict=True)
    return next((eps for eps, robust in accuracies if eps >= least_eps and robust < limit), None)


def _model_text(manifest: Manifest, name: str) -> str | None:
    """Return the value of `--models` that gave this model, if one gave only this model."""
    smoothed = {entry.model for entry in manifest.entries if entry.smoothing}
    names = [model for model in manifest.models if model not in smoothed]
    texts = manifest.settings.get("models") or names
    if manifest.series or len(texts) != len(names):
        return None
    return dict(zip(names, map(str, texts), strict=True)).get(name)


def _only_this_pair(manifest: Manifest, model: ModelRecords, text: str) -> dict[str, Any]:
    """Return the changes that leave out the run's other models and data sets."""
    settings, changes = manifest.settings, dict[str, Any]()
    if len(manifest.models) > 1 or settings.get("surrogate"):
        changes["models"] = text
        for option in settings.keys() & set(_BY_MODEL):
            changes[option] = _own(settings, option, f"{model.entry.model}=") or None
    names = [data.name for data in manifest.distinct_datasets]
    if len(names) > 1 and len(names) == len(settings["dataset"]):
        changes["dataset"] = settings["dataset"][names.index(model.dataset.name)]
    return changes
