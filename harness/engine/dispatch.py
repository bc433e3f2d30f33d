"""Handing work items to an executor, with their images, and noting those that fail."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from harness.core.errors import InputError, is_full_disk
from harness.engine.executors import Executor
from harness.engine.items import Item
from harness.engine.work import Work, WorkResult
from harness.planning.plan import ModelPlan
from harness.records.folder import RunFolder
from harness.records.model_records import is_correct
from harness.records.schema import CARRIED
from harness.runtime.journal import Journal
from harness.subjects.subject import Subject


class Pending(NamedTuple):
    item: Item
    budgets: tuple[float, ...]
    earlier_files: Sequence[str] = ()
    """For a cumulative attack, the records that tell which of its images have fallen."""


@dataclass
class Dispatcher:
    executor: Executor
    folder: RunFolder
    journal: Journal
    failed: set[tuple[Subject, str]] = field(default_factory=set)
    """Each model with the name of an attack, or of a clean pass, that failed on it."""

    def perform(self, title: str, pending: Sequence[Pending]) -> Iterator[tuple[Item, WorkResult]]:
        """The items that succeed."""
        if not pending:
            return
        with self.journal.messenger.progress(title, sum(map(_cost, pending))) as update:
            done = 0.0
            for job, result in self.executor.map(self._loaded(pending)):
                if isinstance(result, WorkResult):
                    yield job.item, result
                else:
                    self.fail(job.item.plan, job.item.name, result)
                done += _cost(job)
                update(done, f"{job.item.name} on {job.item.subject.name}")

    def fail(self, plan: ModelPlan, attack: str, error: Exception) -> None:
        if isinstance(error, InputError) or is_full_disk(error):
            raise error
        if (plan.subject, attack) not in self.failed:
            self.failed.add((plan.subject, attack))
            self.journal.fail(plan.subject.name, plan.protocol.name, error, attack)

    def _loaded(self, pending: Iterable[Pending]) -> Iterator[tuple[Pending, Work]]:
        last: tuple[tuple[str, bytes], Tensor] | None = None
        for job in pending:
            item = job.item
            if (item.subject, item.name) not in self.failed:
                mark = (item.source.fingerprint, item.indices.tobytes())
                if last is None or last[0] != mark:
                    last = mark, item.source.read(item.indices)
                fallen = self._wrong_rows(job.earlier_files) if job.earlier_files else None
                yield job, item.work(job.budgets, last[1], fallen)

    def _wrong_rows(self, stems: Sequence[str]) -> pd.DataFrame:
        parts = []
        for records in (self.folder.read([stem]) for stem in stems):
            own = ~records.pop(CARRIED) if CARRIED in records else True
            parts.append(records[~is_correct(records) & own].drop(columns="split"))
        return pd.concat(parts, ignore_index=True)


def _cost(pending: Pending) -> float:
    item, budgets = pending.item, len(pending.budgets)
    attack = item.step and item.step.attack.attack
    searching = attack.passes_for(budgets, item.subject.past_boundary) if attack else 0
    return len(item.indices) * (budgets + searching)
