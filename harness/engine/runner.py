"""Running the plan: skip what is stored, do the rest here or on a cluster, store each item."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from harness.core.attack import Attack
from harness.core.errors import InputError, ModelError, is_full_disk
from harness.core.storage import file_digest
from harness.engine.describe import model_entry
from harness.engine.executors import Executor, open_executor
from harness.engine.items import Item, attack_identity, attack_items, unattacked_items
from harness.engine.reuse import StoredWork
from harness.engine.work import ModelsAndAttacks, Work, WorkResult
from harness.planning.ensemble import attacks_in_reserve, attacks_on, called_up, gradient_free
from harness.planning.setup import DatasetModels, Setup
from harness.records.evidence import agrees
from harness.records.folder import RunFolder
from harness.records.manifest import AttackEntry, Manifest, ModelEntry
from harness.records.model_records import ModelRecords
from harness.records.schema import CALIBRATION, CLEAN
from harness.records.thresholds import calibrate
from harness.subjects.subject import Subject

Pending = tuple[Item, tuple[float, ...]]
Pair = tuple[DatasetModels, Subject]


class Runner:
    def __init__(self, setup: Setup, folder: RunFolder, manifest: Manifest) -> None:
        self.setup, self.folder, self.manifest = setup, folder, manifest
        self.stored = StoredWork(folder, setup.messenger)
        self.entries: dict[Subject, ModelEntry] = {}
        self.failed: set[tuple[Subject, str]] = set()
        setup.for_each_model(self._replay_model)
        self.pairs = [(arena, subject) for arena in setup.arenas for subject in arena.subjects]
        self.attacks = {s: attacks_on(setup, arena, s) for arena, s in self.pairs}
        self.reserve = {s: attacks_in_reserve(setup, s) for _, s in self.pairs}
        self.fallback = {s: gradient_free(self.attacks[s]) for _, s in self.pairs}
        self.identities = {name: attack_identity(a) for name, a in self._every_attack().items()}

    def run(self) -> None:
        """Fill the folder's records, and list them in the manifest."""
        setup = self.setup
        shared = ModelsAndAttacks(
            {(a.data.info.name, s.name): s.model for a in setup.arenas for s in a.everyone},
            self._every_attack(),
        )
        with open_executor(setup.settings, shared, setup.device, self.folder.path) as executor:
            self._replay_clean_passes(executor)
            pairs = self.pairs
            while pairs:  # a model that turns out to be random starts again, averaged
                self._stages(pairs, executor)
                pairs = [pair for pair in pairs if self._turned_out_random(pair[1])]
                for arena, subject in pairs:
                    subject.examine(arena.protocol.threat, random=True)
                    self.stored.remember(subject, random=True)
        self._finish([pair for pair in self.pairs if (pair[1], CLEAN) not in self.failed])

    def _stages(self, pairs: Sequence[Pair], executor: Executor) -> None:
        def going() -> list[Pair]:
            return [
                (arena, s)
                for arena, s in pairs
                if (s, CLEAN) not in self.failed and not self._turned_out_random(s)
            ]

        self.entries |= {subject: model_entry(subject) for _, subject in pairs}
        items = [item for pair in pairs for item in unattacked_items(self.setup, *pair)]
        self._stage("Clean images", items, executor)
        self._stage("Attacks", self._items(going(), self.attacks), executor)
        further = {subject: self._further(arena, subject) for arena, subject in going()}
        self._stage("Further attacks", self._items(going(), further), executor)

    def _turned_out_random(self, subject: Subject) -> bool:
        attacks = self.entries[subject].attacks.values()
        return not subject.diagnosis.random and any(a.observed.random for a in attacks)

    def _every_attack(self) -> dict[str, Attack]:
        groups = (*self.attacks.values(), *self.reserve.values(), *self.fallback.values())
        return {name: attack for group in groups for name, attack in group.items()}

    def _items(
        self, pairs: Sequence[Pair], attacks: Mapping[Subject, Mapping[str, Attack]]
    ) -> list[Item]:
        items = [
            item
            for arena, s in pairs
            if attacks[s]
            for item in attack_items(
                arena, s, attacks[s], self._thresholds(self.entries[s]), self.identities
            )
        ]
        # Slice by slice, so that its images and its surrogate gradient serve every model.
        return sorted(items, key=lambda item: (item.arena.data.info.name, item.start))

    def _further(self, arena: DatasetModels, subject: Subject) -> dict[str, Attack]:
        dataset = self.manifest.dataset(arena.data.info.name)
        outcomes = ModelRecords(self.folder, self.entries[subject], dataset)
        where = f"On {dataset.name},"
        if attacks := called_up(self.reserve[subject], outcomes):
            self.setup.note(
                f"{where} PGD and APGD missed images of {subject.name} that other attacks broke, "
                f"so the run added {' and '.join(attacks)}."
            )
        if outcomes.lacked_gradients and (fallback := self.fallback[subject]):
            self.setup.note(
                f"{where} gradients of {subject.name} were zero or NaN during the attacks, so the "
                f"run added {' and '.join(fallback)}."
            )
            attacks |= fallback
        return attacks

    def _thresholds(self, entry: ModelEntry) -> dict[str, float]:
        if CALIBRATION not in entry.attacks:
            return {}
        records = self.folder.read(entry.attacks[CALIBRATION].files)
        thresholds = calibrate(records, entry.signals).thresholds
        return {name: thresholds[name] for name in entry.signals if math.isfinite(thresholds[name])}

    def _replay_model(self, subject: Subject, arena: DatasetModels) -> None:
        if not subject.built.source.is_built_in and self.stored.replay_model(subject):
            subject.examine(arena.protocol.threat, random=True)

    def _replay_clean_passes(self, executor: Executor) -> None:
        pending = [
            (item, item.budgets)
            for arena, subject in self.pairs
            if not subject.built.source.is_built_in
            for item in unattacked_items(self.setup, arena, subject)
            if item.name == CLEAN and self.stored.holds(item)
        ]
        changed = {
            item.subject: None
            for item, outcome in self._perform("Checking stored records", pending, executor)
            if not self.stored.repeats(item, outcome)
        }
        for subject in changed:
            self.stored.revise(subject)

    def _replay_attacks(self, items: Sequence[Item], executor: Executor) -> list[Item]:
        """Discard the records of users' attacks that changed. Returns the samples still wanted."""

        def slices(sample: Item) -> list[Item]:
            return [i for i in items if (i.subject, i.name) == (sample.subject, sample.name)]

        samples = [item.sample() for item in items if item.start == 0 and item.is_users_attack]
        earlier = {
            sample: self.folder.evidence(sample.key) or {}
            for sample in samples
            if any(map(self.stored.holds, slices(sample)))
        }
        pending = [(s, tuple(e.pop("eps").tolist())) for s, e in earlier.items() if e]
        confirmed = [
            sample
            for sample, outcome in self._perform("Checking stored attacks", pending, executor)
            if agrees(earlier[sample], outcome.evidence or {})
        ]
        for sample in earlier:
            if sample not in confirmed and (sample.subject, sample.name) not in self.failed:
                reason = f"{sample.name} does not repeat what it did on {sample.subject.name}"
                self.stored.discard(slices(sample), reason)
        return [sample for sample in samples if sample not in confirmed]

    def _stage(self, title: str, items: list[Item], executor: Executor) -> None:
        samples = {(s.subject, s.name): s for s in self._replay_attacks(items, executor)}
        pending: list[Pending] = []
        reused = 0
        for item in items:
            stems, missing = self.stored.usable(item)
            self._list(item, stems)
            if sample := samples.pop((item.subject, item.name), None):
                pending.append((sample, sample.budgets))
            pending += [(item, missing)] if missing else []
            reused += not missing
        if reused:
            self.setup.messenger.say(f"{title}: {reused} of {len(items)} work items are stored")
        for item, outcome in self._perform(title, pending, executor):
            if outcome.evidence is None:
                stem = self.folder.add(item.key, outcome.records, outcome.examples, outcome.images)
                self._list(item, [stem])
            else:
                self.folder.save_evidence(
                    item.key, outcome.evidence | {"eps": np.array(item.budgets)}
                )
        for subject, name in self.failed:
            self.entries[subject].attacks.pop(name, None)

    def _perform(
        self, title: str, pending: Sequence[Pending], executor: Executor
    ) -> Iterator[tuple[Item, WorkResult]]:
        """The items that succeed. Each failure is noted once."""
        if not pending:
            return
        with self.setup.messenger.progress(title, sum(map(_cost, pending))) as update:
            done = 0.0
            for job, outcome in executor.map(self._load(pending)):
                item = job[0]
                if isinstance(outcome, WorkResult):
                    yield item, outcome
                else:
                    self._fail(item.arena, item.subject, item.name, outcome)
                done += _cost(job)
                update(done, f"{item.name} on {item.subject.name}")

    def _fail(self, arena: DatasetModels, subject: Subject, attack: str, error: Exception) -> None:
        if isinstance(error, InputError) or is_full_disk(error):
            raise error
        if (subject, attack) not in self.failed:
            self.failed.add((subject, attack))
            self.setup.fail(subject.name, arena.data.info.name, error, attack)

    def _load(self, pending: Iterable[Pending]) -> Iterator[tuple[Pending, Work]]:
        last: tuple[tuple[str, bytes], Tensor] | None = None
        for item, budgets in pending:
            if (item.subject, item.name) not in self.failed:
                mark = (item.source.fingerprint, item.indices.tobytes())
                if last is None or last[0] != mark:
                    last = mark, item.source.read(item.indices)
                yield (item, budgets), item.work(budgets, last[1])

    def _list(self, item: Item, stems: Iterable[str]) -> None:
        attack = item.attack
        family = attack.family if attack else "none"
        full_effort = attack.full_effort(item.subject.thorough) if attack else True
        for stem in stems:
            attacks = self.entries[item.subject].attacks
            entry = attacks.setdefault(item.name, AttackEntry(family, full_effort))
            entry.files.append(stem)
            entry.observed += self.folder.observed(stem)

    def _finish(self, pairs: Sequence[Pair]) -> None:
        entries = [self._completed_entry(*pair) for pair in pairs]
        used = {stem for e in entries for attack in e.attacks.values() for stem in attack.files}
        stale = {stem for stems in self.folder.stems_by_key().values() for stem in stems} - used
        if stale and not self.setup.failures:  # after a failure they may serve the next attempt
            self.folder.set_aside(stale)
            self.setup.messenger.say(
                f"{len(stale)} record files of other weights or code were moved to superseded/."
            )
        saved = {stem: self.folder.adversarial(stem) for stem in sorted(used)}
        self.manifest.adversarial = {
            s: file_digest(path) for s, path in saved.items() if path.exists()
        }
        self.manifest.entries = entries

    def _completed_entry(self, arena: DatasetModels, subject: Subject) -> ModelEntry:
        entry, order = self.entries[subject], list(self._every_attack())
        for name, attack in self.setup.attacks.items():
            if attack.family == "transfer" and arena.surrogate_failed:
                self._fail(arena, subject, name, ModelError("its surrogate failed."))
        entry.not_applied = [
            name
            for name in self.setup.attacks
            if name not in entry.attacks and (subject, name) not in self.failed
        ]
        # The order in which items finished must not show.
        names = sorted(entry.attacks, key=lambda n: (order.index(n) if n in order else -1, n))
        entry.attacks = {name: entry.attacks[name] for name in names}
        for each in entry.attacks.values():
            each.files.sort()
        if any(each.observed.batch_dependent for each in entry.attacks.values()):
            entry.diagnosis = replace(entry.diagnosis, batch_dependent=True)
        return entry


def _cost(pending: Pending) -> float:
    item, budgets = pending
    searching = item.attack.passes_for(len(budgets), item.subject.thorough) if item.attack else 0
    return len(item.indices) * (len(budgets) + searching)
