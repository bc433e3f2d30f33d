"""Measures how hard a model was attacked, which decides what its figures can be used for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.core.info import ACCESS
from harness.core.traits import Kind
from harness.records.certificates import Certificates
from harness.records.model_records import ModelRecords

ENOUGH_IMAGES = 100
"""The fewest images that a time limit may leave. With fewer, a 95% interval exceeds ±10 points."""
_ACCESS_LEVELS: dict[str, int] = {access: len(ACCESS) - i for i, access in enumerate(ACCESS)}


class Strength(NamedTuple):
    """The attacker's access to one model. A larger tuple is a stronger attacker."""

    access: int
    """The level of access: 1 for labels, 2 for scores and 3 for gradients."""
    queries: float
    """The value of `--max-queries` if it limited a search, and otherwise infinity."""

    def __str__(self) -> str:
        limit = "" if math.isinf(self.queries) else f" with at most {self.queries:,} queries"
        return f"through {ACCESS[-self.access]}{limit}"


def strengths(models: Sequence[ModelRecords]) -> list[Strength]:
    """Return the strength of the attacker of each model. The models share one threat.

    A model's access is capped at the highest level that any attack used on any of the models. For
    example, if only query attacks ran, nothing used a white box's gradients, so they do not make
    its attacker stronger than that of a black box. The same holds for a corruption, and for a grid
    search that tries every candidate.
    """
    used = max((_access_used(m, attack) for m in models for attack in m.attacks), default=1)
    return [
        Strength(min(_ACCESS_LEVELS[m.entry.diagnosis.offers], used), query_limit(m, m.attacks))
        for m in models
    ]


def query_limit(model: ModelRecords, attacks: Sequence[str]) -> float:
    """Return `--max-queries` if it limited any of these attacks, and otherwise infinity."""
    traits = (model.entry.attacks[name].traits for name in attacks)
    searches = any(t.kind in (Kind.QUERY, Kind.UNDECLARED) and not t.tries_all for t in traits)
    if model.entry.most_queries is None or not searches:
        return math.inf
    return int(model.folder.manifest().settings["max_queries"])


def strong_attacks(model: ModelRecords) -> list[str]:
    """Return the iterative white-box attacks that ran, or for a black box the query attacks."""
    kind = Kind.QUERY if model.entry.diagnosis.is_black_box else Kind.ITERATIVE
    return [attack for attack in model.attacks_of_kind(kind) if not is_idle_plugin(model, attack)]


def is_idle_plugin(model: ModelRecords, attack: str) -> bool:
    """Return whether a plugin's attack changed no image that it saw, whatever its traits say."""
    if model.entry.attacks[attack].is_built_in:
        return False
    # The other rows of a cumulative attack are copies, which hold earlier attacks' perturbations.
    sizes = model.records(attack)["perturbation"][model.attacked(attack)]
    return len(sizes) > 0 and not (sizes > 0).any()


def is_exact(model: ModelRecords) -> bool:
    """Return whether a grid search tried every candidate, or certificates left no image unknown."""
    if model.tried_all:
        return True
    return bool(model.entry.certificates) and not Certificates(model).unknown.any()


def _access_used(model: ModelRecords, attack: str) -> int:
    if model.tried_all:
        return _ACCESS_LEVELS["labels"]
    needs = model.entry.attacks[attack].traits.needs
    # An attack that does not declare its needs may have used all that the model offers.
    used = [model.entry.diagnosis.offers] if needs is None else needs
    return max((_ACCESS_LEVELS.get(need, 1) for need in used), default=1)
