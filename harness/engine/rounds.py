"""`--time-limit`: the whole plan on ever more images, for as long as the time lasts.

The images are in a random order, so those of the finished rounds are a random sample. Every model
and threat gets the same ones, and the result is that of a run which asked for so many.
"""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from harness.core.errors import OutOfTime
from harness.engine.dispatch import Dispatcher
from harness.engine.reuse import StoredWork
from harness.engine.runner import Runner
from harness.planning.model_plan import ModelPlan
from harness.planning.plan import Plan
from harness.records.manifest import Manifest

_CUTS = "rounds"
_SMALLEST_ROUND = 8
_GROWTH = 4
_SHARE_OF_TIME_LEFT = 0.7
"""What a round is planned to take. One that runs out of time is lost."""
_LEAST_GAIN = 0.02


class Rounds:
    def __init__(
        self, plan: Plan, stored: StoredWork, manifest: Manifest, dispatcher: Dispatcher
    ) -> None:
        self.plan, self.stored, self.manifest, self.dispatcher = plan, stored, manifest, dispatcher
        self.journal, self.folder = dispatcher.journal, stored.folder
        self.models: Sequence[ModelPlan] = plan.models
        self.groups = {group.protocol.name: group for group in plan.groups}
        self.total = max(len(group.protocol.indices) for group in plan.groups)
        self.asked, self.first_notes = [*manifest.datasets], [*self.journal.notes]
        earlier = self.folder.evidence(_CUTS) or {}
        self.cuts: list[int] = earlier.get("cuts", np.zeros(0, int)).tolist()
        """Where rounds have ended. Slices end there in every later run, so their records serve."""
        self.seconds_for_an_image = float(earlier.get("seconds", 0))

    def run_all(self) -> None:
        self._run(self.total, None)

    def run_until(self, deadline: float) -> None:
        had_records = bool(self.folder.stems_by_key())
        done = last = at_start = self._stored_already() if had_records else 0
        earlier = max(self.cuts, default=self.total) if had_records else 0
        notes = [*self.journal.notes]
        while done < self.total:
            count = self._next(done, last, deadline)
            if count is None and done > at_start:
                break
            # Every command gets somewhere, even if that takes longer than it was given.
            end = count or min(done + _SMALLEST_ROUND, self.total)
            if not self._finishes(done, end, deadline if count else None):
                break
            done, last, notes = end, end - done, [*self.journal.notes]
            self.journal.messenger.say(f"{done:,} of {self.total:,} images are finished")
        self._close(done, notes, has_shrunk=done < earlier)

    def _finishes(self, done: int, end: int, deadline: float | None) -> bool:
        started, cuts = time.time(), self.cuts
        self._save(sorted({*cuts, end} - {self.total}))
        try:
            with self.journal.messenger.muted():
                self._run(end, deadline)
        except OutOfTime:
            self.seconds_for_an_image *= 2  # so that the next command tries a smaller round
            self._save(cuts)
            return False
        self.seconds_for_an_image = (time.time() - started) / (end - done)
        self._save(self.cuts)
        return True

    def _stored_already(self) -> int:
        for count in [self.total, *reversed(self.cuts)]:
            with suppress(OutOfTime), self.journal.messenger.muted():
                self._run(count, None, may_work=False)
                return count
        return 0

    def _next(self, done: int, last: int, deadline: float) -> int | None:
        """Where the next round ends, if one is worth starting."""
        if not (done and self.seconds_for_an_image):
            return None
        seconds = _SHARE_OF_TIME_LEFT * (deadline - time.time())
        size = min(_GROWTH * last, int(seconds / self.seconds_for_an_image))
        count = min(done + size, self.total)
        if size < 1 or (count < self.total and size < _LEAST_GAIN * done):
            return None
        return max((cut for cut in self.cuts if done < cut <= count), default=count)

    def _run(self, count: int, deadline: float | None, *, may_work: bool = True) -> None:
        groups = {
            name: replace(group, protocol=group.protocol.first(count, self.cuts))
            for name, group in self.groups.items()
        }
        models = [replace(model, group=groups[model.protocol.name]) for model in self.models]
        datasets = [replace(data, evaluated=min(data.evaluated, count)) for data in self.asked]
        manifest = replace(self.manifest, datasets=datasets)
        self.journal.notes[:] = self.first_notes  # a stage's reason may hold for few images only
        self.dispatcher.deadline, self.dispatcher.may_work = deadline, may_work
        runner = Runner(
            replace(self.plan, models=tuple(models)), self.stored, manifest, self.dispatcher
        )
        try:
            runner.run(is_whole=count == self.total)
        finally:
            self.models = runner.plans  # a model that has turned out random has new ones
        for entry in manifest.entries if count < self.total else ():
            entry.finished = manifest.dataset(entry.dataset, entry.threat).evaluated
        self.manifest.datasets, self.manifest.entries = datasets, manifest.entries
        self.manifest.adversarial = manifest.adversarial

    def _save(self, cuts: list[int]) -> None:
        self.cuts = cuts
        facts = {"cuts": np.array(cuts, int), "seconds": np.array(self.seconds_for_an_image)}
        self.folder.save_evidence(_CUTS, facts)

    def _close(self, done: int, notes: list[str], *, has_shrunk: bool) -> None:
        """Say what the muted rounds had to say."""
        self.journal.notes[:] = self.first_notes
        self.journal.note(*notes)
        for failure in self.journal.failures:
            if failure["attack"]:
                self.journal.messenger.say(failure["message"])
        if done == self.total:
            return
        if command := self.manifest.command:  # it is the one that repeats these figures
            self.manifest.command = re.sub(r" --samples \d+", "", command) + f" --samples {done}"
        for whole in (data for data in self.asked if data.evaluated > done):
            self.journal.note(
                f"The time limit allowed a random {done:,} of the {whole.evaluated:,} images of "
                f"{whole.name}, each attacked in full. The same command goes on, if its --out is "
                "this run's folder."
            )
        if has_shrunk:
            self.journal.note(
                "Earlier work in this folder reached further images. Its records are kept, but "
                "the figures are of the images that every model, attack and budget has reached."
            )
