"""A few queries on a few images, which tell whether many are worth their time."""

from collections.abc import Sequence
from dataclasses import replace

from harness import AttackTask
from harness.attacks.pgd import PGD
from harness.attacks.square import Square

_PGD_STEPS = 10
_LARGEST_GAIN = 0.05
"""So that one image does not decide alone."""
_TELLING_GAIN = {"linf": 0.008, "l2": 0.004}


def queries_help(task: AttackTask, budgets: Sequence[float]) -> bool:
    """Whether random squares get further from where PGD ends, at any of the budgets.

    A gain is a share of the image's gap, or of PGD's own progress if that is larger.
    """
    task, pgd = replace(task, past_boundary=True), PGD(_PGD_STEPS, restarts=1, exhaustive=True)
    clean_score = task.goal.margin(task.model.logits(task.images))
    for eps in filter(None, reversed(budgets)):
        score, gain = Square().try_from(task, eps, next(pgd.sweep(task, [eps])).images)
        share = gain / clean_score.abs().maximum(score - clean_score)
        if share.nan_to_num(0).clamp(0, _LARGEST_GAIN).mean() > _TELLING_GAIN[task.threat.norm]:
            return True
    return False
