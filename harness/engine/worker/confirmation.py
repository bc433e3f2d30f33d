"""Confirming an attack's successes against a service, which may give a wrong answer now and then.

An attack stops at its first success on an image. If that success was a glitch of the service, the
image would count as robust after a search that ended early, so it is attacked again.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from harness.core.attack import AttackTask, Proposal
from harness.core.inference.service import Service
from harness.core.losses import predicted
from harness.core.threat import Threat
from harness.engine.worker.judge import make_legal
from harness.engine.worker.subsets import merge_proposals

_ATTEMPTS = 3
"""An image is attacked at most this often. It is our choice, and each attempt costs queries."""


def confirmed_proposals(
    service: Service,
    task: AttackTask[Threat],
    rows: Tensor,
    budgets: Sequence[float],
    attack_rows: Callable[[Tensor], Iterable[Proposal]],
) -> list[Proposal]:
    """Return a proposal for each budget, attacking again where the judge contradicts a success.

    `attack_rows` attacks the given rows of the task at every budget.
    """
    remaining = torch.arange(len(rows), device=rows.device)
    proposals: list[Proposal] = []
    for _ in range(_ATTEMPTS):
        attacked = rows[remaining]
        outages_before = service.misleading_outages
        with service.recording_classes() as answers_for:
            found = [_copy(proposal) for proposal in attack_rows(attacked)]
        may_be_misled = service.misleading_outages > outages_before
        needs_retry = torch.zeros_like(remaining, dtype=torch.bool)
        for eps, proposal in zip(budgets, found, strict=True):
            claimed, confirmed = _successes(task, attacked, proposal, eps, answers_for)
            needs_retry |= ~confirmed & (claimed | may_be_misled)
        if proposals:
            pairs = zip(proposals, found, strict=True)
            found = [merge_proposals(old, new, remaining) for old, new in pairs]
        proposals, remaining = found, remaining[needs_retry]
        if not len(remaining):
            break
    task.model.tally.contradictions += len(remaining)
    return proposals


def _successes(
    task: AttackTask[Threat],
    rows: Tensor,
    proposal: Proposal,
    eps: float,
    answers_for: Callable[[Tensor], tuple[int, ...]],
) -> tuple[Tensor, Tensor]:
    """Return which images the service misclassified during the attack, and which it still does.

    Under `--target`, only a prediction of the target counts.
    """
    images, clean, goal = proposal.images, task.images[rows], task.goal[rows]
    # The service's answers are looked up by an image's exact bytes, which `make_legal` may change
    # by rounding. So only a proposal that is not itself an image, such as an angle, is converted.
    if getattr(images, "shape", None) != clean.shape:
        images = make_legal(task.threat, clean, images, eps).images
    images = images.to(clean)
    answers = [(row, answer) for row, image in enumerate(images) for answer in answers_for(image)]
    answered_rows, classes = rows.new_tensor(answers).reshape(-1, 2).T
    claimed = torch.zeros_like(rows, dtype=torch.bool)
    claimed[answered_rows[goal[answered_rows].is_met(classes)]] = True
    confirmed = claimed.clone()
    if claimed.any():
        with task.model.judging():
            verdict = predicted(task.model.logits(images[claimed]))
        confirmed[claimed] = goal[claimed.nonzero()[:, 0]].is_met(verdict)
    return claimed, confirmed


def _copy(proposal: Proposal) -> Proposal:
    """Copy a proposal, because the attack may reuse its tensors for the next budget."""
    parts = vars(proposal).values()
    return Proposal(*(part.detach().clone() if torch.is_tensor(part) else part for part in parts))
