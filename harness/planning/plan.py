"""The plan: which attacks each ready model faces, in which order, and on which images."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.planning.attacks import NamedAttack
from harness.planning.inputs import Inputs
from harness.planning.models import DatasetModels, Groups
from harness.planning.presets import Condition, Stage
from harness.planning.protocol import Protocol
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
    group: DatasetModels
    subject: Subject
    stages: tuple[PlannedStage, ...]
    """One for each stage of the run. It has no steps if none of them applies to this model."""

    @property
    def protocol(self) -> Protocol:
        return self.group.protocol

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    groups: tuple[DatasetModels, ...]
    models: tuple[ModelPlan, ...]


def make_plan(inputs: Inputs, groups: Groups, journal: Journal) -> Plan:
    models = [plan_model(inputs, group, subject) for group in groups for subject in group.subjects]
    for attack in inputs.requested if inputs.settings.attacks else ():
        for subject in (model.subject for model in models):
            if attack.traits.uses("signals") and not subject.signals:
                journal.note(
                    f"{attack.name} was not run on {subject.name}, which has no signals in use."
                )
    return Plan(inputs, tuple(groups), tuple(models))


def plan_model(inputs: Inputs, group: DatasetModels, subject: Subject) -> ModelPlan:
    stages, planned = [], set[str]()
    for stage in inputs.stages:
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
    return ModelPlan(group, subject, tuple(stages))


def _applying(
    inputs: Inputs, stage: Stage, group: DatasetModels, subject: Subject
) -> Iterator[NamedAttack]:
    offered = {"surrogate": group.surrogate, "signals": subject.signals}
    for attack in (inputs.attacks[text] for text in stage.attacks if text in inputs.attacks):
        if all(present or not attack.traits.uses(need) for need, present in offered.items()):
            yield attack
            yield from attack.for_each_signal(subject.signals)
