"""Refusing, in one line, the options that a run's task or `--universal` cannot serve."""

from collections.abc import Sequence

from harness.config.settings import RANDOM_TARGET, Settings, flag
from harness.core.errors import InputError
from harness.core.extras import import_extra
from harness.core.task_names import CLASSIFICATION, TASKS, task_part
from harness.core.threat import Threat

_FOR_CLASSIFIERS = (
    *("certify", "detectors", "ood", "target", "surrogate", "draws", "max_queries"),
    *("hardened", "seeds", "epochs", "prompt", "save_adversarial"),
)


def require_supported_options(settings: Settings, threats: Sequence[Threat]) -> None:
    given, task = settings.given(), settings.task or CLASSIFICATION
    for name in given:
        owners = [owner for owner in TASKS if name in task_part(owner, "inputs").options]
        if owners and task not in owners:
            listed = " and ".join(owners)
            raise InputError(f"{flag(name)} is for {listed}, and not for {task}. Remove it.")
    if settings.universal:
        _require_one_perturbation(settings, threats)
    if settings.scoring.has_one_class:
        return
    refused = [flag(name) for name in _FOR_CLASSIFIERS if name in given]
    if refused := refused + ["--preset paper"] * (settings.preset == "paper"):
        raise InputError(f"{refused[0]} works only for classification, not {task}. Remove it.")
    if not settings.models:
        raise InputError(f"The data is for {task}, so name a model for that with --models.")
    if settings.scoring.extra:
        import_extra(*settings.scoring.extra)


def _require_one_perturbation(settings: Settings, threats: Sequence[Threat]) -> None:
    if len(threats) > 1 or not threats[0].adversarial:
        raise InputError("--universal takes one threat at a time: linf, l2 or patch.")
    conflicts = {
        "--certify": settings.certify,
        "--preset paper": settings.preset == "paper",
        "--target random": settings.target == RANDOM_TARGET,
        "--surrogate": settings.surrogate,
    }
    for option in (option for option, is_given in conflicts.items() if is_given):
        raise InputError(f"{option} works on each image alone, and --universal on all. Give one.")
