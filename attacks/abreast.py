"""A random search that tries several changes in one call, for the few images that last long."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.attacks.outlook import Checked, Outlook
from harness.attacks.random_search import RandomSearch
from harness.toolkit import pick

_QUERIES_FOR_EACH_CANDIDATE = 100
_MOST_CANDIDATES = 8


@dataclass
class Abreast(Checked):
    """Late in a run nearly every change is refused, so little is lost by keeping only the best."""

    search: RandomSearch
    """Its `mutate` must depend on nothing but its current images."""
    calls: list[range]
    """The steps of the search that each call serves."""

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        search, own = self.search, self.calls[step]
        if len(own) == 1:
            return search.advance(own[0])
        candidates = torch.stack([search.mutate(each) for each in own])
        logits = self.task.model.logits(candidates.flatten(0, 1))
        columns = torch.arange(len(self.clean), device=self.clean.device)
        margins = self.goal[columns.repeat(len(own))].margin(logits)
        score, chosen = margins.view(len(own), -1).max(0)
        search.current = pick(score > search.score, candidates[chosen, columns], search.current)
        search.score = search.score.maximum(score)
        return search.current, search.score

    def is_late(self, step: int) -> bool:
        return self.search.is_late(self.calls[step][0])

    def keep(self, kept: Tensor) -> None:
        super().keep(kept)
        self.search.keep(kept)


def abreast(search: RandomSearch, outlook: Outlook, clean_score: Tensor) -> Abreast:
    """`outlook` goes by the steps of the search."""
    calls, step = [], 0
    while step <= search.steps:
        width = min(max(step // _QUERIES_FOR_EACH_CANDIDATE, 1), _MOST_CANDIDATES)
        calls.append(range(step, min(step + width, search.steps + 1)))
        step += width
    task, clean = search.task, search.clean
    walk = Abreast(task, search.eps, len(calls) - 1, clean, search.goal, clean, search, calls)
    checks = {
        at: outlook[step] for at, call in enumerate(calls) for step in call if step in outlook
    }
    walk.check_by(checks, clean_score)
    return walk
