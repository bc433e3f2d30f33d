"""Whether a folder holds the run that is asked for, or one that this run extends."""

from collections.abc import Iterator

from harness.config.files import read_config
from harness.config.settings import Settings, flag
from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.records.folder import RunFolder
from harness.records.manifest import (
    Manifest,
)

_MUST_MATCH = ("quick", "epochs", "no_detection")


def require_same_run(folder: RunFolder, new: Manifest) -> None:
    """A run may gain data sets, models, attacks and budgets. Any other change is another run."""
    old = folder.earlier_manifest()
    if not folder.stems_by_key():
        return
    differences = _differences(old, new) if old else _differences_from_config(folder, new)
    if listed := "; ".join(differences):
        raise InputError(
            f"{folder.path} holds a different run: {listed}. Give --out another folder. "
            "To extend that run, repeat its command with more models, attacks or budgets."
        )


def _differences_from_config(folder: RunFolder, new: Manifest) -> Iterator[str]:
    """For a folder that has lost its run.json. With no config either, keys keep records apart."""
    try:
        old = Settings.read(read_config(folder.config_file))
    except InputError:
        return
    now = Settings.read(new.settings)
    if canonical_name(old.threat) != canonical_name(now.threat):
        yield _threat_was(old.threat, old.threats)
    if lost_budgets := sorted(set(old.budgets) - set(now.budgets)):
        yield f"its --eps also has {short_list(lost_budgets)}"
    for name in ("eps_units", "seed", "samples", *_MUST_MATCH):
        if getattr(old, name) != getattr(now, name):
            yield f"its {flag(name)} is {getattr(old, name) or 'not set'}"
    for name in ("models", "attacks"):
        if lost := set(getattr(old, name)) - set(getattr(now, name)):
            yield f"its {flag(name)} also has {short_list(sorted(lost))}"


def _threat_was(name: str, by_threats: object) -> str:
    return f"its {'--threats' if by_threats else '--norm'} is {name}"


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    if old.norm != new.norm:
        yield _threat_was(old.norm, old.settings.get("threats"))
    for name in ("eps_units", "seed"):
        if getattr(old, name) != getattr(new, name):
            yield f"its {flag(name)} is {getattr(old, name)}"
    for name in _MUST_MATCH:
        if old.settings.get(name) != new.settings.get(name):
            yield f"its {flag(name)} is {old.settings.get(name, 'not set')}"
    for name in ("surrogate", "ood"):
        if old.settings.get(name, new.settings.get(name)) != new.settings.get(name):
            yield f"its {flag(name)} is {old.settings[name]}"
    failed = {failure["model"] for failure in old.failures if not failure["attack"]}
    broken = {failure["attack"] for failure in old.failures}
    asked = {*new.models, *(failure["model"] for failure in new.failures)}
    datasets = {dataset.name: dataset for dataset in new.datasets}
    dropped = {
        "models": set(old.models) - asked - failed,
        "attacks": set(old.attacks) - set(new.attacks) - broken,
        "data": {dataset.name for dataset in old.datasets} - datasets.keys(),
    }
    yield from (
        f"it also has the {kind} {short_list(sorted(n))}" for kind, n in dropped.items() if n
    )
    for before in old.datasets:
        if now := datasets.get(before.name):
            if before.hash != now.hash:
                yield f"its {before.name} images or labels differ"
            if before.evaluated != now.evaluated:
                yield f"it evaluates {before.evaluated:,} images"
            if lost := sorted(set(before.budgets) - set(now.budgets)):
                yield f"it also has the budgets {short_list(f'{eps:.4g}' for eps in lost)}"
