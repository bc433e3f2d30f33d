"""Running the plan: skip what is stored, do the rest here or on a cluster, store each item."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from harness.analysis.outcomes import Outcomes
from harness.analysis.thresholds import calibrate
from harness.core.attack import Attack
from harness.core.errors import InputError
from harness.core.storage import file_digest
from harness.records.folder import RunFolder
from harness.records.manifest import AttackEntry, Manifest, ModelEntry
from harness.records.schema import CALIBRATION, CLEAN
from harness.run.describe import model_entry
from harness.run.ensemble import attacks_in_reserve, attacks_on, called_up
from harness.run.executors import Executor, open_executor
from harness.run.plan import Item, attack_items, unattacked_items
from harness.run.setup import Arena, Setup
from harness.run.work import Cast, Outcome, Work
from harness.subjects.subject import Subject

Pending = tuple[Item, tuple[float, ...]]


class Runner:
    def __init__(self, setup: Setup, folder: RunFolder, manifest: Manifest) -> None:
        self.setup, self.folder, self.manifest = setup, folder, manifest
        self.stored = folder.stems_by_key()
        self.pairs = [(arena, subject) for arena in setup.arenas for subject in arena.subjects]
        self.entries = {subject: model_entry(subject) for _, subject in self.pairs}
        self.attacks = {s: attacks_on(setup, arena, s) for arena, s in self.pairs}
        self.reserve = {s: attacks_in_reserve(setup, s) for _, s in self.pairs}
        self.failed: set[tuple[Subject, str]] = set()

    def run(self) -> None:
        """Fill the folder's records, and list them in the manifest."""
        setup = self.setup
        cast = Cast(
            {(a.data.info.name, s.name): s.target for a in setup.arenas for s in a.everyone},
            self._every_attack(),
        )
        with open_executor(setup.settings, cast, setup.device) as executor:
            items = [item for pair in self.pairs for item in unattacked_items(setup, *pair)]
            self._stage("Clean images", items, executor)
            pairs = [(a, s) for a, s in self.pairs if (s, CLEAN) not in self.failed]
            self._stage("Attacks", self._items(pairs, self.attacks), executor)
            further = {subject: self._further(arena, subject) for arena, subject in pairs}
            self._stage("Further attacks", self._items(pairs, further), executor)
        self._finish([self.entries[subject] for _, subject in pairs])

    def _every_attack(self) -> dict[str, Attack]:
        groups = (*self.attacks.values(), *self.reserve.values())
        return {name: attack for group in groups for name, attack in group.items()}

    def _items(
        self, pairs: list[tuple[Arena, Subject]], attacks: Mapping[Subject, Mapping[str, Attack]]
    ) -> list[Item]:
        items = [
            item
            for arena, s in pairs
            if attacks[s]
            for item in attack_items(arena, s, attacks[s], self._thresholds(self.entries[s]))
        ]
        # Slice by slice, so that its images and its surrogate gradient serve every model.
        return sorted(items, key=lambda item: (item.arena.data.info.name, item.start))

    def _further(self, arena: Arena, subject: Subject) -> dict[str, Attack]:
        dataset = self.manifest.dataset(arena.data.info.name)
        outcomes = Outcomes(self.folder, self.entries[subject], dataset)
        if attacks := called_up(self.reserve[subject], outcomes):
            self.setup.note(
                f"On {dataset.name}, PGD and APGD missed images of {subject.name} that other "
                f"attacks broke, so the run added {' and '.join(attacks)}."
            )
        return attacks

    def _thresholds(self, entry: ModelEntry) -> dict[str, float]:
        if CALIBRATION not in entry.attacks:
            return {}
        records = self.folder.read(entry.attacks[CALIBRATION].files)
        thresholds = calibrate(records, entry.signals).thresholds
        return {name: thresholds[name] for name in entry.signals if math.isfinite(thresholds[name])}

    def _stage(self, title: str, items: list[Item], executor: Executor) -> None:
        pending = [(item, missing) for item in items if (missing := self._reuse(item))]
        if len(pending) < len(items):
            self.setup.messenger.say(
                f"{title}: {len(items) - len(pending)} of {len(items)} work items are stored"
            )
        if pending:
            with self.setup.messenger.progress(title, sum(map(_cost, pending))) as update:
                done = 0.0
                for job, outcome in executor.map(self._load(pending)):
                    self._store(job[0], outcome)
                    done += _cost(job)
                    update(done, f"{job[0].name} on {job[0].subject.name}")
        for subject, name in self.failed:
            self.entries[subject].attacks.pop(name, None)

    def _load(self, pending: Iterable[Pending]) -> Iterator[tuple[Pending, Work]]:
        last: tuple[tuple[str, bytes], Tensor] | None = None
        for item, budgets in pending:
            if (item.subject, item.name) not in self.failed:
                mark = (item.source.fingerprint, item.indices.tobytes())
                if last is None or last[0] != mark:
                    last = mark, item.source.read(item.indices)
                yield (item, budgets), item.work(budgets, last[1])

    def _reuse(self, item: Item) -> tuple[float, ...]:
        """List the item's sound files in its entry, and return the budgets that they lack."""
        missing = set(item.budgets)
        for stem in self.stored.get(item.key, []):
            covered = self.folder.budgets_in(stem)
            sound = covered is not None and (
                not item.has_examples or _opens(self.folder.examples(stem))
            )
            if not sound:
                self.setup.messenger.say(f"The record {stem} is damaged, and is made again.")
            if (
                sound
                and covered
                and covered <= missing
                and (not item.saves_images or _opens(self.folder.adversarial(stem)))
            ):
                missing -= covered
                self._files(item).append(stem)
            else:
                self.folder.set_aside([stem])
        return tuple(sorted(missing))

    def _store(self, item: Item, outcome: Outcome | Exception) -> None:
        if isinstance(outcome, Outcome):
            stem = self.folder.add(item.key, outcome.records, outcome.examples, outcome.images)
            self._files(item).append(stem)
        elif isinstance(outcome, InputError):
            raise outcome
        elif (item.subject, item.name) not in self.failed:
            self.failed.add((item.subject, item.name))
            self.setup.fail(item.subject.name, item.arena.data.info.name, outcome, item.name)

    def _files(self, item: Item) -> list[str]:
        attack = item.attack
        fresh = (
            AttackEntry(attack.family, attack.full_effort(item.subject.thorough))
            if attack
            else AttackEntry("none", True)
        )
        return self.entries[item.subject].attacks.setdefault(item.name, fresh).files

    def _finish(self, entries: list[ModelEntry]) -> None:
        order = list(self._every_attack())
        for entry in entries:  # the order in which items finished must not show
            names = sorted(entry.attacks, key=lambda n: (order.index(n) if n in order else -1, n))
            entry.attacks = {name: entry.attacks[name] for name in names}
            for attack in entry.attacks.values():
                attack.files.sort()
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


def _cost(pending: Pending) -> float:
    item, budgets = pending
    searching = item.attack.passes_for(len(budgets), item.subject.thorough) if item.attack else 0
    return len(item.indices) * (len(budgets) + searching)


def _opens(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:
        return False
