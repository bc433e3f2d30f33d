"""The plan: the attacks that each ready model faces under each threat, in order, and on what."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.core.threat import Threat
from harness.planning.attacks import NamedAttack
from harness.planning.inputs import Inputs
from harness.planning.models import DatasetModels, Groups, require_known_signals
from harness.planning.presets import Condition, Stage
from harness.planning.protocol import Protocol, Sweep
from harness.runtime.journal import Journal
from harness.subjects.subject import Subject


@dataclass(frozen=True)
class Step:
    attack: NamedAttack
    cumulative: bool
    """It sees only the images that the attacks of earlier stages left standing."""
    feeds_auc: bool


@dataclass(frozen=True)
class PlannedStage:
    steps: tuple[Step, ...]
    when: Condition | None
    """None if it is sure to run."""


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """One model under one threat."""

    group: DatasetModels
    subject: Subject
    sweep: Sweep
    stages: tuple[PlannedStage, ...]
    """One for each stage of the threat. It has no steps if none of them applies to this model."""

    @property
    def protocol(self) -> Protocol:
        return self.group.protocol

    @property
    def threat(self) -> Threat:
        return self.sweep.threat

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    groups: tuple[DatasetModels, ...]
    models: tuple[ModelPlan, ...]


def make_plan(inputs: Inputs, groups: Groups, journal: Journal) -> Plan:
    require_known_signals(inputs, groups)
    models = [
        plan_model(inputs, group, subject, sweep)
        for group in groups
        for subject in group.subjects
        for sweep in group.protocol.sweeps
    ]
    for model in one_for_each_model(models):
        journal.note(*_unmet_wishes(inputs, model.subject))
    return Plan(inputs, tuple(groups), tuple(models))


def one_for_each_model(plans: Sequence[ModelPlan]) -> list[ModelPlan]:
    """For work that is the same under every threat."""
    return [plan for plan in plans if plan.sweep is plan.protocol.sweeps[0]]


def _unmet_wishes(inputs: Inputs, subject: Subject) -> Iterator[str]:
    settings = inputs.settings
    if settings.draws and not subject.diagnosis.random:
        yield f"The outputs of {subject.name} do not look random, so it needs no --draws."
    for attack in inputs.requested if settings.attacks else ():
        if attack.traits.uses("signals") and not subject.signals:
            yield f"{attack.name} was not run on {subject.name}, which has no signals in use."
        if settings.full_budget and attack.traits.stops_at_boundary:
            yield f"{attack.name} stops at the decision boundary, even with --full-budget."
    for attack in inputs.requested if settings.target is not None else ():
        if not attack.is_built_in:
            yield f"{attack.name} aims at the target only if it reads task.goal."


def plan_model(inputs: Inputs, group: DatasetModels, subject: Subject, sweep: Sweep) -> ModelPlan:
    stages, planned = [], set[str]()
    for stage in inputs.stages[sweep.threat.name]:
        certain = stage.when.settled_by_probe(subject.diagnosis) if stage.when else True
        after_others, steps = bool(planned) and stage.on == "survivors", []
        for attack in () if certain is False else _applying(inputs, stage, group, subject):
            feeds_auc = attack.traits.feeds_auc(subject.past_boundary)
            # An AUC is over all images, so an attack that feeds one must see them all.
            cumulative = after_others and (inputs.settings.no_detection or not feeds_auc)
            if attack.name not in planned:
                planned.add(attack.name)
                steps.append(Step(attack, cumulative, feeds_auc))
        stages.append(PlannedStage(tuple(steps), None if certain else stage.when))
    return ModelPlan(group, subject, sweep, tuple(stages))


def _applying(
    inputs: Inputs, stage: Stage, group: DatasetModels, subject: Subject
) -> Iterator[NamedAttack]:
    offered = {"surrogate": group.surrogate, "signals": subject.signals}
    for attack in (inputs.attacks[text] for text in stage.attacks):
        if all(present or not attack.traits.uses(need) for need, present in offered.items()):
            yield attack
            yield from attack.for_each_signal(subject.signals)
