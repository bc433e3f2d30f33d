"""`--time-limit`: running the whole plan in rounds, on more images each time, until time is up.

The images are in a random order, so those of the finished rounds are a random sample. Every model
and threat model gets the same images, and the result equals that of a run which asked for so many.
A round skips the work items that earlier rounds stored. A run without a limit is a single round.

The audit's sample has a fixed size however many images there are, so it grows in rounds of its own.
Those come first and may take half of the time. When all images are finished, the audit also gets
the time that is left.
"""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from harness.core.errors import Outage, OutOfTime
from harness.engine.executors.dispatch import Dispatcher
from harness.engine.resume.reuse import StoredWork
from harness.engine.stages import StageRunner
from harness.planning.estimate import report_seconds
from harness.planning.model_plan import ModelPlan
from harness.planning.plan import Plan
from harness.records.folder import ROUNDS
from harness.records.manifest import AUDIT_SIZE, Manifest

# These values are our choices. Larger rounds waste less on overhead, but a round that runs out of
# time does not count.
_SMALLEST_ROUND = 8
"""The first round has this many images, and is finished whatever the limit. Where an image has
several units, a single one can take minutes, so the first round has one."""
_GROWTH = 4
"""A round is at most this many times as large as the last one, whose speed may have been luck."""
_SHARE_OF_TIME_LEFT = 0.7
"""A round is planned to take this share of the remaining time."""
_SMALLEST_GAIN = 0.02
"""No round is started that would add less than this share to the finished images."""
_SHARE_FOR_THE_AUDIT = 0.5
_COST_OF_THE_FULL_ATTACK = 5
"""The full attack takes at least this many times as long on an image as the first attacks do. An
audit that could not finish one image in its time would only take that time from the images."""
_LARGEST_SHARE_FOR_THE_REPORT = 0.4


class RoundScheduler:
    def __init__(
        self, plan: Plan, stored: StoredWork, manifest: Manifest, dispatcher: Dispatcher
    ) -> None:
        self.plan, self.stored, self.manifest, self.dispatcher = plan, stored, manifest, dispatcher
        self.journal, self.folder = dispatcher.journal, stored.folder
        self.models: Sequence[ModelPlan] = plan.models
        self.total = max(len(group.protocol.indices) for group in plan.groups)
        self.smallest = _SMALLEST_ROUND if plan.inputs.settings.scoring.has_one_class else 1
        self.requested_datasets = list(manifest.datasets)
        self.initial_notes = list(self.journal.notes)

        saved = self.folder.replay_data(ROUNDS)
        self.cuts = self.folder.round_ends()
        """The ends of rounds. Every later run ends its slices there too, to reuse their records."""
        self.seconds_per_image = float(saved.get("seconds", 0))
        has_audit = any(model.is_audited(a) for model in plan.models for a in model.steps)
        self.audit_size = int(saved.get("audit_size", 0)) if has_audit else AUDIT_SIZE

        self.finished = 0
        """The number of images of the last finished round, whose results are in the manifest."""
        self.finished_notes = list(self.journal.notes)
        self.outage = ""
        """The error message, if an outage of a service ended the rounds early."""

    def run_all(self) -> None:
        self.audit_size = AUDIT_SIZE
        self._run_round(self.total, deadline=None)

    def run_within(self, limit: float) -> None:
        """Run rounds until `limit` seconds after the command started, less the report's time."""
        reserve = min(report_seconds(self.plan), _LARGEST_SHARE_FOR_THE_REPORT * limit)
        deadline = self.journal.started + limit - reserve
        reached_earlier = 0
        if self.folder.stems():
            self.finished = self._stored_images()
            self.finished_notes = list(self.journal.notes)
            reached_earlier = max(self.cuts, default=self.total)
        initial_images, initial_audit_size = self.finished, self.audit_size

        self._reach_reported_images(deadline)
        if not self.finished:
            self._add_images(min(self.smallest, self.total), deadline=None)
        for_the_audit = _SHARE_FOR_THE_AUDIT * (deadline - time.time())
        if for_the_audit > _COST_OF_THE_FULL_ATTACK * self.seconds_per_image:
            self._widen_audit(time.time() + for_the_audit)
        last_size = self.finished
        while self.finished < self.total and not self.outage:
            start = self.finished
            if end := self._next_end(last_size, deadline):
                self._add_images(end, deadline)
            elif start <= initial_images and self.audit_size <= initial_audit_size:
                # Every command makes some progress, even if that takes longer than its limit.
                self._add_images(min(start + self.smallest, self.total), deadline=None)
            if self.finished == start:
                break
            last_size = self.finished - start
        if self.finished == self.total:
            self._widen_audit(deadline)
        self._write_notes(has_shrunk=self.finished < reached_earlier)

    def _stored_images(self) -> int:
        """Return how many images the folder has finished, and set the audit size that they have."""
        candidates = [(self.total, AUDIT_SIZE)]  # A run without a limit leaves a whole audit.
        candidates += [(end, self.audit_size) for end in (self.total, *reversed(self.cuts))]
        for count, audit_size in candidates:
            self.audit_size = audit_size
            with suppress(OutOfTime), self.journal.messenger.muted():
                self._run_round(count, deadline=None, may_work=False)
                return count
        return 0

    def _reach_reported_images(self, deadline: float) -> None:
        """Bring added work up to the images that the folder has reported, or raise `OutOfTime`.

        This takes one round, because smaller rounds would cut other slices than the stored ones.
        """
        reported = self._reported_images()
        if reported <= max(self.finished, self.smallest):
            return
        # A replay in the round may show that the reported figures no longer hold, so ask again.
        if not self._try_round(reported, self.audit_size, deadline) and self._reported_images():
            raise OutOfTime

    def _reported_images(self) -> int:
        """Return the image count of the folder's finished run, or 0 if its figures are outdated."""
        earlier = self.folder.earlier_manifest()
        if not (earlier and earlier.complete) or earlier.failures:
            return 0
        unchanged = {
            (loaded.name, loaded.data.info.name, loaded.weights_hash, loaded.built.code)
            for loaded in (model.loaded for model in self.plan.models)
            if loaded not in self.stored.revised
        }
        stems = set(self.folder.stems())
        still_holds = earlier.versions == self.manifest.versions and all(
            (entry.model, entry.dataset, entry.weights_hash, entry.code_hash) in unchanged
            and stems.issuperset(entry.files)
            for entry in earlier.entries
        )
        return max(data.evaluated for data in earlier.datasets) if still_holds else 0

    def _next_end(self, last_size: int, deadline: float) -> int | None:
        """Return the number of images at which the next round ends, if one is worth starting."""
        if not (self.finished and self.seconds_per_image):
            return None
        seconds = _SHARE_OF_TIME_LEFT * (deadline - time.time())
        size = min(_GROWTH * last_size, int(seconds / self.seconds_per_image))
        end = min(self.finished + size, self.total)
        if size < 1 or (end < self.total and size < _SMALLEST_GAIN * self.finished):
            return None
        return max((cut for cut in self.cuts if self.finished < cut <= end), default=end)

    def _add_images(self, end: int, deadline: float | None) -> None:
        started, size = time.time(), end - self.finished
        if self._try_round(end, self.audit_size, deadline):
            self.seconds_per_image = (time.time() - started) / size
            self.journal.messenger.say(f"{end:,} of {self.total:,} images are finished")
        elif not self.outage:
            self.seconds_per_image *= 2  # The next command then tries a smaller round.
        self._save_state()

    def _widen_audit(self, deadline: float) -> None:
        """Enlarge the audit's sample until it has its usual size or the time is up."""
        added = 1
        while added and self.audit_size < AUDIT_SIZE and time.time() < deadline and not self.outage:
            started, size = time.time(), min(self.audit_size + added, AUDIT_SIZE)
            if not self._try_round(max(self.finished, min(size, self.total)), size, deadline):
                return
            self.journal.messenger.say(f"The audit has reached {size} of {AUDIT_SIZE} images")
            seconds_per_image = (time.time() - started) / added
            affordable = int(_SHARE_OF_TIME_LEFT * (deadline - time.time()) / seconds_per_image)
            added = max(min(_GROWTH * added, affordable), 0)

    def _try_round(self, end: int, audit_size: int, deadline: float | None) -> bool:
        """Return whether the round finished. If it did not, the last finished round still holds."""
        previous_cuts, previous_audit_size = self.cuts, self.audit_size
        self.cuts = sorted({*self.cuts, end} - {self.total})
        self._save_state()
        self.audit_size = audit_size
        self.dispatcher.stops_at_an_outage = self.finished > 0
        try:
            with self.journal.messenger.muted():
                self._run_round(end, deadline)
        except (OutOfTime, Outage) as error:
            self.outage = str(error) if isinstance(error, Outage) else ""
            self.cuts, self.audit_size = previous_cuts, previous_audit_size
            self._save_state()
            return False
        self.finished, self.finished_notes = end, list(self.journal.notes)
        self._save_state()
        return True

    def _run_round(self, count: int, deadline: float | None, *, may_work: bool = True) -> None:
        """Run the plan on the first `count` images. The manifest changes only if that finishes."""
        groups = {
            group.protocol.name: replace(group, protocol=group.protocol.first(count, self.cuts))
            for group in self.plan.groups
        }
        models = tuple(replace(model, group=groups[model.protocol.name]) for model in self.models)
        plan = replace(self.plan, models=models)
        datasets = [replace(d, evaluated=min(d.evaluated, count)) for d in self.requested_datasets]
        manifest = replace(self.manifest, datasets=datasets)
        # The note on why a stage ran may be true of an earlier round's images only.
        self.journal.notes[:] = self.initial_notes
        self.dispatcher.deadline, self.dispatcher.may_work = deadline, may_work
        runner = StageRunner(plan, self.stored, manifest, self.dispatcher, self.audit_size)
        try:
            runner.run(has_all_images=count == self.total)
        finally:
            self.models = runner.current_plans
        if count < self.total:
            for entry in manifest.entries:
                entry.finished = manifest.dataset(entry.dataset, entry.threat).evaluated
        self.manifest.datasets, self.manifest.entries = datasets, manifest.entries
        self.manifest.adversarial = manifest.adversarial

    def _save_state(self) -> None:
        state = {
            "cuts": np.array(self.cuts, int),
            "seconds": np.array(self.seconds_per_image),
            "audit_size": np.array(self.audit_size),
        }
        self.folder.save_replay_data(ROUNDS, state)

    def _write_notes(self, *, has_shrunk: bool) -> None:
        """Pass on the messages of the muted rounds, and note what the time limit left undone."""
        journal, finished = self.journal, self.finished
        journal.notes[:] = self.initial_notes
        journal.note(*self.finished_notes)
        for failure in journal.failures:
            if failure["attack"]:
                journal.messenger.say(failure["message"])
        if self.outage:
            journal.note(f"An outage ended the rounds early. {self.outage}")
        if any(entry.audit_was_cut_short for entry in self.manifest.entries):
            journal.note(
                f"The audit may take half of the time limit, which allowed a sample of "
                f"{self.audit_size} where it usually has {AUDIT_SIZE}."
            )
        if finished == self.total:
            return
        if command := self.manifest.command:  # The stored command must repeat these very images.
            self.manifest.command = (
                re.sub(r" --samples \d+", "", command) + f" --samples {finished}"
            )
        for data in self.requested_datasets:
            if data.evaluated > finished:
                journal.note(
                    f"The {'outage' if self.outage else 'time limit'} allowed a random "
                    f"{finished:,} of the {data.evaluated:,} images of {data.name}. To continue, "
                    "repeat the command with this run's folder as --out."
                )
        if has_shrunk:
            journal.note(
                "Earlier work in this folder reached further images. Its records are kept, but "
                "the figures cover only the images that every model, attack and budget has reached."
            )
