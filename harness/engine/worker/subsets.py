"""Attacking some rows of a task, and putting the results among those of all rows."""

from dataclasses import replace

import torch
from torch import Tensor

from harness.core.attack import AttackTask, Proposal, SomeThreat


def copy_task(task: AttackTask[SomeThreat], rows: Tensor | None) -> AttackTask[SomeThreat]:
    """Copy these rows of a task, so that an attack cannot change the clean images in place."""
    if rows is None:
        targets = None if task.targets is None else task.targets.clone()
        return replace(
            task, images=task.images.clone(), labels=task.labels.clone(), targets=targets
        )
    return replace(
        task,
        images=task.images[rows],
        labels=task.labels[rows],
        targets=task.goal[rows].targets,
        indices=task.indices[rows.cpu().numpy()],
        surrogate=task.surrogate and copy_task(task.surrogate, rows),
    )


def merge_proposals(old: Proposal, new: Proposal, positions: Tensor) -> Proposal:
    """Return `old` with the rows at these positions replaced by those of `new`."""

    def merge(whole: Tensor, part: Tensor) -> Tensor:
        whole = torch.as_tensor(whole)
        return whole.index_copy(0, positions.to(whole.device), torch.as_tensor(part).to(whole))

    late = None if old.late is None or new.late is None else merge(old.late, new.late)
    radius = None if old.radius is None or new.radius is None else merge(old.radius, new.radius)
    return Proposal(merge(old.images, new.images), late, radius)
