"""Describing a run, its data sets, its models and its attacks for the manifest."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn

from harness.config.files import as_command, make_paths_absolute
from harness.config.settings import Settings
from harness.core.input_spec import FOUND
from harness.core.threat import Threat
from harness.core.traits import Traits
from harness.engine.items import Item
from harness.engine.worker.plugin_checks import is_plugin
from harness.loading.checkpoints.hardened import read_hardening
from harness.loading.groups import Groups
from harness.loading.model_options import as_options
from harness.loading.run_inputs import RunInputs
from harness.loading.sources import TrialReport
from harness.planning.model_plan import ModelPlan
from harness.protocol.data_protocol import Protocol, Sweep
from harness.records.manifest import (
    AttackEntry,
    DatasetEntry,
    Manifest,
    ModelEntry,
    Observed,
    SmoothingEntry,
    ThreatEntry,
)
from harness.runtime.environment import describe_device, versions
from harness.runtime.journal import Journal
from harness.training.cache import dequantised_weights

EXECUTION_OPTIONS = ("out", "workers", "scheduler", "device", "fresh", "time_limit")
"""These options are left out of the stored settings, since they do not define the run."""


def new_manifest(inputs: RunInputs, journal: Journal) -> Manifest:
    given, objects, threats = inputs.settings.given(), inputs.objects, inputs.threats
    anchored = make_paths_absolute(given, Path.cwd())
    settings = {name: value for name, value in anchored.items() if name not in EXECUTION_OPTIONS}
    if objects.data is None and not inputs.settings.dataset:
        # The default data set is stored by name, since digits replaces MNIST if that is missing.
        settings["dataset"] = [inputs.protocols[0].name]
    typed = {name: value for name, value in given.items() if name in settings}
    # No command can name objects that lived in a Python program.
    has_command = not objects.modules and objects.data is None and objects.transform is None
    return Manifest(
        settings=settings,
        command=as_command(settings | typed) if has_command else "",
        models=inputs.model_names,
        attacks=[attack.name for attack in inputs.requested_attacks],
        norm=threats[0].threat.name if len(threats) == 1 else None,
        eps_units=inputs.protocols[0].units,
        seed=inputs.settings.seed,
        device=describe_device(inputs.device),
        versions=versions(),
        threats={t.threat.name: _threat_entry(t.threat, t.group, inputs.settings) for t in threats},
        datasets=dataset_entries(inputs.protocols),
        has_paper_run=inputs.is_main_job,
        certifiers=list(dict.fromkeys(method.name for method in inputs.certifiers)),
        target=inputs.settings.target,
        series={
            series.model: {name: str(file.absolute()) for name, file in series.files.items()}
            for series in (source.series for source in inputs.sources)
            if series
        },
        hardening=next((read_hardening(s.hardened) for s in inputs.sources if s.hardened), None),
        failures=journal.failures,
        notes=journal.notes,
    )


def add_found_inputs(manifest: Manifest, groups: Groups) -> None:
    """Store the input trials' findings as options, so that the run's config states them."""
    sources = (loaded.built.source for group in groups for loaded in group.all_models)
    found = {source.given_name: source.input_spec.from_origin(FOUND) for source in sources}
    for option, values in as_options(found).items():
        manifest.settings[option] = [*manifest.settings.get(option, ()), *values]
        manifest.found_by_trial[option] = [text.rpartition("=")[0] for text in values]


def _threat_entry(threat: Threat, group: str | None, settings: Settings) -> ThreatEntry:
    return ThreatEntry(
        label="universal " * settings.universal + str(threat.label or threat.name),
        unit=str(threat.unit),
        description=str(threat.description)
        + ", in the same way on all images" * settings.universal,
        # Each budget has a universal perturbation of its own, which is scored alone.
        nested=bool(threat.nested) and not settings.universal,
        depends_on_size=bool(threat.depends_on_size),
        adversarial=bool(threat.adversarial),
        discrete=bool(threat.discrete),
        group=group,
        has_own_preset=not is_plugin(threat),
        universal=settings.universal,
    )


def dataset_entries(protocols: Iterable[Protocol]) -> list[DatasetEntry]:
    return [_dataset_entry(protocol, sweep) for protocol in protocols for sweep in protocol.sweeps]


def _dataset_entry(protocol: Protocol, sweep: Sweep) -> DatasetEntry:
    data, info = protocol.data, protocol.data.info
    return DatasetEntry(
        name=info.name,
        shape=list(info.shape),
        mean=list(info.mean),
        std=list(info.std),
        class_names=list(info.class_names),
        hash=data.test.fingerprint,
        test_images=len(data.test),
        train_images=len(data.train) if data.train and not data.train.is_unread else 0,
        evaluated=len(protocol.indices),
        budgets=list(sweep.budgets),
        threat=sweep.threat.name,
        found_budgets=list(sweep.found),
    )


def model_entry(plan: ModelPlan) -> ModelEntry:
    loaded, probing = plan.loaded, plan.loaded.probe_tally
    trial, smoothing = loaded.built.source.trial or TrialReport(), None
    if loaded.smoothing:
        base_name = loaded.name_with_seed(loaded.built.source.name)
        smoothing = SmoothingEntry(base_name, **vars(loaded.smoothing))
        trial = TrialReport()  # The input trial is reported with the base classifier.
    return ModelEntry(
        model=loaded.name,
        dataset=loaded.data.info.name,
        threat=plan.threat.name,
        seed=loaded.settings.seed + loaded.repeat,
        weights_hash=loaded.weights_hash,
        code_hash=loaded.built.code,
        weights_file=loaded.weights.path.name if loaded.weights.path else None,
        parameters=_count_parameters(loaded.built.adapter),
        class_names=list(loaded.classes.names),
        class_outputs=loaded.classes.outputs.tolist(),
        signals=list(loaded.signals),
        diagnosis=loaded.diagnosis,
        history=loaded.weights.history,
        logits_place=loaded.built.adapter._logits_path,
        shape=list(loaded.view(loaded.data.test).shape),
        preprocessing=loaded.traits.preprocessing,
        trial=trial.choice,
        fits_better=trial.fits_better,
        most_queries=plan.most_queries,
        probe=Observed(forward=probing.forward + probing.repeats, backward=probing.backward),
        draws=loaded.model.draws,
        adversarial_eps=loaded.built.job.recipe.adversarial_eps if loaded.built.job else 0,
        uncertified=dict(plan.uncertified),
        smoothing=smoothing,
        score_threshold=loaded.model.task.score_threshold,
        universal=list(plan.universal),
        audit_shares_budgets=plan.audit_shares_budgets,
    )


def _count_parameters(model: nn.Module) -> int:
    weights = dequantised_weights(model.state_dict()) | dict(model.named_parameters())
    return sum(weight.numel() for weight in weights.values())


def attack_entry(item: Item, threat: str) -> AttackEntry:
    if item.planned is None:
        return AttackEntry(Traits(threats=[threat]), feeds_auc=True)
    attack = item.planned.attack
    return AttackEntry(
        traits=replace(attack.traits, threats=[threat]),
        feeds_auc=item.planned.feeds_auc,
        after=None if item.after is None else list(item.after),
        summary=attack.summary,
        options=dict(attack.options),
        is_built_in=attack.is_built_in,
        audit_stage=item.planned.audit_stage,
    )
