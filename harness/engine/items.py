"""Cutting a plan into work items, and the key under which each item is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from harness import __version__
from harness.core.adapter import resize
from harness.core.attack import Attack
from harness.core.goal import Goal
from harness.core.storage import digest
from harness.data.splits import Indices, Split, array_hash
from harness.engine.executors.work import CertificationTask, Work
from harness.engine.worker.examples import gallery_budgets, slices_with_first_broken
from harness.engine.worker.plugin_checks import is_plugin
from harness.loading.loaded_model import LoadedModel
from harness.loading.slicing import require_one_slice, same_size_slices, slice_size
from harness.loading.targets import translate_targets
from harness.planning.model_plan import ModelPlan, PlannedAttack
from harness.protocol.certifiers import NamedCertifier
from harness.protocol.data_protocol import Selection
from harness.records.drawings import DRAWN_IMAGES
from harness.records.schema import CALIBRATION, CLEAN, NO_THREAT, OOD

_REPLAYED_IMAGES = 8
"""A plugin's attack is replayed on this many images. It is our choice: more images would notice a
rarer change, and would slow down every resumed run."""


class AttackId(NamedTuple):
    """The model, threat model and attack that the work items of all slices have in common."""

    loaded: LoadedModel
    threat: str
    name: str


@dataclass(eq=False)
class Item:
    """One model, one attack and one slice of images. The images are read only when it runs."""

    plan: ModelPlan
    name: str
    planned: PlannedAttack | None
    """The attack, or None for unattacked images, whose records serve every threat model."""
    _: KW_ONLY
    source: Split
    start: int
    """The position of the slice's first image among the run's images."""
    indices: Indices
    split: str = "test"
    limits: Mapping[str, float] = field(default_factory=dict)
    """The detectors' thresholds, for an attack that tries to evade them."""
    after: Mapping[str, str] | None = None
    """For a cumulative attack, the earlier attacks with their `ModelState.revisions`."""
    is_replay: bool = False
    unshared_attack: Attack | None = None

    @property
    def loaded(self) -> LoadedModel:
        return self.plan.loaded

    @property
    def attack_id(self) -> AttackId:
        threat = self.plan.threat.name if self.planned else NO_THREAT
        return AttackId(self.loaded, threat, self.name)

    @property
    def needs_replay(self) -> bool:
        """Whether a user's code, which the key cannot cover, determines what the attack does."""
        if self.planned is None:
            return False
        return is_plugin(self.plan.threat) or not self.planned.attack.is_built_in

    def as_replay(self) -> "Item":
        """Return the attack on a few images only, which a later run repeats to detect a change."""
        return replace(self, indices=self.indices[:_REPLAYED_IMAGES], after=None, is_replay=True)

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.plan.sweep.budgets if self.planned else (0.0,)

    @property
    def keeps_gallery(self) -> bool:
        is_first = self.start == 0 and self.after is None
        return is_first and self.name not in (CALIBRATION, OOD) and not self.keeps_drawings

    @property
    def keeps_drawings(self) -> bool:
        """Whether the task draws the report's pictures. A classifier's come from its records."""
        return not self.loaded.scoring.has_one_class

    @property
    def keeps_first_broken(self) -> bool:
        is_attack = self.planned is not None and self.plan.threat.adversarial
        slice_count = slices_with_first_broken(self.source.shape)
        is_early = self.start < slice_count * slice_size(self.loaded)
        return is_attack and is_early and not self.keeps_drawings

    @property
    def saves_images(self) -> bool:
        return self.loaded.settings.save_adversarial and self.planned is not None

    @property
    def surrogate(self) -> LoadedModel | None:
        is_transfer = self.planned and self.planned.attack.traits.uses("surrogate")
        return self.plan.group.surrogate if is_transfer else None

    @property
    def is_targeted(self) -> bool:
        """Whether the records hold targets. The clean records do too, for the analysis."""
        if self.loaded.settings.target is None:
            return False
        return self.plan.threat.adversarial if self.planned else self.name not in (CALIBRATION, OOD)

    @property
    def most_queries(self) -> int | None:
        return self.plan.most_queries if self.planned and self.planned.searches_by_queries else None

    @property
    def after_gradients(self) -> bool:
        return bool(self.planned and self.planned.after_gradients)

    @property
    def copy_dtype(self) -> torch.dtype | None:
        return self.plan.copy_dtype(self.planned) if self.planned else None

    @property
    def key(self) -> str:
        """A hash of everything that determines the item's records, except the budgets."""
        loaded, protocol, info = self.loaded, self.plan.protocol, self.plan.protocol.data.info
        attack = self.planned and (self.planned.attack.identity, self.plan.sweep.threat_identity)
        return digest(
            __version__,
            (loaded.fingerprint, loaded.revision, loaded.signals, loaded.settings.seed),
            (loaded.past_boundary, loaded.diagnosis.random, loaded.diagnosis.gradients_mislead),
            (loaded.settings.no_detection, loaded.model.draws),
            self.is_targeted and loaded.settings.target,
            (info.name, info.mean, info.std, self.split, self.source.fingerprint),
            self._images_key(),
            (self.name, attack),
            (dict(self.limits), self.most_queries, self.after_gradients),
            self.copy_dtype == torch.bfloat16,
            (protocol.units, self.attack_id.threat),
            self.surrogate and (self.surrogate.fingerprint, self.surrogate.revision),
        )

    def _images_key(self) -> object:
        """Return the part of the key that determines which images are attacked."""
        return array_hash(self.indices), self.after

    def to_work(self, budgets: tuple[float, ...], images: Tensor) -> Work:
        """Return what a worker needs to run this item at these budgets."""
        loaded, protocol, surrogate = self.loaded, self.plan.protocol, self.surrogate
        if self.name == OOD:
            images = _to_shape(images, loaded.view(protocol.data.test).shape)
            goal = Goal(images.new_full((len(images),), -1).long())
        else:
            goal = self._goal(loaded)
        logs_queries = loaded.model.service and self.planned and not self.is_replay
        is_drawn = self.keeps_drawings and (self.planned is None or self.plan.threat.adversarial)
        return Work(
            dataset=protocol.data.info,
            model=loaded.name,
            threat=self.plan.threat.name,
            attack=self.name,
            split=self.split,
            budgets=budgets,
            units=protocol.units,
            seed=loaded.settings.seed,
            indices=self.indices,
            images=images,
            goal=goal,
            with_signals=bool(loaded.signals),
            with_baselines=loaded.settings.scores_signals,
            past_boundary=loaded.past_boundary,
            never_give_up=loaded.diagnosis.gradients_mislead,
            limits=self.limits,
            most_queries=self.most_queries,
            after_gradients=self.after_gradients,
            surrogate=(surrogate.name, self._goal(surrogate)) if surrogate else None,
            gallery_budgets=gallery_budgets(budgets) if self.keeps_gallery else (),
            save_images=self.saves_images,
            draws=loaded.model.draws,
            minimises=bool(self.planned and self.planned.attack.traits.minimises),
            is_replay=self.is_replay,
            is_first_slice=self.start == 0,
            query_log=self.key if logs_queries else "",
            unshared_attack=self.unshared_attack,
            drawn=protocol.indices[: DRAWN_IMAGES * is_drawn],
            copy_dtype=self.copy_dtype,
        )

    def _goal(self, model: LoadedModel) -> Goal:
        """Return the labels and targets as outputs of `model`, which may be the surrogate."""
        labels = model.labels(self.source, self.indices)
        targets = self.loaded.targets(self.source, self.indices) if self.is_targeted else None
        if targets is not None and model is not self.loaded:
            targets = translate_targets(targets, self.loaded.classes, model.classes, labels.numpy())
        return Goal(labels, None if targets is None else torch.from_numpy(targets))


@dataclass(eq=False, kw_only=True)
class AuditItem(Item):
    """One attack at one budget, on some images that the audit has chosen.

    The result on an image does not depend on why the image was chosen. All items of an attack
    therefore share a key, and a run with more images or budgets can use what an earlier one stored.
    """

    eps: float

    @property
    def budgets(self) -> tuple[float, ...]:
        return (self.eps,)

    def _images_key(self) -> object:
        return super()._images_key() if self.is_replay else "audit"


@dataclass(eq=False, kw_only=True)
class CertificationItem(Item):
    """One method of `--certify` on one slice of images.

    The key leaves out the attacks, because a certificate holds whichever attacks ran.
    """

    method: NamedCertifier
    task: CertificationTask

    @property
    def attack_id(self) -> AttackId:
        return AttackId(self.loaded, self.plan.threat.name, self.name)

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.plan.sweep.budgets

    @property
    def keeps_gallery(self) -> bool:
        return False

    @property
    def key(self) -> str:
        return digest(super().key, self.method.identity, self.plan.sweep.threat_identity)

    def is_answered_by(self, records: pd.DataFrame) -> bool:
        """Return whether stored records were asked about every image that is unknown now.

        They were not if an attack of the earlier run broke an image that this run's attacks left.
        """
        asked = records.pivot(index="eps", columns="index", values="asked")
        grid = asked.reindex(self.budgets, fill_value=True)[self.indices].to_numpy(bool)
        return bool((grid >= self.task.unknown).all())

    def to_work(self, budgets: tuple[float, ...], images: Tensor) -> Work:
        rows = [self.budgets.index(eps) for eps in budgets]
        task = replace(
            self.task,
            unknown=self.task.unknown[rows],
            broken=self.task.broken[rows],
            shortfalls=self.task.shortfalls[rows],
        )
        return replace(super().to_work(budgets, images), certification=task)


def unattacked_items(plan: ModelPlan) -> Iterator[Item]:
    """Yield the items for the clean, the calibration and the out-of-distribution images."""
    for name, selection in plan.unattacked.items():
        view, split = plan.loaded.view(selection.split), selection.split_name
        for start, indices in slices(plan.loaded, selection):
            yield Item(plan, name, None, source=view, start=start, indices=indices, split=split)


def attack_items(
    plan: ModelPlan,
    planned: PlannedAttack,
    thresholds: Mapping[str, float],
    earlier: Mapping[str, str],
) -> Iterator[Item]:
    """Yield an item for each slice. An attack on detectors gets none if no threshold is set."""
    attack, protocol = planned.attack, plan.protocol
    require_one_slice(attack, plan.loaded, protocol)
    limits = {}
    if attack.traits.uses("signals"):
        limits = {name: t for name, t in thresholds.items() if attack.signal in (name, None)}
        if not limits:
            return
    view = plan.loaded.view(protocol.data.test)
    for start, indices in slices(plan.loaded, protocol.unattacked[CLEAN]):
        yield Item(
            plan,
            attack.name,
            planned,
            source=view,
            start=start,
            indices=indices,
            limits=limits,
            after=earlier if planned.cumulative else None,
            unshared_attack=attack.attack if plan.universal else None,
        )


def slices(
    loaded: LoadedModel, images: Selection, most: int | None = None
) -> Iterator[tuple[int, Indices]]:
    """Yield the start and the indices of slices of at `most` so many images that span no cut."""
    indices, view = images.indices, loaded.view(images.split)
    ends = [*(cut for cut in images.cuts if cut < len(indices)), len(indices)]
    for first, end in pairwise([0, *ends]):
        for positions in same_size_slices(loaded, view, indices[first:end], most):
            yield first + int(positions[0]), indices[first + positions]


def _to_shape(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Give out-of-distribution images the size and the channels of the evaluated data."""
    if images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True).repeat(1, shape[0], 1, 1)
    return resize(images, shape[1:]).clamp(0, 1)
