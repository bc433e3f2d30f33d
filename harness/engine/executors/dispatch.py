"""Loading the images of work items, handing the items to an executor, and noting failures."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from harness.core.errors import InputError, NotCovered, Outage, OutOfTime, describe, is_full_disk
from harness.core.extras import import_extra
from harness.engine.executors.contract import Executor
from harness.engine.executors.in_process import InProcess
from harness.engine.executors.work import SharedObjects, Work, WorkResult
from harness.engine.fast_copy.copies import FastCopies
from harness.engine.items import AttackId, Item
from harness.loading.loaded_model import LoadedModel
from harness.planning.plan import Plan
from harness.records.folder import RunFolder
from harness.records.schema import CARRIED, is_broken
from harness.runtime.journal import Journal
from harness.runtime.progress import Update


class Pending(NamedTuple):
    """A work item with the budgets at which it still has to run."""

    item: Item
    budgets: tuple[float, ...]
    earlier_files: Sequence[str] = ()
    """For a cumulative attack, the record files that show which images are already broken."""
    clean_files: Sequence[str] = ()
    """The clean record files of the images, if the item keeps the first broken ones as examples."""


@dataclass
class Dispatcher:
    executor: Executor
    folder: RunFolder
    journal: Journal
    failed: set[AttackId] = field(default_factory=set)
    not_covered: dict[LoadedModel, str] = field(default_factory=dict)
    """The reason, for each model that a certifier refused in the middle of its work."""
    deadline: float | None = None
    """Work that is still running at this time raises `OutOfTime`."""
    may_work: bool = True
    """False while checking whether all is stored. A missing record then raises `OutOfTime`."""
    stops_at_an_outage: bool = False
    """True if an outage is raised rather than noted, because an earlier round can be reported."""
    seconds: defaultdict[AttackId, float] = field(default_factory=lambda: defaultdict(float))
    """The time that each attack has taken."""

    def run(self, title: str, pending: Sequence[Pending]) -> Iterator[tuple[Item, WorkResult]]:
        """Run the items under a progress bar, and yield those that succeed."""
        if not pending:
            return
        with self.journal.messenger.progress(title, sum(map(_passes, pending))) as update:
            yield from self.results(pending, update)

    def results(
        self, pending: Sequence[Pending], update: Update | None = None
    ) -> Iterator[tuple[Item, WorkResult]]:
        """Run the items, and yield those that succeed."""
        done, last_time = 0.0, time.perf_counter()
        for job, outcome in self.executor.map(self._load(pending)):
            if isinstance(outcome, WorkResult):
                yield job.item, outcome
            else:
                self.fail(job.item.attack_id, outcome)
            now = time.perf_counter()
            self.seconds[job.item.attack_id] += now - last_time
            last_time = now
            done += _passes(job)
            if update:
                update(done, f"{job.item.name} on {job.item.loaded.name}")

    def fail(self, attack: AttackId, error: Exception) -> None:
        """Note that an attack failed, or raise if the error ends the round or the whole run."""
        loaded = attack.loaded
        if isinstance(error, InputError) or is_full_disk(error):
            raise error
        # A user's code may have caught `OutOfTime` and raised another error in its place.
        if isinstance(error, OutOfTime) or (self.deadline and time.time() > self.deadline):
            raise OutOfTime from error
        if self.stops_at_an_outage and Outage in (type(error), type(error.__cause__)):
            raise Outage(f"{loaded.name} failed: {describe(error)}") from error
        is_new = attack not in self.failed
        self.failed.add(attack)
        if isinstance(error, NotCovered):
            self.not_covered.setdefault(loaded, str(error))
        elif is_new:
            self.journal.fail(loaded.name, loaded.data.info.name, error, attack.name, attack.threat)

    def _load(self, pending: Iterable[Pending]) -> Iterator[tuple[Pending, Work]]:
        """Read each job's images when its turn comes. Consecutive jobs on a slice share them."""
        last_slice: dict[tuple[str, bytes], Tensor] = {}
        for job in pending:
            item = job.item
            if item.attack_id in self.failed:
                continue
            key = item.source.fingerprint, item.indices.tobytes()
            if key not in last_slice:
                last_slice = {key: item.source.read(item.indices)}
            work = replace(item.to_work(job.budgets, last_slice[key]), deadline=self.deadline)
            if job.earlier_files:
                work = replace(work, broken_records=self._broken_records(job.earlier_files))
            if job.clean_files:
                clean = self.folder.read(job.clean_files).set_index("index").loc[item.indices]
                work = replace(work, unbroken_when_clean=~is_broken(clean))
            yield job, work

    def _broken_records(self, stems: Sequence[str]) -> pd.DataFrame:
        """Return the rows of these files in which the goal is met, except the copied ones."""
        parts = []
        for stem in stems:
            records = self.folder.read([stem])
            is_original = ~records.pop(CARRIED) if CARRIED in records else True
            parts.append(records[is_broken(records) & is_original].drop(columns="split"))
        return pd.concat(parts, ignore_index=True)


@contextmanager
def open_dispatcher(plan: Plan, folder: RunFolder, journal: Journal) -> Iterator[Dispatcher]:
    """Yield a dispatcher for this process, or for a cluster under `--workers` or `--scheduler`."""
    settings, device, shared = plan.inputs.settings, plan.inputs.device, _shared_objects(plan)
    if not (settings.workers or settings.scheduler):
        yield Dispatcher(InProcess(shared, device, folder), folder, journal)
        return
    import_extra("distributed", "dask")
    from harness.engine.executors.cluster import Cluster

    with closing(Cluster(settings, shared, device)) as cluster:
        yield Dispatcher(cluster, folder, journal)


def _shared_objects(plan: Plan) -> SharedObjects:
    attacks = [planned.attack for model in plan.models for planned in model.steps]
    attacks += plan.inputs.attacks.values()
    return SharedObjects(
        models={(g.protocol.name, m.name): m.model for g in plan.groups for m in g.all_models},
        attacks={named.name: named.attack for named in attacks},
        threats={(g.protocol.name, t.name): t for g in plan.groups for t in g.protocol.threats},
        networks={
            (model.protocol.name, model.loaded.name): model.loaded.network
            for model in plan.models
            if model.certifiers and not model.loaded.smoothing
        },
        copies={
            (model.protocol.name, model.loaded.name): _fast_copies(model.loaded)
            for model in plan.models
            if model.may_use_copies
        },
    )


def _fast_copies(loaded: LoadedModel) -> FastCopies:
    images, labels = loaded.labelled_probe_images()
    return FastCopies(loaded.model, images.cpu(), labels.cpu())


def _passes(job: Pending) -> float:
    """Estimate the job's passes through the model, as its weight in the progress bar."""
    item = job.item
    per_image: float = len(job.budgets)
    if item.planned:
        attack = item.planned.attack
        per_image += attack.passes_for(item.plan.threat, job.budgets, item.loaded.past_boundary)
    return len(item.indices) * per_image
