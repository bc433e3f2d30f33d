"""Asking an attack for its proposals, either on all images or on those that are still unbroken."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.errors import AttackError
from harness.core.tensors import pick
from harness.core.threat import Legal, Threat
from harness.engine.executors.work import Work
from harness.engine.worker.confirmation import confirmed_proposals
from harness.engine.worker.judge import make_legal
from harness.engine.worker.plugin_checks import guarded_sweep, is_plugin
from harness.engine.worker.subsets import copy_task
from harness.records.schema import Array
from harness.runtime.environment import seed_everything
from harness.toolkit import Enumerable

Task = AttackTask[Threat]


class Proposed(NamedTuple):
    eps: float
    rows: Tensor | None
    """The positions of the attacked images in the slice, or None for all of them."""
    proposal: Proposal | None
    """The proposal, or None if the budget is 0 or no image was left to attack."""


def propose(
    work: Work, task: Task, attack: Attack | None, unbroken: Callable[[float], Array] | None
) -> Iterator[Proposed]:
    """Yield the attack's proposal for each budget in turn.

    For a cumulative attack, `unbroken(eps)` gives the positions of the images to attack. It is
    called only when that budget's turn comes, so it can reflect the verdicts at smaller budgets.
    """

    def rows_at(eps: float) -> Tensor | None:
        return torch.from_numpy(unbroken(eps)).to(task.images.device) if unbroken else None

    if 0 in work.budgets:
        yield Proposed(0.0, rows_at(0), None)
    budgets = [eps for eps in work.budgets if eps]
    if attack is None or not budgets:
        return
    if isinstance(task.threat, Enumerable) and is_plugin(task.threat):
        # A grid search calls `realize` itself, before the judge could check what that returns.
        make_legal(task.threat, task.images[:1], task.threat.candidates(budgets[0])[:1], budgets[0])
    seed_everything(work.seed + int(work.indices[0]) + 1)
    # One sweep can serve several budgets only on the same images, and survivors differ by budget.
    is_one_sweep = unbroken is None or (work.minimises and task.threat.nested)
    for group in [budgets] if is_one_sweep else [[eps] for eps in budgets]:
        swept = rows_at(group[0])
        for eps, proposal in zip(group, _confirmed_sweep(attack, task, swept, group), strict=True):
            rows = rows_at(eps)
            if proposal is not None and swept is not None and rows is not None:
                proposal = _select(proposal, torch.isin(swept, rows)) if len(rows) else None
            yield Proposed(eps, rows, proposal)


def legal_images(task: Task, proposed: Proposed) -> Legal:
    """Return the images that a proposal stands for, within the threat model and the budget."""
    eps, rows, proposal = proposed
    selected = slice(None) if rows is None else rows
    clean = task.images[selected]
    if proposal is None:
        zeros = clean.new_zeros(len(clean))
        return Legal(clean, zeros, zeros.bool())
    legal = make_legal(task.threat, clean, proposal.images, eps)
    if task.targets is None:
        return legal
    # An image whose label is its target is left as it is.
    attackable = (task.targets != task.labels)[selected]
    images = pick(attackable, legal.images, clean)
    return Legal(images, legal.size * attackable, legal.repaired & attackable)


def _confirmed_sweep(
    attack: Attack, task: Task, rows: Tensor | None, budgets: list[float]
) -> Iterable[Proposal | None]:
    if rows is not None and not len(rows):
        return [None] * len(budgets)
    sweep = partial(_sweep, attack, task, budgets)
    if not task.model.service or task.model.draws > 1:
        return sweep(rows)
    if rows is None:
        rows = torch.arange(len(task.images), device=task.images.device)
    return confirmed_proposals(task.model.service, task, rows, budgets, sweep)


def _sweep(
    attack: Attack, task: Task, budgets: list[float], rows: Tensor | None
) -> Iterator[Proposal]:
    task = copy_task(task, rows)
    if is_plugin(attack):
        proposals = guarded_sweep(attack, task, budgets)
    else:
        proposals = attack.sweep(task, budgets)
    count = 0
    for count, proposal in enumerate(proposals, start=1):
        if count > len(budgets):
            break
        _require_valid(proposal, len(task.images))
        yield proposal
    if count != len(budgets):
        raise AttackError(f"sweep must yield one Proposal for each of its {len(budgets)} budgets.")


def _require_valid(proposal: object, count: int) -> None:
    if not isinstance(proposal, Proposal):
        raise AttackError("sweep must yield a harness.Proposal(images) for each budget.")
    images = proposal.images
    # The judge would replace an image of NaNs by the clean one, which would look like robustness.
    if isinstance(images, Tensor) and images.numel() and images.shape[:1] == (count,):
        all_nan = int(images.reshape(count, -1).isnan().all(1).sum())
        if all_nan > count / 2:
            raise AttackError(
                f"the attack returned only NaN for {all_nan} of {count} images. Look for a "
                "division by zero in it."
            )
    for name, value in {"late": proposal.late, "radius": proposal.radius}.items():
        if value is not None and np.shape(value) != (count,):
            raise AttackError(f"Proposal.{name} must be a tensor with one value for each image.")


def _select(proposal: Proposal, mask: Tensor) -> Proposal:
    """Keep some rows, and drop the radii, since those of survivors alone would bias the median."""
    images, late = proposal.images, proposal.late
    if mask.all() or np.shape(images)[:1] != mask.shape:  # The judge refuses a wrong shape.
        return Proposal(images, late)
    return Proposal(images[mask.to(images.device)], None if late is None else late[mask])
