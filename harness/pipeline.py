"""The work of `evaluate` from end to end: settings, models, plan, records, analysis, report."""

import tempfile
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from harness.analysis.results import Results, analyse
from harness.config.files import as_config
from harness.config.settings import Settings
from harness.core.errors import ModelError, OutOfTime
from harness.core.storage import write_json, write_text
from harness.engine.manifest_entries import add_found_inputs, dataset_entries, new_manifest
from harness.engine.pilot import pilot
from harness.engine.resume.reuse import StoredWork
from harness.engine.resume.same_run import require_same_run
from harness.engine.run import run_plan
from harness.engine.services import probe_service_again, require_queries_left, set_limits
from harness.loading.early_checks import check_before_training, require_original_of_hardened
from harness.loading.groups import Groups, for_each_model
from harness.loading.models import (
    add_smoothed_models,
    build_models,
    further_seeds,
    probe_models,
    train_models,
)
from harness.loading.run_inputs import RunInputs, UserObjects, read_inputs
from harness.planning.announcements import announce_attacks, announce_training
from harness.planning.budget_search import reuse_found_budgets, search_budgets
from harness.planning.estimate import Estimate, estimate
from harness.planning.plan import Plan, make_plan
from harness.planning.universal import fit_universal
from harness.protocol.attack_choice import choose_attacks
from harness.protocol.data_protocol import make_protocol
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest
from harness.reports.render.writing import write_reports
from harness.runtime import crashes
from harness.runtime.journal import Journal
from harness.runtime.progress import duration

_TOLERATED_OVERRUN = 1.15
"""A run explains itself if it takes this multiple of `--time-limit`. The value is our choice: the
time of the last round is only estimated, so a small overrun is not worth a message."""


def run(settings: Settings, journal: Journal, objects: UserObjects | None = None) -> Results:
    """Collect the records, analyse them and write the report."""
    return run_on(_read_inputs(settings, journal, objects), journal)


def run_on(inputs: RunInputs, journal: Journal) -> Results:
    """Do the work of `run`, on inputs that have been read already."""
    settings = inputs.settings
    folder, _ = _collect(inputs, journal)
    journal.messenger.say("Writing the report")
    results = analyse(folder)
    write_reports(results)
    taken = time.time() - journal.started
    if settings.time_limit and taken > _TOLERATED_OVERRUN * settings.time_limit:
        journal.messenger.say(
            f"The run took {duration(taken)}, which is over --time-limit. The start, the first "
            "images and the report are never cut short."
        )
    return results


def dry_run(settings: Settings, journal: Journal) -> tuple[RunInputs, list[Estimate]]:
    """Check the inputs and `--out` as a run would, and estimate the time of each step."""
    inputs = read_inputs(settings, journal)
    if settings.out:
        folder = RunFolder(settings.out)
        require_same_run(folder, new_manifest(resume_budgets(inputs, folder), journal))
    return inputs, estimate(inputs, journal, pilot)


def collect_records(
    settings: Settings, journal: Journal, objects: UserObjects | None = None
) -> tuple[RunFolder, Plan]:
    """Train, attack and store the records."""
    return _collect(_read_inputs(settings, journal, objects), journal)


def _read_inputs(settings: Settings, journal: Journal, objects: UserObjects | None) -> RunInputs:
    """Read the inputs of a run that will write.

    Earlier results in the run folder are first marked as outdated, so that no gate passes on them
    if this run is refused or fails. Nothing else is written until the input has been checked.
    """
    if folder := given_folder(settings):
        folder.mark_outdated()
    return read_inputs(settings, journal, objects)


def given_folder(settings: Settings) -> RunFolder | None:
    """Return the folder of `--out`, or the one that an attempt before a crash has made."""
    out = settings.out or crashes.recall("out")
    return RunFolder(out) if out else None


def _collect(inputs: RunInputs, journal: Journal) -> tuple[RunFolder, Plan]:
    folder = given_folder(inputs.settings)
    inputs = resume_budgets(inputs, folder)
    input_notes = list(journal.notes)
    groups, manifest = _build_and_check(inputs, folder, journal)
    folder = folder or new_folder()
    crashes.post("out", str(folder.path))
    with folder.locked():
        require_same_run(folder, manifest)  # Another job may have filled the folder meanwhile.
        add_found_inputs(manifest, groups)
        plan, stored = _prepare(inputs, groups, folder, manifest, journal)
        announce_attacks(plan, journal.messenger)
        paper_manifest = None
        if inputs.is_main_job:
            paper_manifest = _collect_paper_run(plan, folder.paper_run, journal, input_notes)
        try:
            _attack(plan, stored, manifest, journal)
        except OutOfTime:
            _keep_earlier_results(folder, journal)
            return folder, plan
        if paper_manifest:
            _save(folder.paper_run, paper_manifest)
        _save(folder, manifest)
    return folder, plan


def _build_and_check(
    inputs: RunInputs, folder: RunFolder | None, journal: Journal
) -> tuple[Groups, Manifest]:
    """Build the models, and make every refusal that is possible before training."""
    manifest = new_manifest(inputs, journal)
    if folder:
        require_same_run(folder, manifest)
        require_queries_left(folder, inputs.settings)
    groups = build_models(inputs, journal)
    manifest.further_seeds = further_seeds(inputs, groups)
    check_before_training(inputs, groups)
    _require_a_model(groups, journal)
    return groups, manifest


def _prepare(
    inputs: RunInputs, groups: Groups, folder: RunFolder, manifest: Manifest, journal: Journal
) -> tuple[Plan, StoredWork]:
    """Train and probe the models, make the plan, and open the work that the folder holds."""
    hint = "" if inputs.settings.out else f" (--out {folder.path} resumes it)"
    journal.messenger.say(f"Run folder: {folder.path}{hint}")
    # An attempt after a crash must keep the work of the attempt before it.
    is_fresh = inputs.settings.fresh and not crashes.recall("fresh")
    if not folder.stems_by_key():
        _save(folder, manifest)
    set_limits(groups, folder, afresh=is_fresh)

    announce_training(inputs, groups, journal.messenger)
    groups = probe_models(train_models(groups, journal), journal)
    groups = for_each_model(groups, journal, probe_service_again)
    _require_a_model(groups, journal)
    require_original_of_hardened(manifest.hardening, groups)
    groups = search_budgets(inputs, add_smoothed_models(inputs, groups, journal))
    manifest.datasets = dataset_entries(group.protocol for group in groups)

    plan = None
    if is_fresh:
        # The plan is made first, so that a refused plan does not cost the earlier results.
        plan = make_plan(inputs, groups, journal)
        folder.start_afresh()
        folder.paper_run.start_afresh()
        crashes.post("fresh", "done")
    stored = StoredWork(folder, journal.messenger)
    failures = len(journal.failures)
    groups = for_each_model(groups, journal, stored.replay_model)
    if plan is None or len(journal.failures) > failures:
        plan = make_plan(inputs, groups, journal)
    plan = fit_universal(plan, folder, journal)
    earlier = folder.earlier_manifest()
    if is_fresh or not (earlier and earlier.complete):  # A finished run stays readable.
        _save(folder, manifest)
    return plan, stored


def _attack(plan: Plan, stored: StoredWork, manifest: Manifest, journal: Journal) -> None:
    """Run the plan, and mark the manifest as complete."""
    run_plan(plan, stored, manifest, journal)
    if not manifest.entries:
        raise _no_model_error("No model could be evaluated.", journal)
    for protocol in plan.inputs.protocols:
        count = manifest.dataset(protocol.name, protocol.threats[0].name).evaluated
        indices = protocol.indices[:count]
        if names := protocol.data.test.file_names(indices):
            stored.folder.save_file_names(protocol.name, indices, names)
    manifest.complete = True


def _collect_paper_run(
    strong: Plan, folder: RunFolder, journal: Journal, input_notes: list[str]
) -> Manifest:
    """Run the other half of the main job: the preset `paper` on the same models and all images."""
    paper_journal = Journal(
        journal.messenger, journal.debug, notes=input_notes, failures=list(journal.failures)
    )
    with journal.messenger.muted():  # The strong run has already printed the same notes.
        inputs = _paper_inputs(strong.inputs, paper_journal)
        groups = []
        for group, protocol in zip(strong.groups, inputs.protocols, strict=True):
            unsmoothed = tuple(loaded for loaded in group.loaded_models if not loaded.smoothing)
            groups.append(replace(group, protocol=protocol, loaded_models=unsmoothed))
        plan = make_plan(inputs, groups, paper_journal)
    manifest = new_manifest(inputs, paper_journal)
    manifest.further_seeds = further_seeds(inputs, groups)
    with folder.locked():
        _attack(plan, StoredWork(folder, journal.messenger), manifest, paper_journal)
    journal.failures += [
        failure for failure in paper_journal.failures if failure not in journal.failures
    ]
    return manifest


def _paper_inputs(inputs: RunInputs, journal: Journal) -> RunInputs:
    """Return the inputs under the preset `paper`, with the data that is already loaded."""
    settings = replace(inputs.settings, preset="paper", certify=())
    stages, attacks = choose_attacks(settings, [asked.threat for asked in inputs.threats], journal)
    protocols = tuple(
        replace(
            make_protocol(settings, inputs.threats, strong.data, strong.ood), seeds=strong.seeds
        )
        for strong in inputs.protocols
    )
    return replace(
        inputs,
        settings=settings,
        stages=stages,
        attacks=attacks,
        protocols=protocols,
        certifiers=(),
        is_main_job=False,
    )


def _save(folder: RunFolder, manifest: Manifest) -> None:
    """Write the manifest, and a config file that repeats exactly what is reported."""
    reached = [entry.finished for entry in manifest.entries if entry.finished]
    samples = {"samples": max(reached)} if reached else {}  # A time limit may have cut it short.
    write_text(folder.config_file, as_config(manifest.settings | samples))
    folder.save_manifest(manifest)


def _keep_earlier_results(folder: RunFolder, journal: Journal) -> None:
    """Add a note to the earlier run's manifest, so that its report says what it lacks."""
    note = (
        "The time ran out before the added work had reached all images of the earlier run, so "
        "these are still the results of that run. Finished work is kept. Repeat the command with "
        "a longer --time-limit, or give another --out for a smaller sample."
    )
    journal.messenger.say(note)
    earlier = folder.manifest()
    if note not in earlier.notes:
        earlier.notes.append(note)
    # `save_manifest` is not used here, because it would remove the outdated mark.
    write_json(folder.manifest_file, earlier.as_json())


def resume_budgets(inputs: RunInputs, folder: RunFolder | None) -> RunInputs:
    """Return the inputs with the budgets that an earlier run in this folder has found."""
    earlier = folder.earlier_manifest() if folder and folder.stems_by_key() else None
    return reuse_found_budgets(inputs, earlier) if earlier else inputs


def _require_a_model(groups: Groups, journal: Journal) -> None:
    if not any(group.loaded_models for group in groups):
        raise _no_model_error("No model is left.", journal)


def _no_model_error(message: str, journal: Journal) -> ModelError:
    return ModelError(" ".join([message, *(failure["message"] for failure in journal.failures)]))


def new_folder() -> RunFolder:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    path = runs / f"{datetime.now().astimezone():%Y%m%d-%H%M%S}"
    try:
        path.mkdir()
    except FileExistsError:
        path = Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=runs))
    return RunFolder(path)
