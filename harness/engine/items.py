"""Cutting a plan into work items, and the key that each is stored under."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd
from torch import Tensor

from harness import __version__
from harness.core.adapter import resize
from harness.core.registry import THREATS
from harness.core.storage import digest
from harness.data.splits import Indices, Split, array_hash
from harness.engine.work import Work
from harness.planning.plan import ModelPlan, Step
from harness.records.schema import CALIBRATION, OOD
from harness.subjects.subject import Subject

_EXAMPLE_SHARES = (0.1, 0.2, 0.3, 0.5, 1.0)
_SAMPLED_IMAGES = 8


@dataclass(eq=False)
class Item:
    """One model, one attack and one slice of images. Images are read only when it is run."""

    plan: ModelPlan
    name: str
    step: Step | None
    """None for images that are not attacked."""
    split: str
    source: Split
    start: int
    indices: Indices
    limits: Mapping[str, float] = field(default_factory=dict)
    after: Mapping[str, str] | None = None
    """For a cumulative attack: the earlier ones, each with a mark that changes when it does."""
    is_sample: bool = False

    @property
    def subject(self) -> Subject:
        return self.plan.subject

    @property
    def needs_replay(self) -> bool:
        """Whether users' code decides what the attack does."""
        own_threat = not THREATS.choose(self.plan.protocol.threat.name).entry.is_built_in
        return self.step is not None and (own_threat or not self.step.attack.is_built_in)

    def sample(self) -> "Item":
        """The attack on a few images alone, which a later run repeats to see if it has changed."""
        return replace(self, indices=self.indices[:_SAMPLED_IMAGES], after=None, is_sample=True)

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.plan.protocol.budgets if self.step else (0.0,)

    @property
    def has_examples(self) -> bool:
        return self.start == 0 and self.name not in (CALIBRATION, OOD) and self.after is None

    @property
    def saves_images(self) -> bool:
        return self.subject.settings.save_adversarial and self.step is not None

    @property
    def surrogate(self) -> Subject | None:
        transfers = self.step and self.step.attack.traits.uses("surrogate")
        return self.plan.group.surrogate if transfers else None

    @property
    def key(self) -> str:
        subject, protocol, info = self.subject, self.plan.protocol, self.plan.protocol.data.info
        return digest(
            __version__,
            (subject.fingerprint, subject.revision, subject.signals, subject.settings.seed),
            (subject.past_boundary, subject.diagnosis.random, subject.diagnosis.gradients_mislead),
            subject.settings.no_detection,
            (info.name, info.mean, info.std, self.split, self.source.fingerprint),
            array_hash(self.indices),
            (self.name, self.step and (self.step.attack.identity, protocol.threat_identity)),
            (dict(self.limits), self.after),
            (protocol.units, protocol.threat.name),
            self.surrogate and (self.surrogate.fingerprint, self.surrogate.revision),
        )

    def work(self, budgets: tuple[float, ...], images: Tensor, fallen: pd.DataFrame | None) -> Work:
        subject, protocol, surrogate = self.subject, self.plan.protocol, self.surrogate
        if self.name == OOD:
            images = _conform(images, subject.view(protocol.data.test).shape)
            labels = images.new_full((len(images),), -1).long()
        else:
            labels = subject.labels(self.source, self.indices)
        return Work(
            dataset=protocol.data.info,
            model=subject.name,
            attack=self.name,
            split=self.split,
            budgets=budgets,
            units=protocol.units,
            seed=subject.settings.seed,
            indices=self.indices,
            images=images,
            labels=labels,
            with_signals=bool(subject.signals),
            with_baselines=not subject.settings.no_detection,
            past_boundary=subject.past_boundary,
            never_give_up=subject.diagnosis.gradients_mislead,
            limits=self.limits,
            surrogate=(surrogate.name, surrogate.labels(self.source, self.indices))
            if surrogate
            else None,
            example_budgets=_example_budgets(budgets) if self.has_examples else (),
            save_images=self.saves_images,
            draws=subject.model.draws,
            fallen=fallen,
            minimises=bool(self.step and self.step.attack.traits.minimises),
            is_sample=self.is_sample,
        )


def unattacked_items(plan: ModelPlan) -> Iterator[Item]:
    for name, selection in plan.protocol.unattacked.items():
        view = plan.subject.view(selection.split)
        for start, part in _slices(plan.subject, selection.indices):
            yield Item(plan, name, None, selection.split_name, view, start, part)


def attack_items(
    plan: ModelPlan, step: Step, thresholds: Mapping[str, float], earlier: Mapping[str, str]
) -> Iterator[Item]:
    attack, limits = step.attack, {}
    if attack.traits.uses("signals"):
        limits = {name: t for name, t in thresholds.items() if attack.signal in (name, None)}
        if not limits:
            return
    view, after = plan.subject.view(plan.protocol.data.test), earlier if step.cumulative else None
    for start, part in _slices(plan.subject, plan.protocol.indices):
        yield Item(plan, attack.name, step, "test", view, start, part, limits, after)


def _slices(subject: Subject, indices: Indices) -> Iterator[tuple[int, Indices]]:
    """The size depends on the images alone, so that it never changes between runs."""
    size = min(1000, max(16, 2**22 // math.prod(subject.view(subject.data.test).shape)))
    for start in range(0, len(indices), size):
        yield start, indices[start : start + size]


def _example_budgets(budgets: tuple[float, ...]) -> tuple[float, ...]:
    if len(budgets) <= len(_EXAMPLE_SHARES):
        return budgets
    return tuple(min(budgets, key=lambda eps: abs(eps - s * budgets[-1])) for s in _EXAMPLE_SHARES)


def _conform(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Foreign images, given the evaluated data's size and channels."""
    if images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True).repeat(1, shape[0], 1, 1)
    return resize(images, shape[1:]).clamp(0, 1)
