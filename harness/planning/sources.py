"""Which models a run is of, and where the weights of each come from."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from harness.config.settings import Settings, for_each_name, split_assignment
from harness.core.errors import InputError, ModelError, PluginError, describe, suggest
from harness.core.info import DatasetInfo
from harness.core.registry import MODELS, canonical_name
from harness.runtime.crashes import watched
from harness.runtime.journal import Journal
from harness.subjects.building import Source, named_source

DEFAULT_MODELS = ("kcn", "capsnet")
DEFAULT_SURROGATE = "cnn"


def find_sources(
    settings: Settings, modules: Mapping[str, nn.Module], journal: Journal, *, plugin_failed: bool
) -> tuple[tuple[Source, ...], Source]:
    """The models, and the surrogate."""
    sources: dict[str, Source] = {}
    missing = []
    for text in settings.models or DEFAULT_MODELS:
        try:
            source = _source(text, settings, modules)
        except (InputError, ModelError) as error:
            # A name that a broken plugin would have brought is that model's failure alone.
            if isinstance(error, InputError) and not plugin_failed:
                raise
            missing.append((text, error))
            continue
        if sources.setdefault(source.name, source).file != source.file:
            raise InputError(f"Two models would be called '{source.name}'. Rename one file.")
    if not sources:
        raise PluginError(f"{missing[0][0]} cannot be used: {missing[0][1]}")
    for text, problem in missing:
        journal.fail(text, "", problem)

    surrogate = _source(settings.surrogate or DEFAULT_SURROGATE, settings, modules)
    files = _weights_files(settings, [surrogate.name, *sources])
    keys = for_each_name("weights_key", settings.weights_key, files)
    places = for_each_name("logits", settings.logits, sources, others=[surrogate.name])
    *models, surrogate = (
        replace(
            source,
            weights=files.get(source.name),
            weights_key=keys.get(source.name),
            logits_place=places.get(source.name),
        )
        for source in (*sources.values(), surrogate)
    )
    return tuple(models), surrogate


def _weights_files(settings: Settings, names: list[str]) -> dict[str, Path]:
    known = {canonical_name(name): name for name in names}
    files: dict[str, Path] = {}
    for name, file in map(split_assignment, settings.weights):
        if canonical_name(name) not in known:
            nearest = suggest(name, known.values())
            raise InputError(f"--weights names '{name}', which is not in this run. {nearest}")
        if files.setdefault(known[canonical_name(name)], file) != file:
            raise InputError(f"--weights gives '{name}' two files. Give it one.")
    return files


def _source(text: str, settings: Settings, modules: Mapping[str, nn.Module]) -> Source:
    if (module := modules.get(text)) is not None:

        def given(_: DatasetInfo) -> nn.Module:
            return module

        return Source(text, given)
    try:
        return watched((text,), partial(named_source, text, settings.downloads_off))
    except (InputError, ModelError):
        raise
    except Exception as error:
        module_name = MODELS.choose(text).entry.module
        raise ModelError(f"{module_name} failed on import: {describe(error)}") from error
