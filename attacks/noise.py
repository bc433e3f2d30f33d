"""Random noise, as a control. A gradient attack that does no better than noise has been misled."""

from collections.abc import Iterator, Sequence

from harness import Attack, AttackTask, Ball, Proposal, Traits


class Noise(Attack):
    """One random direction for each image, at the full size of each budget."""

    traits = Traits(needs=(), threats=(Ball,), any_task=True)
    passes = 0

    def sweep(self, task: AttackTask, budgets: Sequence[float]) -> Iterator[Proposal]:
        step = task.threat.steepest(task.uniform())
        for eps in budgets:
            yield Proposal(task.images.add(step, alpha=eps).clamp_(0, 1))
