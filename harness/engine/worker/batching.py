"""Running several work items of one attack as a single search, so that a GPU gets full batches.

Each item is still judged and stored alone, so the records equal those of separate searches.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from harness.core.attack import Proposal
from harness.core.goal import Goal
from harness.core.inference.pass_counts import Tally
from harness.core.task_names import scoring_of
from harness.engine.executors.work import SharedObjects, Work, WorkResult
from harness.engine.worker.execution import make_task
from harness.engine.worker.plugin_checks import is_plugin
from harness.engine.worker.proposals import Proposed, propose
from harness.engine.worker.recorder import Recorder
from harness.records.schema import Array


def batch_key(work: Work, shared: SharedObjects) -> tuple[object, ...] | None:
    """Return a key that is equal for items that may share a search, or None if it runs alone."""
    attack = shared.attacks.get(work.attack)
    is_by_image = attack is not None and attack._is_by_image and not is_plugin(attack)
    if not is_by_image or work.is_replay or work.save_images or work.surrogate or work.draws > 1:
        return None
    # A service's answers are logged for each work item, so its items cannot share a search.
    if shared.models[work.dataset.name, work.model].service:
        return None
    # Only a classifier's items are sure to have one image size, and one search each.
    if not scoring_of(work.dataset.task).has_one_class:
        return None
    return work.dataset.name, work.model, work.threat, work.attack, work.budgets


def execute_batch(
    works: Sequence[Work], shared: SharedObjects, device: torch.device
) -> list[WorkResult]:
    joined, attack = _join(works), shared.attack_for(works[0])
    task = make_task(joined, shared, device)
    recorders = [Recorder(work, make_task(work, shared, device), attack) for work in works]
    spans = list(pairwise([0, *accumulate(len(work.indices) for work in works)]))

    def unbroken_positions(eps: float) -> Array:
        parts = [
            recorder.broken.unbroken_positions(eps) + start
            for recorder, (start, _) in zip(recorders, spans, strict=True)
            if recorder.broken
        ]
        return np.concatenate(parts)

    search_tally, tallies = Tally(), [Tally() for _ in works]
    task.model.tally = search_tally
    unbroken = unbroken_positions if recorders[0].broken else None
    for proposed in propose(joined, task, attack, unbroken):
        for recorder, tally, span in zip(recorders, tallies, spans, strict=True):
            task.model.tally = tally
            recorder.record(_cut_out(proposed, *span))
        task.model.tally = search_tally
    # The passes of the search are counted with the first item, since only the total is reported.
    tallies[0] = _add(search_tally, tallies[0])
    results = []
    for recorder, tally in zip(recorders, tallies, strict=True):
        task.model.tally = tally
        results.append(recorder.result())
    return results


def _join(works: Sequence[Work]) -> Work:
    targets = [work.goal.targets for work in works if work.goal.targets is not None]
    labels = torch.cat([work.goal.labels for work in works])
    return replace(
        works[0],
        indices=np.concatenate([work.indices for work in works]),
        images=torch.cat([work.images for work in works]),
        goal=Goal(labels, torch.cat(targets) if targets else None),
    )


def _cut_out(proposed: Proposed, start: int, end: int) -> Proposed:
    """Return the part of a joined proposal that belongs to the images from `start` to `end`."""
    eps, rows, proposal = proposed
    selected: Tensor | slice = slice(start, end)
    if rows is not None:
        selected = (rows >= start) & (rows < end)
        rows = rows[selected] - start
    if proposal is None or (rows is not None and not len(rows)):
        return Proposed(eps, rows, None)
    late = None if proposal.late is None else proposal.late[selected]
    radius = None if proposal.radius is None else proposal.radius[selected]
    return Proposed(eps, rows, Proposal(proposal.images[selected], late, radius))


def _add(one: Tally, other: Tally) -> Tally:
    return Tally(*(getattr(one, f.name) + getattr(other, f.name) for f in fields(Tally)))
