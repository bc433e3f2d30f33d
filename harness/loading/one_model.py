"""Loading one model for one data set, in such a way that its failure does not stop the run."""

from collections.abc import Callable
from dataclasses import replace

from harness.loading.building import build
from harness.loading.input_spec.trial import needs_trial, run_trial
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import RunInputs
from harness.loading.sources import ModelSource
from harness.loading.tasks.model import TaskModel
from harness.loading.tasks.trial import run_short_trial
from harness.protocol.data_protocol import Protocol
from harness.records.manifest import seeded_name
from harness.runtime.journal import Journal


def load_model(
    source: ModelSource, protocol: Protocol, inputs: RunInputs, journal: Journal, repeat: int = 0
) -> LoadedModel | None:
    """Build the model, and run the input trial if it needs one. Return None if the model fails."""
    settings = inputs.settings
    has_one_class = settings.scoring.has_one_class
    kind, trial = (LoadedModel, run_trial) if has_one_class else (TaskModel, run_short_trial)

    def build_and_bind(source: ModelSource) -> LoadedModel:
        built = build(source, protocol.data, replace(settings, seed=settings.seed + repeat))
        return kind(built, protocol.data, inputs.device, settings, repeat=repeat)

    def load() -> LoadedModel:
        # Messages suggest options such as --mean NAME=, which take the name of the whole series.
        loaded = build_and_bind(replace(source, name=source.given_name))
        if needs_trial(loaded):
            tried = trial(loaded, journal.messenger)
            loaded.built = replace(loaded.built, source=tried)
            if tried.input_spec != source.input_spec:
                loaded = build_and_bind(tried)
        if not repeat:
            journal.note(*(_for_whole_series(note, source) for note in loaded.notes))
        if source.name != source.given_name:
            renamed = replace(loaded.built.source, name=source.name)
            loaded.built = replace(loaded.built, name=source.name, source=renamed)
        return loaded

    return try_loading(seeded_name(source.name, settings.seed, repeat), protocol, journal, load)


def _for_whole_series(note: str, source: ModelSource) -> str:
    """Take the file's name out of a note, so that a series does not repeat it for each file."""
    if not (source.series and source.weights):
        return note
    return note.replace(source.weights.name, f"a checkpoint of {source.series.model}")


def try_loading(
    name: str, protocol: Protocol, journal: Journal, load: Callable[[], LoadedModel]
) -> LoadedModel | None:
    """Return the result of `load`, or record its failure in the journal and return None."""
    results: list[LoadedModel] = []
    journal.attempt(name, protocol.name, lambda: results.append(load()))
    return results[0] if results else None
