"""What an attack declares. Plans, findings and reports read its traits, and never its name."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from harness.core.errors import suggest
from harness.core.registry import canonical_name

_NEEDS = ("gradients", "scores", "labels", "surrogate", "signals", "inner-scores")


class Kind(Enum):
    """The kinds of attack, by what they use and how hard they try, the most informative first."""

    ITERATIVE = "iterative"
    ONE_STEP = "one-step"
    UNDECLARED = "other"
    QUERY = "query"
    ADAPTIVE = "adaptive"
    TRANSFER = "transfer"
    NOISE = "noise"


WHITE_BOX = (Kind.ONE_STEP, Kind.ITERATIVE)


@dataclass(frozen=True)
class Traits:
    """What an attack declares about itself. The traits are stored with the attack's records."""

    needs: Collection[str] | None = None
    """What the attack uses. An empty collection means nothing, and None means undeclared.

        "gradients"       The gradients of the model.
        "scores"          The model's logits or probabilities.
        "labels"          Only the model's predicted classes.
        "surrogate"       Another model to attack, in `task.surrogate`.
        "signals"         The model's detection signals, with their `task.limits`.
        "inner-scores"    The gradients that the probe found inside a model that masks its own.
    """
    threats: Collection[str | type] = ("linf", "l2")
    """The threat models that the attack works under, by name or by class."""
    iterative: bool = False
    """Whether the attack searches over many steps, so that a weaker attack should not beat it."""
    stops_at_boundary: bool = False
    """Whether the attack's images lie only just past the decision boundary.

    Any confidence signal flags such images, so they are left out of a detector's AUC.
    """
    may_stop_early: bool = False
    """Whether the attack stops at the decision boundary unless `task.past_boundary` is set."""
    minimises: bool = False
    """Whether one search for the smallest perturbation serves all budgets."""
    tries_all: bool = False
    """Whether the attack tries every proposal on a fine grid, so that gradients add nothing."""
    any_task: bool = False
    """Whether the attack also works on multi-label models, segmenters and object detectors.

    It does if it reads the model only through `task.model.gradient` and `task.goal.margin`.
    """

    def __post_init__(self) -> None:
        if self.needs is not None:
            needs = frozenset([self.needs] if isinstance(self.needs, str) else self.needs)
            for need in needs - set(_NEEDS):
                raise ValueError(f"An attack cannot need '{need}'. {suggest(need, _NEEDS)}")
            object.__setattr__(self, "needs", needs)
        threats = [self.threats] if isinstance(self.threats, str | type) else self.threats
        object.__setattr__(self, "threats", tuple(threats))

    def uses(self, need: str) -> bool:
        """Return whether the attack has declared this need."""
        return need in (self.needs or ())

    def fits(self, threat_name: str, threat_class: type) -> bool:
        """Return whether the attack works under the threat of this name and class."""
        names = [canonical_name(threat) for threat in self.threats if isinstance(threat, str)]
        classes = tuple(threat for threat in self.threats if isinstance(threat, type))
        return canonical_name(threat_name) in names or issubclass(threat_class, classes)

    def feeds_auc(self, past_boundary: bool) -> bool:
        """Return whether the attack's images are fair to score a detector on."""
        return not self.stops_at_boundary and (past_boundary or not self.may_stop_early)

    @property
    def kind(self) -> Kind:
        """The kind of the attack, which follows from `needs` and `iterative`."""
        if self.needs is None:
            return Kind.UNDECLARED
        if self.uses("signals"):
            return Kind.ADAPTIVE
        if self.uses("surrogate"):
            return Kind.TRANSFER
        if self.uses("gradients"):
            return Kind.ITERATIVE if self.iterative else Kind.ONE_STEP
        return Kind.QUERY if self.needs else Kind.NOISE
