"""Writing a run down, and telling whether a folder holds the same run."""

from collections.abc import Iterator
from pathlib import Path

from harness.config.files import anchor, as_command, read_config
from harness.config.settings import Settings, flag
from harness.core.errors import InputError, short_list
from harness.planning.setup import DatasetModels, Setup
from harness.records.folder import RunFolder
from harness.records.manifest import DatasetEntry, Manifest, ModelEntry
from harness.runtime.environment import describe_device, versions
from harness.subjects.subject import Subject

_HOW_IT_RAN = ("out", "workers", "scheduler", "device", "fresh")
_MUST_MATCH = ("quick", "epochs", "no_detection")


def new_manifest(setup: Setup) -> Manifest:
    given = anchor(setup.settings.given(), Path.cwd())
    settings = {name: value for name, value in given.items() if name not in _HOW_IT_RAN}
    if setup.objects.data is None and not setup.settings.dataset:
        settings["dataset"] = [setup.arenas[0].data.info.name]  # in case it fell back to digits
    typed = {name: value for name, value in setup.settings.given().items() if name in settings}
    return Manifest(
        settings=settings,
        command=as_command(settings | typed),
        models=[source.name for source in setup.sources],
        attacks=list(setup.attacks),
        norm=setup.settings.norm,
        eps_units=setup.arenas[0].protocol.units,
        seed=setup.settings.seed,
        device=describe_device(setup.device),
        versions=versions(),
        datasets=[*map(_dataset_entry, setup.arenas)],
        failures=setup.failures,
        notes=setup.notes,
    )


def _dataset_entry(arena: DatasetModels) -> DatasetEntry:
    data, info = arena.data, arena.data.info
    return DatasetEntry(
        name=info.name,
        shape=list(info.shape),
        mean=list(info.mean),
        std=list(info.std),
        class_names=list(info.class_names),
        hash=data.test.fingerprint,
        test_images=len(data.test),
        train_images=len(data.train or ()),
        evaluated=len(arena.protocol.indices),
        budgets=list(arena.protocol.budgets),
    )


def model_entry(subject: Subject) -> ModelEntry:
    return ModelEntry(
        model=subject.name,
        dataset=subject.data.info.name,
        weights_hash=subject.weights_hash,
        code_hash=subject.built.code,
        weights_file=subject.weights.path.name if subject.weights.path else None,
        parameters=sum(weight.numel() for weight in subject.built.adapter.parameters()),
        class_names=list(subject.classes.names),
        class_outputs=subject.classes.outputs.tolist(),
        signals=list(subject.signals),
        diagnosis=subject.diagnosis,
        history=subject.weights.history,
        logits_place=subject.built.adapter._logits_place,
        shape=list(subject.view(subject.data.test).shape),
    )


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
    for name in ("norm", "eps_units", "seed", "samples", *_MUST_MATCH):
        if getattr(old, name) != getattr(now, name):
            yield f"its {flag(name)} is {getattr(old, name) or 'not set'}"
    for name in ("models", "attacks", "eps"):
        if lost := set(getattr(old, name)) - set(getattr(now, name)):
            yield f"its {flag(name)} also has {short_list(sorted(lost))}"


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    for name in ("norm", "eps_units", "seed"):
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
