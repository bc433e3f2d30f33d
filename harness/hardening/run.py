"""The work of `harden` from end to end: load, train, save, and evaluate both models."""

from dataclasses import fields, replace

from harness import pipeline
from harness.analysis.results import Results
from harness.config.settings import HardenSettings, Settings
from harness.core.errors import ModelError
from harness.engine.manifest_entries import new_manifest
from harness.engine.resume.same_run import require_same_run
from harness.hardening import refusals
from harness.hardening.job import Job
from harness.loading.building import build_adapter
from harness.loading.checkpoints.hardened import own_network
from harness.loading.early_checks import check_before_training
from harness.loading.loaded_model import LoadedModel
from harness.loading.models import build_models, probe_models, train_models
from harness.loading.run_inputs import RunInputs, UserObjects, read_inputs
from harness.records.hardening import WEIGHTS_FILE, hardened_name
from harness.runtime import crashes
from harness.runtime.journal import Journal


def run(settings: HardenSettings, journal: Journal, objects: UserObjects | None = None) -> Results:
    """Harden the model unless the run folder holds the result already, and evaluate both models."""
    if folder := pipeline.given_folder(settings):
        folder.mark_outdated()
    refusals.check_settings(settings)
    inputs = read_inputs(_evaluation_settings(settings), journal, objects)
    refusals.check_inputs(inputs, folder)
    is_certified = settings.method == "certified"
    adversaries = refusals.make_adversaries(inputs, is_certified=is_certified)
    if folder:
        manifest = new_manifest(pipeline.resume_budgets(inputs, folder), journal)
        manifest.models += inputs.name_and_smoothed_names(hardened_name(inputs.sources[0].name))
        require_same_run(folder, manifest)
    loaded = _load(inputs, journal)
    refusals.check_model(loaded, adversaries, is_certified=is_certified)
    job = Job(loaded, adversaries, settings, journal)

    folder = folder or pipeline.new_folder()
    crashes.post("out", str(folder.path))
    with folder.locked():
        job.finish_in(folder)
    weights, source = folder.path / WEIGHTS_FILE, loaded.built.source
    hardened = source.hardened_by(weights)
    del job, loaded  # The evaluation builds both models anew, from what the user has.
    evaluation = replace(inputs.settings, out=str(folder.path), hardened=str(weights), fresh=False)
    # The source holds what the input trial has found, so the trial does not run again.
    inputs = replace(inputs, settings=evaluation, sources=(source, hardened))
    results = pipeline.run_on(inputs, journal)
    adapter, _, _ = build_adapter(hardened, inputs.protocols[0].data.info, settings.seed)
    return replace(results, model=own_network(adapter).eval())


def _evaluation_settings(settings: HardenSettings) -> Settings:
    """Return the settings of the evaluation, to which `--epochs` would mean a model's recipe."""
    shared = {option.name: getattr(settings, option.name) for option in fields(Settings)}
    certify = settings.certify or (("linear",) if settings.method == "certified" else ())
    return replace(Settings(**shared), preset="standard", epochs=None, certify=certify)


def _load(inputs: RunInputs, journal: Journal) -> LoadedModel:
    """Return the original model, trained and probed. Bad options for the evaluation show here."""
    groups = build_models(inputs, journal)
    check_before_training(inputs, groups)
    groups = [replace(group, surrogate=None, ensemble_members=()) for group in groups]
    (group,) = probe_models(train_models(groups, journal), journal)
    if not group.loaded_models:
        raise ModelError(" ".join(failure["message"] for failure in journal.failures))
    return group.loaded_models[0]
