"""Choosing the models and the surrogates of a run, each with the options that apply to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from harness.config.settings import DEFAULT_SURROGATE, Settings, values_by_name
from harness.core.errors import InputError, ModelError, PluginError, describe
from harness.core.registry import MODELS
from harness.loading.checkpoints.hardened import read_hardening
from harness.loading.checkpoints.series import Series
from harness.loading.model_options import assign_input_specs, weights_files
from harness.loading.sources import ModelSource, named_source
from harness.models.hubs.zero_shot import may_be_zero_shot
from harness.runtime.crashes import catch_crash
from harness.runtime.journal import Journal

DEFAULT_MODELS = ("kcn", "capsnet")


def find_sources(
    settings: Settings,
    modules: Mapping[str, nn.Module],
    transform: Any,
    journal: Journal,
    *,
    plugin_failed: bool,
) -> tuple[tuple[ModelSource, ...], tuple[ModelSource, ...]]:
    """Return the sources of the evaluated models, and those of the surrogates."""
    sources: dict[str, ModelSource] = {}
    missing = []
    for text in settings.models or DEFAULT_MODELS:
        try:
            source = _resolve(text, settings, modules)
        except (InputError, ModelError) as error:
            # If a plugin failed to load, an unknown name may be one of its models. Only that model
            # then fails, and the run goes on.
            if isinstance(error, InputError) and not plugin_failed:
                raise
            missing.append((text, error))
            continue
        _add(sources, source)
    if not sources:
        raise PluginError(f"{missing[0][0]} cannot be used: {missing[0][1]}")
    for text, problem in missing:
        journal.fail(text, "", problem)

    surrogates: dict[str, ModelSource] = {}
    for text in settings.surrogate or [DEFAULT_SURROGATE]:
        source = _resolve(text, settings, modules)
        if settings.surrogate:
            # Refuse another evaluated model of this name, which would replace the surrogate.
            _add(dict(sources), source)
        elif not source.is_built_in or (text in sources and any(_paths(sources[text]))):
            # The user's file, module or plugin only happens to have the default's name.
            source = _default_surrogate(settings)
        _add(surrogates, source)
    files = weights_files(settings.weights, [*sources.values()], surrogates)
    if moving := [name for name in surrogates if isinstance(files.get(name), Series)]:
        if settings.surrogate or moving[0] not in sources:
            raise InputError(
                f"--weights gives the surrogate {moving[0]} a series of checkpoints. Give a "
                "surrogate one file, and another name than the series."
            )
        # A surrogate that changed with each new checkpoint would outdate all earlier records.
        default = _default_surrogate(settings)
        surrogates = {default.name: default}
    keys = values_by_name("weights_key", settings.weights_key, files)
    logits = values_by_name("logits", settings.logits, sources, others=surrogates)
    combined = [
        replace(
            source.with_weights(files.get(source.name)),
            weights_key=keys.get(source.name),
            logits_place=logits.get(source.name),
            prompts=settings.prompt,
        )
        for source in (*sources.values(), *surrogates.values())
    ]
    if settings.prompt and not any(_may_be_zero_shot(source, settings) for source in combined):
        raise InputError(
            "--prompt is for a CLIP or SigLIP model with no classification head, and this run has "
            "none. Remove it, or add one, such as hf:google/siglip-base-patch16-224."
        )
    count = len(sources)
    combined = assign_input_specs(settings, transform, combined[:count], combined[count:])
    return tuple(combined[:count]), tuple(combined[count:])


def hardened_source(sources: Sequence[ModelSource], file: Path) -> ModelSource:
    """Return the model that `--hardened` adds: one of the sources, with the weights in the file."""
    hardening = read_hardening(file)
    by_name = {source.name: source for source in sources}
    if hardening.model not in by_name:
        raise InputError(
            f"{file} was hardened from {hardening.model}, which is not in this run. Add that model "
            "under that name, or evaluate the file alone with --weights."
        )
    if hardening.hardened in by_name:
        raise InputError(f"--hardened needs the name '{hardening.hardened}'. Rename that model.")
    return by_name[hardening.model].hardened_by(file)


def _may_be_zero_shot(source: ModelSource, settings: Settings) -> bool:
    hub, _, identifier = source.name.partition(":")
    if not source.hub or source.weights or not (source.folder or hub.lower() == "hf"):
        return False
    return may_be_zero_shot(str(source.folder or identifier), settings.downloads_off)


def _default_surrogate(settings: Settings) -> ModelSource:
    """Return the built-in surrogate, under a name that no evaluated model has."""
    with MODELS.unshadowed():
        source = _resolve(DEFAULT_SURROGATE, settings, {})
    return replace(source, name=f"{DEFAULT_SURROGATE} (surrogate)")


def _add(sources: dict[str, ModelSource], source: ModelSource) -> None:
    first = sources.setdefault(source.name, source)
    if _paths(first) != _paths(source):
        kind = "folder" if source.folder else "file"
        raise InputError(f"Two models would be called '{source.name}'. Rename one {kind}.")


def _paths(source: ModelSource) -> list[Path | None]:
    return [path and path.resolve() for path in (source.file, source.folder)]


def _resolve(text: str, settings: Settings, modules: Mapping[str, nn.Module]) -> ModelSource:
    if (module := modules.get(text)) is not None:
        return ModelSource(text, lambda _: module)
    try:
        return catch_crash((text,), partial(named_source, text, settings.downloads_off))
    except (InputError, ModelError):
        raise
    except Exception as error:
        module_name = MODELS.choose(text).entry.module
        raise ModelError(f"{module_name} failed on import: {describe(error)}") from error
