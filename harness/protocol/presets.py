"""The presets, as lists of stages. A threat's `attacks` can add to the attacks named here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.core.registry import canonical_name
from harness.core.threat import Threat
from harness.records.audit import LONGER_SEARCH, OUR_GRADIENT_STAGE
from harness.records.manifest import Diagnosis
from harness.records.model_records import ModelRecords

PAPER_SWEEP = tuple(step / 30 for step in range(31))
"""These are the KCN paper's FGSM budgets, in standard deviations of the data."""
QUICK_SAMPLES = {"paper": 1000, "standard": 100}
"""`--quick` uses this many images. We chose fewer for `standard`, whose attacks cost more."""
MAIN_JOB_BUDGETS = (PAPER_SWEEP[9], PAPER_SWEEP[12], PAPER_SWEEP[15])
"""We chose the paper's headline of 0.3 σ and two above it. Smaller budgets leave more survivors,
which take far longer to attack."""
MAIN_JOB_SAMPLES = 500
"""The strong attacks see this many images. We chose it for 95% intervals within ±4.4 points."""
QUICK_MAIN_JOB_SAMPLES = 20
_GRADIENT_FREE = ("square", "finite-difference")
_GRADIENT_FREE_UNDER = {"l0": ("sparse-rs",), "patch": ("patch-rs",)}
_FULL_ATTACK = {
    "linf": (("pgd", "multi-target"), ("apgd", "fab"), ("square",)),
    "l2": (("pgd", "multi-target", "fab-fmn"), ("apgd", "fab"), ("square",)),
    "l1": (("pgd", "shrinking-pgd"), ("apgd",), ("square",)),
    "l0": (("sigma-zero",), (), ("sparse-rs",)),
    "patch": (("patch-pgd",), (), ("patch-rs",)),
}
"""The full attack has three stages under each threat, with the cheapest first: our gradient
attacks, AutoAttack's gradient attacks, and the score-based attacks."""
SHORT_SEARCH = "short-search"
LONGER_SEARCH_ATTACK = "multi-target:steps=36,restarts=1,classes=99"
"""Under ℓ∞ this attack comes before the full attack. It makes most of the progress that the full
attack would, so fewer images need that. The numbers are our choice. Under ℓ2 there is no such
stage, because there a large gain of any attack is a sign that margins mislead."""
# These stages of the audit follow `OUR_GRADIENT_STAGE`. run.json stores the numbers.
_AUTOATTACK_STAGE = 3
_SCORE_BASED_STAGE = 4
_DECISION_BASED_STAGE = 5


@dataclass(frozen=True)
class Condition:
    """A condition decides whether a stage runs, from stored facts, so a resumed run agrees."""

    holds: Callable[[ModelRecords], bool]
    reason: str
    """The reason to print when the stage runs, in which {model} stands for the model's name."""
    settled_by_probe: Callable[[Diagnosis], bool | None] = lambda _: None
    """This function gives the answer from the probe alone, or None if the attacks must decide."""


@dataclass(frozen=True)
class Stage:
    attacks: tuple[str, ...]
    on: Literal["all", "survivors"] = "all"
    """Survivors are the images that no earlier attack has broken."""
    when: Condition | None = None
    audit_stage: int = 0
    """The stage's number in the audit, which chooses its survivors, or 0 if it is not audited."""


UNIVERSAL_ATTACK = "universal"
STAGES_FOR_SEVERAL_UNITS = (
    Stage(("noise", "short-multi-loss")),
    Stage(("multi-loss",), "survivors", audit_stage=OUR_GRADIENT_STAGE),
)
"""`standard` has these stages for every task but classification."""


def preset_stages(preset: str | None, threat: Threat) -> list[Stage]:
    """Return a preset's stages. The plan drops attacks that do not fit the threat or the model."""
    if preset == "paper":
        attacks = ("fgsm", "fgsm-transfer") if threat.name in ("linf", "l2") else threat.attacks
        return stages_with_fallbacks(attacks or ("fgsm", "fgsm-transfer"), threat)
    return _standard_stages(threat)


def _standard_stages(threat: Threat) -> list[Stage]:
    """Return the stages of `standard`: the short search and its companions, then the audit's."""
    ours, published, score_based = _FULL_ATTACK.get(threat.name, _FULL_ATTACK["linf"])
    extra = (name for name in threat.attacks if name not in (*ours, *published, *score_based))
    longer = (LONGER_SEARCH_ATTACK,) if threat.name == "linf" else ()
    is_discontinuous = _probe_condition(lambda probe: probe.coarse or probe.jump > 0)
    return [
        Stage(("noise", "fgsm", "fgsm-transfer", SHORT_SEARCH)),
        _TRANSFER,
        Stage(("short-bpda",), "survivors"),
        *(Stage((name,), "survivors") for name in extra),
        Stage(("adaptive",)),
        Stage(longer, "survivors", audit_stage=LONGER_SEARCH),
        *(Stage((name,), "survivors", audit_stage=OUR_GRADIENT_STAGE) for name in ours),
        Stage(("auto-bpda",), "survivors", audit_stage=OUR_GRADIENT_STAGE),
        *(Stage((name,), "survivors", audit_stage=_AUTOATTACK_STAGE) for name in published),
        *(Stage((name,), "survivors", audit_stage=_SCORE_BASED_STAGE) for name in score_based),
        Stage(("finite-difference",), "survivors", _GRADIENTS_ARE_MISSING, _SCORE_BASED_STAGE),
        Stage((_decision_based(threat),), "survivors", is_discontinuous, _DECISION_BASED_STAGE),
    ]


def stages_with_fallbacks(attacks: Sequence[str], threat: Threat) -> list[Stage]:
    """Return a stage of these attacks on all images, then fallbacks for masked gradients."""
    if not attacks:
        return []
    # Options count as part of a name, so square:queries=10 does not replace the full `square`.
    named = set(map(canonical_name, attacks))
    extra = (name for name in _GRADIENT_FREE_UNDER.get(threat.name, ()) if name in threat.attacks)
    others = tuple(name for name in (*_GRADIENT_FREE, *extra) if canonical_name(name) not in named)
    is_coarse = _probe_condition(lambda probe: probe.coarse)
    return [
        Stage(tuple(attacks)),
        _TRANSFER,
        Stage(others, when=_GRADIENTS_ARE_MISSING),
        Stage((_decision_based(threat),), "survivors", is_coarse),
    ]


def _decision_based(threat: Threat) -> str:
    return "rays" if threat.name == "linf" else "hop-skip-jump"


def _probe_condition(by_probe: Callable[[Diagnosis], bool]) -> Condition:
    return Condition(lambda model: by_probe(model.entry.diagnosis), "", by_probe)


def has_paper_sweep(threat: Threat) -> bool:
    """Return whether the KCN paper's budgets are for this threat."""
    return threat.name == "linf"


def budget_search_attacks(probe: Diagnosis, threat: Threat) -> tuple[str, ...]:
    """Return the cheapest attacks that show roughly at which budgets a model breaks.

    The numbers of queries are our choice, and are a small share of those of a full attack.
    """
    if not probe.is_black_box:
        return ("short-search", "short-bpda") if probe.inner_views else ("short-search",)
    return (f"{_decision_based(threat)}:queries=500" if probe.coarse else "square:queries=200",)


_TRANSFER = Stage(("pgd-transfer",), when=_probe_condition(lambda probe: probe.is_black_box))
_GRADIENTS_ARE_MISSING = Condition(
    lambda model: model.lacked_gradients,
    "gradients of {model} were zero or NaN during the attacks",
    lambda probe: True if probe.lacks_gradients else None,
)
