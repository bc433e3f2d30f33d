"""All that is checked and loaded before long work starts, so that bad input fails early."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness.config.settings import Settings
from harness.core.errors import InputError, PluginError, short_list
from harness.core.registry import ATTACKS, canonical_name
from harness.core.threat import Threat
from harness.data.loading import Loader
from harness.data.splits import Dataset
from harness.planning.attacks import NamedAttack, make_attack
from harness.planning.presets import Stage, stages_for, stages_of
from harness.planning.protocol import Protocol, protocol_for
from harness.planning.sources import find_sources
from harness.planning.threats import make_threat
from harness.runtime.environment import choose_device
from harness.runtime.journal import Journal
from harness.runtime.plugins import load_plugins
from harness.subjects.building import Source

NO_ATTACK = "none"


@dataclass(frozen=True)
class Objects:
    """What Python callers pass in place of names."""

    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    data: Any = None


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    objects: Objects
    device: torch.device
    threat: Threat
    stages: tuple[Stage, ...]
    attacks: Mapping[str, NamedAttack]
    """Those of the stages that fit the threat, by the text that names them there."""
    sources: tuple[Source, ...]
    surrogate: Source
    protocols: tuple[Protocol, ...]
    """One for each data set."""

    @property
    def requested(self) -> list[NamedAttack]:
        """The attacks that wait for no condition."""
        texts = (text for stage in self.stages if not stage.when for text in stage.attacks)
        attacks = (self.attacks[text] for text in texts if text in self.attacks)
        return list({attack.name: attack for attack in attacks}.values())


def read_inputs(settings: Settings, journal: Journal, objects: Objects | None = None) -> Inputs:
    objects = objects or Objects()
    problems = load_plugins(settings.plugin)
    journal.note(*problems)
    device = choose_device(settings.device)
    try:
        threat = make_threat(settings.threat)
        stages = _stages(settings, threat)
        attacks = _attacks(settings, stages, threat, journal)
    except InputError as error:
        if problems:
            raise PluginError(str(error)) from error
        raise
    models = find_sources(settings, objects.modules, journal, plugin_failed=bool(problems))
    protocols = _protocols(settings, threat, objects, journal)
    return Inputs(settings, objects, device, threat, tuple(stages), attacks, *models, protocols)


def _stages(settings: Settings, threat: Threat) -> list[Stage]:
    if not settings.attacks:
        return stages_of(settings.preset, threat)
    if NO_ATTACK not in map(canonical_name, settings.attacks) or ATTACKS.knows(NO_ATTACK):
        return stages_for(settings.attacks)
    if len(settings.attacks) > 1:
        raise InputError("--attacks has 'none' beside other attacks. Give one or the other.")
    return []


def _attacks(
    settings: Settings, stages: list[Stage], threat: Threat, journal: Journal
) -> dict[str, NamedAttack]:
    made = {text: make_attack(text) for stage in stages for text in stage.attacks}
    fitting = {text: attack for text, attack in made.items() if attack.fits(threat)}
    asked = [text for stage in stages if not stage.when for text in stage.attacks]
    for text in (text for text in asked if text not in fitting):
        works = (getattr(one, "__name__", one) for one in made[text].traits.threats)
        misfit = (
            f"The attack '{made[text].name}' does not work under the threat '{threat.name}', "
            f"only under {short_list(works)}."
        )
        declare = f"If it does, declare traits = harness.Traits(threats=['{threat.name}'])."
        if settings.attacks or text in threat.attacks:
            raise InputError(f"{misfit} {'Choose another.' if made[text].is_built_in else declare}")
        if not made[text].is_built_in:  # it has replaced one of the preset's
            journal.note(f"{misfit} The preset leaves it out. {declare}")
    if asked and not fitting.keys() & asked:
        raise InputError(
            f"No attack of the preset '{settings.preset}' works under the threat '{threat.name}'. "
            "Name one with --attacks, or in the threat's own `attacks`."
        )
    return fitting


def _protocols(
    settings: Settings, threat: Threat, objects: Objects, journal: Journal
) -> tuple[Protocol, ...]:
    loader = Loader(
        settings.downloads_off,
        layout=settings.layout,
        image_size=settings.image_size,
        channels=settings.channels,
        white_level=settings.white_level,
        label_column=settings.label_column,
        class_order=settings.class_order,
    )
    datasets: dict[str, Dataset] = {}
    for source in [objects.data] if objects.data is not None else settings.dataset or [None]:
        data = loader.load(source)
        name, size = data.info.name, len(data.test)
        first = datasets.setdefault(name, data)
        if first is not data and first.test.fingerprint != data.test.fingerprint:
            raise InputError(f"Two data sets would be called '{name}'. Rename one.")
        journal.note(*data.notes)
        if (settings.samples or 0) > size:
            journal.note(f"--samples is above the {size:,} test images of {name}, so all are used.")
    ood = loader.load(settings.ood) if settings.ood else None
    journal.note(*ood.notes if ood else ())
    return tuple(protocol_for(settings, threat, data, ood) for data in datasets.values())
