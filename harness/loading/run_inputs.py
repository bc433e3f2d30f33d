"""Resolving the settings into data, attacks and model sources, so that bad input fails early."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from harness.config.settings import Settings, values_by_name
from harness.core.errors import InputError, PluginError, suggest
from harness.core.registry import canonical_name
from harness.core.task_names import CLASSIFICATION, task_part
from harness.core.threat import Threat
from harness.data.loader import Loader, data_sources
from harness.data.split_rows import NO_COLUMN
from harness.data.splits import Dataset
from harness.loading.model_choice import find_sources, hardened_source
from harness.loading.model_options import make_explicit
from harness.loading.sources import ModelSource
from harness.loading.tasks.choice import with_task
from harness.protocol.attack_choice import choose_attacks, unconditional_attacks
from harness.protocol.attacks import NamedAttack
from harness.protocol.certifiers import NamedCertifier, choose_certifiers
from harness.protocol.data_protocol import Protocol, make_protocol
from harness.protocol.presets import (
    MAIN_JOB_BUDGETS,
    MAIN_JOB_SAMPLES,
    QUICK_MAIN_JOB_SAMPLES,
    Stage,
)
from harness.protocol.task_limits import require_supported_options
from harness.protocol.threats import AskedThreat, asked_threats
from harness.runtime.environment import choose_device
from harness.runtime.journal import Journal
from harness.runtime.plugins import load_plugins, shadowing_notes
from harness.verification.contract import Certifier


@dataclass(frozen=True)
class UserObjects:
    """The objects that a Python caller passes in place of names."""

    modules: Mapping[str, Any] = field(default_factory=dict)
    data: Any = None
    transform: Any = None


@dataclass(frozen=True)
class RunInputs:
    """The settings of a run, with every name resolved and every data set opened."""

    settings: Settings
    objects: UserObjects
    device: torch.device
    threats: tuple[AskedThreat, ...]
    stages: Mapping[str, tuple[Stage, ...]]
    """The stages under each threat's name. They list only the attacks that fit that threat."""
    attacks: Mapping[str, NamedAttack]
    """The attacks, by the text that names them in the stages."""
    sources: tuple[ModelSource, ...]
    surrogates: tuple[ModelSource, ...]
    protocols: tuple[Protocol, ...]
    """One protocol for each data set."""
    certifiers: tuple[NamedCertifier, ...]
    is_main_job: bool = False
    """True if the strong attacks run on a sample, and the preset `paper` on all images."""

    @property
    def smoothings(self) -> list[Certifier]:
        return [method.smoothing for method in self.certifiers if method.smoothing]

    @property
    def model_names(self) -> list[str]:
        """The names of all models, including the smoothed ones."""
        return [name for model in self.sources for name in self.name_and_smoothed_names(model.name)]

    def name_and_smoothed_names(self, model: str) -> list[str]:
        return [model, *(method.wrapped_name(model) for method in self.smoothings)]

    @property
    def requested_attacks(self) -> list[NamedAttack]:
        """The attacks that run unconditionally under at least one adversarial threat."""
        threats = (asked.threat for asked in self.threats if asked.threat.adversarial)
        attacks = (attack for threat in threats for attack in self.requested_under(threat))
        return list({attack.name: attack for attack in attacks}.values())

    @property
    def named_attacks(self) -> list[NamedAttack]:
        """The requested attacks that come from `--attacks` rather than from the preset."""
        names = {self.attacks[text].name for text in self.settings.attacks if text in self.attacks}
        return [attack for attack in self.requested_attacks if attack.name in names]

    def requested_under(self, threat: Threat) -> list[NamedAttack]:
        return [self.attacks[text] for text in unconditional_attacks(self.stages[threat.name])]


def read_inputs(
    settings: Settings, journal: Journal, objects: UserObjects | None = None
) -> RunInputs:
    """Load the plugins and the data, and resolve every name in the settings."""
    objects = objects or UserObjects()
    problems = load_plugins(settings.plugin)
    journal.note(*problems, *shadowing_notes())
    device = choose_device(settings.device)
    is_named = objects.data is None and settings.dataset
    data = data_sources(settings.dataset) if is_named else [objects.data]
    settings = with_task(settings, data, _loader(settings), objects.modules)
    try:
        threats = asked_threats(settings)
        threat_models = [asked.threat for asked in threats]
        require_supported_options(settings, threat_models)
        stages, attacks = choose_attacks(settings, threat_models, journal)
    except InputError as error:
        if problems:
            raise PluginError(str(error)) from error
        raise
    certifiers = choose_certifiers(settings, threat_models)
    journal.names_threats = len(threats) > 1
    sources, surrogates = find_sources(
        settings, objects.modules, objects.transform, journal, plugin_failed=bool(problems)
    )
    settings = make_explicit(settings, [*sources, *surrogates])
    sources = tuple(checkpoint for source in sources for checkpoint in source.each_checkpoint())
    if settings.hardened:
        sources += (hardened_source(sources, Path(settings.hardened).expanduser()),)
    datasets, ood = _load_data(settings, data, journal)
    if is_main_job := _is_main_job(settings, sources):
        strong = _strong_attack_settings(settings)
        protocols = _protocols(strong, asked_threats(strong), datasets, ood)
    else:
        # The run stores the preset by name, so its config does not depend on a later default.
        settings = replace(settings, preset="standard") if settings.runs_standard else settings
        protocols = _protocols(settings, threats, datasets, ood)
    inputs = RunInputs(
        settings=settings,
        objects=objects,
        device=device,
        threats=tuple(threats),
        stages=stages,
        attacks=attacks,
        sources=sources,
        surrogates=surrogates,
        protocols=protocols,
        certifiers=certifiers,
        is_main_job=is_main_job,
    )
    _require_distinct_names(inputs)
    return inputs


def _is_main_job(settings: Settings, sources: Sequence[ModelSource]) -> bool:
    """Return whether all models are built in, and the user has chosen no attacks or budgets."""
    choices = {
        "preset",
        "attacks",
        "eps",
        "eps_units",
        "norm",
        "threats",
        "target",
        "time_limit",
        "hardened",
        "universal",
    }
    if not settings.scoring.has_one_class:
        return False
    return all(source.is_built_in for source in sources) and not choices & settings.given().keys()


def _strong_attack_settings(settings: Settings) -> Settings:
    usual = QUICK_MAIN_JOB_SAMPLES if settings.quick else MAIN_JOB_SAMPLES
    return replace(
        settings,
        preset="standard",
        eps=MAIN_JOB_BUDGETS,
        eps_units="normalized",
        samples=settings.samples or usual,
    )


def _require_distinct_names(inputs: RunInputs) -> None:
    """Refuse a name that `--certify` needs for its counterexamples or for a smoothed model."""
    attacks = {attack.name for attack in inputs.attacks.values()}
    clashes = [
        f"attack '{method.name}'"
        for method in inputs.certifiers
        if method.certifier.finds_counterexamples and method.name in attacks
    ]
    models = inputs.model_names
    clashes += [f"model '{name}'" for name in models if models.count(name) > 1]
    if clashes:
        raise InputError(f"--certify needs the name of the {clashes[0]} for itself. Rename it.")


def _loader(settings: Settings) -> Loader:
    return Loader(
        settings.downloads_off,
        layout=settings.layout,
        image_size=settings.common_image_size,
        channels=settings.channels,
        white_level=settings.white_level,
        label_column=settings.label_column,
        class_order=settings.class_order,
        split_column=settings.split_column,
        ignore_value=settings.ignore_value,
    )


def _load_data(
    settings: Settings, sources: Sequence[Any], journal: Journal
) -> tuple[dict[str, Dataset], Dataset | None]:
    """Return the data sets by name, and the data set of `--ood`."""
    loader = _loader(settings)
    datasets: dict[str, Dataset] = {}
    task = task_part(settings.task or CLASSIFICATION, "inputs")
    for data in (task.read(source, loader) for source in sources):
        name, size = data.info.name, len(data.test)
        first = datasets.setdefault(name, data)
        if first is not data and first.test.fingerprint != data.test.fingerprint:
            raise InputError(f"Two data sets would be called '{name}'. Rename one.")
        journal.note(*data.notes)
        if settings.universal and not data.train:
            size -= size // 2
            journal.note(
                f"{name} has no training split, so the universal perturbation is fitted on half of "
                "its images, and scored on the other half."
            )
        if (settings.samples or 0) > size:
            journal.note(f"--samples is above the {size:,} test images of {name}, so all are used.")
    # Images of any split serve as out-of-distribution data.
    ood = replace(loader, split_column=NO_COLUMN).load(settings.ood) if settings.ood else None
    if ood:
        journal.note(*ood.notes)
    return datasets, ood


def _protocols(
    settings: Settings,
    threats: Sequence[AskedThreat],
    datasets: Mapping[str, Dataset],
    ood: Dataset | None,
) -> tuple[Protocol, ...]:
    seeds = seed_counts(settings.seeds, datasets)
    return tuple(
        replace(make_protocol(settings, threats, data, ood), seeds=seeds[name])
        for name, data in datasets.items()
    )


def seed_counts(texts: Sequence[str], datasets: Collection[str]) -> dict[str, int]:
    """Return the number of training seeds for each data set, from the values of `--seeds`."""
    known = {canonical_name(name) for name in datasets}
    for name in (text.rpartition("=")[0] for text in texts):
        if name and canonical_name(name) not in known:
            raise InputError(
                f"--seeds names '{name}', which is not in this run. {suggest(name, datasets)}"
            )
    counts = values_by_name("seeds", texts, datasets)
    return {name: int(counts.get(name, 1)) for name in datasets}
