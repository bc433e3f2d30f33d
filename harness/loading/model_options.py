"""Assigning the values of `--weights`, `--mean`, `--image-size` and the like to models.

A value is written as `NAME=VALUE`, or else it is *bare*, and then the rules here choose its models.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config.channel_values import channel_values
from harness.config.patterns import is_pattern, split_weights
from harness.config.saved_folders import is_saved_model
from harness.config.settings import Settings, flag, values_by_name
from harness.core.errors import InputError, short_list, suggest
from harness.core.input_spec import PARTS, InputSpec, as_text
from harness.core.registry import canonical_name
from harness.data.labels.class_lists import read_classes
from harness.data.limits import MAX_IMAGE_SIDE
from harness.loading.checkpoints.series import Series, file_or_series
from harness.loading.input_spec.transforms import spec_from_transform
from harness.loading.sources import ModelSource

_IMAGE_FILE_PARTS = ("image_size", "resize", "transparency")
"""The options for reading image files. A bare value of one of these applies to every model."""
_PARSERS: dict[str, Callable[[str], Any]] = {
    "image_size": int,
    "mean": channel_values,
    "std": channel_values,
}


def weights_files(
    texts: Sequence[str], models: Sequence[ModelSource], others: Collection[str]
) -> dict[str, Path | Series]:
    """Return the file or series by model name. `others` are further names that may be given one."""
    known = {canonical_name(name): name for name in (*others, *(model.name for model in models))}
    given: dict[str, list[Path]] = {}
    for text in texts:
        name, file = split_weights(text)
        name = name or _model_for_bare_weights(models, file)
        if canonical_name(name) not in known:
            no_such_file = "" if file.is_file() else f", and there is no file {text}"
            if is_pattern(file):
                no_such_file = f", and {text} matches no file"
            raise InputError(
                f"--weights names '{name}', which is not in this run{no_such_file}. "
                + suggest(name, known.values())
            )
        given.setdefault(known[canonical_name(name)], []).append(file)
    return {name: file_or_series(name, paths) for name, paths in given.items()}


def _model_for_bare_weights(models: Sequence[ModelSource], file: Path) -> str:
    without_weights = [model for model in models if not (model.file or model.folder)]
    names = [model.name for model in without_weights or models]
    if len(names) != 1:
        raise InputError(
            f"--weights {file} does not say which model it is for: {short_list(names)}. Write "
            f"--weights NAME={file}."
        )
    return names[0]


def stated_input_specs(
    settings: Settings, bare_recipients: Collection[str], names: Collection[str]
) -> dict[str, InputSpec]:
    """Return the input spec that the options state for each of `names`."""
    stated: dict[str, dict[str, Any]] = {name: {} for name in names}
    for part in PARTS:
        recipients = names if part in _IMAGE_FILE_PARTS else bare_recipients
        texts = values_by_name(part, getattr(settings, part), recipients, names)
        for name in stated.keys() & texts.keys():
            stated[name][part] = _PARSERS.get(part, str)(texts[name])
    return {name: InputSpec(**parts) for name, parts in stated.items()}


def assign_input_specs(
    settings: Settings,
    transform: Any,
    models: Sequence[ModelSource],
    surrogates: Sequence[ModelSource],
) -> list[ModelSource]:
    """Return the models and then the surrogates, each with its input spec and class names.

    The sources must have their weights already, since bare values apply to fine-tuned checkpoints.
    """
    sources = [*models, *surrogates]
    recipients = [model.name for model in sources if model.file or (model.hub and model.weights)]
    if len(models) == 1:
        recipients.append(models[0].name)
    stated = stated_input_specs(settings, recipients, [source.name for source in sources])
    for part in PARTS:
        if part not in _IMAGE_FILE_PARTS:
            _require_unambiguous(flag(part), getattr(settings, part), recipients, sources)
    for source in sources:
        spec = stated[source.name]
        if (spec.image_size or 0) > MAX_IMAGE_SIDE and not source.is_built_in:
            raise InputError(
                f"--image-size {spec.image_size} is over the limit of {MAX_IMAGE_SIDE:,}. Give the "
                "size that the model was trained at."
            )
        if source.is_built_in and spec.normalises:
            raise InputError(
                f"{source.name} normalises its images itself. Give it no --mean or --std."
            )
    classes = read_classes(settings.classes) if settings.classes else None
    from_transform = InputSpec() if transform is None else spec_from_transform(transform)

    def assign(source: ModelSource) -> ModelSource:
        spec = stated[source.name]
        if source.is_built_in:
            return replace(source, input_spec=spec)
        if both := [flag(part) for part in spec.parts if part in from_transform.parts]:
            raise InputError(f"transform= says what {both[0]} does too. Give only one of them.")
        return replace(source, input_spec=spec.over(from_transform), class_names=classes)

    return [assign(source) for source in sources]


def _require_unambiguous(
    option: str, texts: Sequence[str], recipients: Sequence[str], sources: Sequence[ModelSource]
) -> None:
    """Refuse a bare value that applies to no model, or that might be meant for a saved folder."""
    if not (bare := [text for text in texts if "=" not in text]):
        return
    if not recipients:
        raise InputError(
            f"{option} is for model files and fine-tuned checkpoints, and this run has none. "
            f"For another model, write {option} {sources[0].name}={bare[0]}."
        )
    named = {canonical_name(text.rpartition("=")[0]) for text in texts}
    folders = (source.name for source in sources if source.folder and source.name not in recipients)
    if unclear := [name for name in folders if canonical_name(name) not in named]:
        raise InputError(
            f"{option} {bare[0]} does not say whether it is for the folder {unclear[0]} too. "
            f"Name each model that it is for, as in {option} {recipients[0]}={bare[0]}."
        )


def as_options(specs: Mapping[str, InputSpec]) -> dict[str, list[str]]:
    """Return the options that state these input specs, with values in the form `NAME=VALUE`."""
    options: dict[str, list[str]] = {}
    for name, spec in specs.items():
        for part, value in spec.parts.items():
            options.setdefault(part, []).append(f"{name}={as_text(value)}")
    return options


def _given_weights(source: ModelSource) -> Sequence[Path | None]:
    return source.series.given if source.series else [source.weights]


def make_explicit(settings: Settings, sources: Sequence[ModelSource]) -> Settings:
    """Name the model of each bare value, whose meaning would change if models were added."""
    named = {source.name: source for source in sources}
    options = as_options({name: source.input_spec for name, source in named.items()})
    by_name: dict[str, Any] = {
        part: tuple(values)
        for part, values in options.items()
        if part not in _IMAGE_FILE_PARTS or not getattr(settings, part)
    }

    def add_name(text: str) -> str:
        name, file = split_weights(text)
        if name:
            return text
        # Among the models with this file, the bare value belongs to one that no value names.
        explicit = {canonical_name(split_weights(other)[0]) for other in settings.weights}
        owners = [name for name, source in named.items() if file in _given_weights(source)]
        return f"{min(owners, key=lambda name: canonical_name(name) in explicit)}={text}"

    def as_path(text: str) -> str:
        is_folder = text in named and named[text].folder and is_saved_model(text)
        return f"./{text}" if is_folder else text

    return replace(
        settings,
        models=tuple(map(as_path, settings.models)),
        weights=tuple(map(add_name, settings.weights)),
        **by_name,
    )
