"""A few queries on the probe's images, which tell whether many are worth their time."""

from collections.abc import Sequence

from harness.attacks.pgd import PGD
from harness.attacks.square import Square
from harness.core.attack import AttackTask
from harness.core.threat import Ball, Threat
from harness.subjects.subject import Subject

_PGD_STEPS = 10
_LARGEST_GAIN = 0.05
"""So that one image does not decide alone."""
_TELLING_GAIN = 0.006


def queries_help(subject: Subject, threat: Threat, budgets: Sequence[float]) -> bool:
    """Whether random squares get further from where PGD ends, at any of the budgets.

    A gain is a share of the image's gap, or of PGD's own progress if that is larger.
    """
    assert isinstance(threat, Ball)
    (images, labels), model = subject.labelled_probe(), subject.model
    task = AttackTask(model, images, labels, threat, subject.probe()[1], past_boundary=True)
    clean_score = task.goal.margin(model.logits(images))
    pgd = PGD(_PGD_STEPS, restarts=1, exhaustive=True)
    for eps in filter(None, reversed(budgets)):
        reached = next(pgd.sweep(task, [eps])).images
        score, gain = Square().try_from(task, eps, reached)
        share = gain / clean_score.abs().maximum(score - clean_score)
        if share.nan_to_num(0).clamp(0, _LARGEST_GAIN).mean() > _TELLING_GAIN:
            return True
    return False
