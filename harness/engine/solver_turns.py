"""Running a solver in turns that are each stored, so that it can be stopped and given more time.

A work item has one record, which each turn replaces. The record holds the seconds spent so far.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from harness.core.errors import OutOfTime
from harness.engine.executors.dispatch import Dispatcher, Pending
from harness.engine.items import CertificationItem, Item
from harness.engine.resume.reuse import StoredWork
from harness.protocol.certifiers import NamedCertifier
from harness.records.schema import CERTIFY, COUNTEREXAMPLE, Array
from harness.verification.contract import VerificationResult

_SHARE_OF_TIME_LEFT = 0.25
"""Under `--time-limit`, a solver may take this share of the remaining time in one round. It is our
choice: a larger share verifies more of the finished images, and finishes fewer."""
_SHORTEST_TURN = 0.1
"""Fewer seconds than this would not be enough to bound one image."""


class _Progress:
    """One work item with its latest record, if it has one."""

    def __init__(self, item: CertificationItem, stored: StoredWork) -> None:
        self.item, self.stored = item, stored
        self.stem: str | None = None
        self.result: VerificationResult | None = None
        self.seconds_left = 0.0
        self._is_from_this_command = self._has_stalled = False
        records = {stem: stored.folder.read([stem]) for stem in stored.intact_stems(item)}
        if records:
            stem = max(records, key=lambda s: (records[s]["seconds"].sum(), len(records[s])))
            self.result = _as_result(records[stem], item)
            has_the_budgets = set(records[stem]["eps"]) == set(item.budgets)
            self.stem = stem if has_the_budgets and item.is_answered_by(records[stem]) else None

    @property
    def seconds(self) -> float:
        return float(self.result.seconds.sum()) if self.result else 0.0

    @property
    def has_open_images(self) -> bool:
        return self.result is None or bool(self.result.is_due(self.item.task.unknown).any())

    @property
    def is_due(self) -> bool:
        has_time = self.seconds_left >= _SHORTEST_TURN and not self._has_stalled
        return self.stem is None or has_time

    def next_turn(self) -> Pending:
        self.item.task = replace(self.item.task, seconds=self.seconds_left, earlier=self.result)
        return Pending(self.item, self.item.budgets)

    def record(self, stem: str) -> None:
        # An earlier command's record stays until this run ends, since its manifest lists it.
        if self.stem not in (None, stem) and self._is_from_this_command:
            self.stored.remove(self.item, str(self.stem))
        before = self.seconds
        self.stem, self._is_from_this_command = stem, True
        self.result = _as_result(self.stored.folder.read([stem]), self.item)
        self._has_stalled = self.seconds == before and self.seconds_left >= _SHORTEST_TURN


def run_in_turns(
    method: NamedCertifier,
    items: Sequence[CertificationItem],
    stored: StoredWork,
    dispatcher: Dispatcher,
    time_limit: float | None,
) -> dict[Item, list[str]]:
    """Work on the items until their time is spent, and return the record file of each."""
    by_item: dict[Item, _Progress] = {item: _Progress(item, stored) for item in items}
    progress = list(by_item.values())
    if not dispatcher.may_work and any(part.stem is None for part in progress):
        raise OutOfTime
    available, stored_seconds = _seconds_available(method, dispatcher, time_limit), _total(progress)

    def due() -> list[_Progress]:
        left = available - (_total(progress) - stored_seconds)
        _share_out_time(progress, method.certifier.seconds or 0, left)
        return [p for p in progress if p.is_due and p.item.attack_id not in dispatcher.failed]

    if parts := due():
        title, total = f"Certificates ({method.name})", sum(p.seconds_left for p in parts) or 1
        with dispatcher.journal.messenger.progress(title, total) as update:
            while parts:
                for item, result in dispatcher.results([part.next_turn() for part in parts]):
                    by_item[item].record(stored.add(item, result))
                    update(min(_total(progress) - stored_seconds, total), _status(progress))
                parts = due()
            update(total, _status(progress))
    return {item: [part.stem] if part.stem else [] for item, part in by_item.items()}


def _seconds_available(
    method: NamedCertifier, dispatcher: Dispatcher, time_limit: float | None
) -> float:
    """Return the most time that the solver may take now, after this command's earlier rounds."""
    if not dispatcher.may_work:
        return 0
    spent = (
        taken for key, taken in dispatcher.seconds.items() if key.name == CERTIFY + method.name
    )
    available = (method.certifier.seconds or 0) - sum(spent)
    if time_limit:
        time_left = dispatcher.journal.started + time_limit - time.time()
        return min(available, _SHARE_OF_TIME_LEFT * time_left)
    return available


def _share_out_time(progress: Sequence[_Progress], seconds: float, available: float) -> None:
    """Share the run's `seconds` by the numbers of unknown images, counting the time spent so far.

    What a finished item has left goes to the others. An item that was added to a run later keeps
    its own share, even if the others have spent the whole.
    """
    counts = np.array([part.item.task.unknown.any(0).sum() for part in progress])
    spent = np.array([part.seconds for part in progress])
    is_open = np.array([part.has_open_images for part in progress], bool)
    per_image = max(
        seconds / max(counts.sum(), 1),
        (seconds - spent[~is_open].sum()) / max(counts[is_open].sum(), 1),
    )
    wanted = (per_image * counts - spent).clip(0) * is_open
    scale = np.clip(available / (wanted.sum() or 1), 0, 1)
    for part, more in zip(progress, scale * wanted, strict=True):
        part.seconds_left = float(more)


def _total(progress: Sequence[_Progress]) -> float:
    return sum(part.seconds for part in progress)


def _status(progress: Sequence[_Progress]) -> str:
    results = [part.result for part in progress if part.result]
    verified = sum(int(result.verified.any(0).sum()) for result in results)
    broken = sum(len({row for _, row in result.counterexamples}) for result in results)
    return f"{verified} verified, {broken} broken"


def _as_result(records: pd.DataFrame, item: CertificationItem) -> VerificationResult:
    """Return what the records hold, at the item's budgets. At any new budget nothing is known."""
    table = records.set_index(["eps", "index"])
    pairs = pd.MultiIndex.from_product([item.budgets, item.indices])

    def grid(column: str, default: float | None) -> Array:
        values = table[column].reindex(pairs, fill_value=default).to_numpy(copy=True)
        return values.reshape(len(item.budgets), -1)

    images = grid(COUNTEREXAMPLE, None)
    return VerificationResult(
        verified=grid("proved", default=False),
        shortfalls=grid("shortfall", np.nan),
        abstained=np.zeros(len(item.indices), bool),
        seconds=grid("seconds", 0.0),
        expected_seconds=grid("expected_seconds", 0.0),
        counterexamples={
            (budget, row): torch.frombuffer(bytearray(images[budget, row]), dtype=torch.float32)
            for budget, row in np.argwhere(pd.notna(images)).tolist()
        },
    )
