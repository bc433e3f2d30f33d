"""The steps that build, train and probe all models of a run. A model that fails one is left out."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from harness.core.errors import ModelError
from harness.loading.early_checks import check_group
from harness.loading.groups import DatasetModels, Groups, ModelSeed, for_each_model
from harness.loading.loaded_model import LoadedModel
from harness.loading.one_model import load_model, try_loading
from harness.loading.run_inputs import RunInputs
from harness.loading.sources import ModelSource, TrialReport
from harness.loading.surrogates import add_surrogates, finish_surrogate
from harness.protocol.data_protocol import Protocol
from harness.records.manifest import seeded_name
from harness.runtime.journal import Journal


def build_models(inputs: RunInputs, journal: Journal, *, with_surrogate: bool = True) -> Groups:
    """Build every model for every data set, and refuse settings that do not fit the models."""
    groups = []
    sources = {source.name: source for source in inputs.sources}
    for protocol in inputs.protocols:
        seeds: dict[str, list[LoadedModel | None]] = {}
        for name in _loading_order(inputs.sources):
            seeds[name] = _load_each_seed(sources[name], protocol, inputs, journal)
            # A model has one input spec, so the trial on the first data set serves the others.
            if first := seeds[name][0]:
                sources[name] = first.built.source
                sources |= _share_trial(first.built.source, sources.values())
        by_seed = {
            ModelSeed(name, repeat): model
            for name in sources
            for repeat, model in enumerate(seeds[name])
        }
        group = DatasetModels(protocol, tuple(filter(None, by_seed.values())), tuple(by_seed))
        check_group(inputs, group)
        groups.append(add_surrogates(group, inputs, journal) if with_surrogate else group)
    return groups


def _loading_order(sources: Sequence[ModelSource]) -> list[str]:
    """Start a series at its end, since an early checkpoint may be too poor for the input trial."""
    checkpoints = [source.name for source in sources if source.series]
    return [*(source.name for source in sources if not source.series), *reversed(checkpoints)]


def _share_trial(tried: ModelSource, sources: Iterable[ModelSource]) -> dict[str, ModelSource]:
    """Return a model's other checkpoints or hardened form, with the input spec of its one trial."""
    return {
        source.name: replace(source, input_spec=tried.input_spec, trial=TrialReport())
        for source in sources
        if source.given_name == tried.given_name
        and tried.trial
        and (source.hardened or not source.trial)
    }


def _load_each_seed(
    source: ModelSource, protocol: Protocol, inputs: RunInputs, journal: Journal
) -> list[LoadedModel | None]:
    load = partial(load_model, source, protocol, inputs, journal)
    first = load()
    if first and first.built.job:
        return [first, *(load(repeat) for repeat in range(1, protocol.seeds))]
    if first and protocol.seeds > 1:
        journal.note(
            f"{source.given_name} is trained already, so --seeds gives it one result and no spread."
        )
    return [first]


def further_seeds(inputs: RunInputs, groups: Groups) -> dict[str, list[str]]:
    """Return, for each data set, the names of the models that `--seeds` adds."""
    return {
        group.protocol.name: [
            seeded_name(name, inputs.settings.seed, repeat)
            for model, repeat in group.model_seeds
            if repeat
            for name in inputs.name_and_smoothed_names(model)
        ]
        for group in groups
        if group.protocol.seeds > 1
    }


def train_models(groups: Groups, journal: Journal) -> Groups:
    """Train each model that needs training, or load its cached weights."""

    def train(loaded: LoadedModel, _: Protocol) -> None:
        started = time.time()
        if loaded.settings.time_limit and not loaded.weights.load_cached():
            journal.messenger.say(f"--time-limit does not count the training of {loaded.name}.")
        loaded.weights.train(journal.messenger)
        journal.started += time.time() - started
        journal.note(*loaded.weights.notes)

    return for_each_model(groups, journal, train)


def probe_models(groups: Groups, journal: Journal) -> Groups:
    """Fit the detectors of each trained model and probe it."""
    groups = for_each_model(
        groups, journal, lambda loaded, protocol: loaded.fit_and_probe(protocol.threats)
    )
    return [finish_surrogate(group, journal) for group in groups]


def add_smoothed_models(inputs: RunInputs, groups: Groups, journal: Journal) -> Groups:
    """Insert after each model the smoothed models that `--certify smoothing` makes of it."""
    extended = []
    seed = inputs.settings.seed
    for group in groups:
        by_name = {loaded.name: loaded for loaded in group.loaded_models}
        models = []
        for base_name, repeat in group.model_seeds:
            base = by_name.get(seeded_name(base_name, seed, repeat))
            models.append(base)
            for method in inputs.smoothings:
                name = seeded_name(method.wrapped_name(base_name), seed, repeat)
                if base:
                    smooth = partial(base.smoothed, method, group.protocol.threats)
                    models.append(try_loading(name, group.protocol, journal, smooth))
                else:
                    journal.fail(name, group.protocol.name, ModelError(f"it needs {base_name}."))
        extended.append(replace(group, loaded_models=tuple(filter(None, models))))
    return extended
