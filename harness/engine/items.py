"""The plan: which work items a run consists of, and the key that each is stored under."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from harness import __version__
from harness.core.adapter import resize
from harness.core.attack import Attack
from harness.core.errors import InputError
from harness.core.registry import ATTACKS
from harness.core.sources import code_hash
from harness.core.storage import digest
from harness.data.splits import Indices, Split, array_hash, shuffled
from harness.engine.work import Work
from harness.planning.setup import DatasetModels, Setup
from harness.records.schema import CALIBRATION, CLEAN, OOD
from harness.subjects.subject import Subject

_EXAMPLE_SHARES = (0.1, 0.2, 0.3, 0.5, 1.0)
_SAMPLED_IMAGES = 8


@dataclass(eq=False)
class Item:
    """One model, one attack and one slice of images. Images are read only when it is run."""

    arena: DatasetModels
    subject: Subject
    name: str
    attack: Attack | None
    split: str
    source: Split
    start: int
    indices: Indices
    limits: Mapping[str, float] = field(default_factory=dict)
    attack_identity: str = ""
    is_sample: bool = False

    @property
    def is_users_attack(self) -> bool:
        if self.attack is None:
            return False
        return not ATTACKS.choose(self.name).entry.module.startswith("harness.attacks.")

    def sample(self) -> "Item":
        """The attack on a few images alone, which a later run repeats to see if it has changed."""
        return replace(self, indices=self.indices[:_SAMPLED_IMAGES], is_sample=True)

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.arena.protocol.budgets if self.attack else (0.0,)

    @property
    def has_examples(self) -> bool:
        return self.start == 0 and self.name not in (CALIBRATION, OOD)

    @property
    def saves_images(self) -> bool:
        return self.subject.settings.save_adversarial and self.attack is not None

    @property
    def surrogate(self) -> Subject | None:
        return self.arena.surrogate if self.attack and self.attack.family == "transfer" else None

    @property
    def key(self) -> str:
        subject, protocol, info = self.subject, self.arena.protocol, self.arena.data.info
        return digest(
            __version__,
            (subject.fingerprint, subject.revision, subject.signals, subject.settings.seed),
            (subject.thorough, subject.diagnosis.random, subject.diagnosis.gradients_mislead),
            subject.settings.no_detection,
            (info.name, info.mean, info.std, self.split, self.source.fingerprint),
            array_hash(self.indices),
            (self.name, self.attack_identity),
            dict(self.limits),
            (protocol.units, protocol.threat.norm),
            self.surrogate and (self.surrogate.fingerprint, self.surrogate.revision),
        )

    def work(self, budgets: tuple[float, ...], images: Tensor) -> Work:
        subject, protocol, surrogate = self.subject, self.arena.protocol, self.surrogate
        if self.name == OOD:
            images = _conform(images, subject.view(self.arena.data.test).shape)
            labels = images.new_full((len(images),), -1).long()
        else:
            labels = subject.labels(self.source, self.indices)
        return Work(
            dataset=self.arena.data.info,
            model=subject.name,
            attack=self.name,
            split=self.split,
            budgets=budgets,
            units=protocol.units,
            threat=protocol.threat,
            seed=subject.settings.seed,
            indices=self.indices,
            images=images,
            labels=labels,
            with_signals=bool(subject.signals),
            with_baselines=not subject.settings.no_detection,
            thorough=subject.thorough,
            exhaustive=subject.diagnosis.gradients_mislead,
            limits=self.limits,
            surrogate=(surrogate.name, surrogate.labels(self.source, self.indices))
            if surrogate
            else None,
            example_budgets=_example_budgets(budgets) if self.has_examples else (),
            save_images=self.saves_images,
            draws=subject.model.draws,
            is_sample=self.is_sample,
        )


def unattacked_items(setup: Setup, arena: DatasetModels, subject: Subject) -> Iterator[Item]:
    protocol, data = arena.protocol, arena.data
    calibration = data.train if protocol.calibration_split == "train" and data.train else data.test
    passes = [(CLEAN, "test", data.test, protocol.indices)]
    if not setup.settings.no_detection:
        passes.append(
            (CALIBRATION, protocol.calibration_split, calibration, protocol.calibration_indices)
        )
    if setup.ood:
        chosen = shuffled(len(setup.ood.test), setup.settings.seed)[: len(protocol.indices)]
        passes.append((OOD, OOD, setup.ood.test, chosen))
    for name, split, source, indices in passes:
        for start, part in _slices(subject, indices):
            yield Item(arena, subject, name, None, split, subject.view(source), start, part)


def attack_identity(attack: Attack) -> str:
    """Its code, and the plain values that it holds. Ask before it has run and gathered state."""
    kinds = bool | int | float | str
    values = {name: value for name, value in vars(attack).items() if isinstance(value, kinds)}
    return digest(code_hash([type(attack)]), values)


def attack_items(
    arena: DatasetModels,
    subject: Subject,
    attacks: Mapping[str, Attack],
    thresholds: Mapping[str, float],
    identities: Mapping[str, str],
) -> Iterator[Item]:
    view = subject.view(arena.data.test)
    for name, attack in attacks.items():
        limits = {}
        if attack.family == "adaptive":
            wanted = [getattr(attack, "signal", None)]
            limits = {s: t for s, t in thresholds.items() if s in wanted or wanted == [None]}
            if not limits:
                continue
        for start, part in _slices(subject, arena.protocol.indices):
            yield Item(
                arena, subject, name, attack, "test", view, start, part, limits, identities[name]
            )


def check_plan(setup: Setup) -> None:
    """Refuse unreadable images and unknown signals before anything is trained."""
    checked = set()
    for arena in setup.arenas:
        for subject in arena.everyone:
            needed = [
                (item.source, item.indices) for item in unattacked_items(setup, arena, subject)
            ]
            if (job := subject.built.job) and not subject.weights.load_cached():
                needed.append((job.split, shuffled(len(job.split), 0)))
            for split, indices in needed:
                if (mark := (split.fingerprint, array_hash(indices))) not in checked:
                    checked.add(mark)
                    split.check(indices)
    signals = {name for arena in setup.arenas for s in arena.subjects for name in s.signals}
    for name, attack in setup.attacks.items():
        if attack.family == "adaptive" and getattr(attack, "signal", None) not in {None, *signals}:
            raise InputError(f"'{name}' names no model's signal. Choose from: {sorted(signals)}.")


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
