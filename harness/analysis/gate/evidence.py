"""Decides whether a run was strong enough to fail a gate. A weaker run never passes."""

from collections.abc import Sequence

from harness.analysis.findings.model import why_degenerate
from harness.analysis.strength import ENOUGH_IMAGES, is_exact, is_idle_plugin, strong_attacks
from harness.core.errors import short_list
from harness.records.manifest import AttackEntry, Manifest
from harness.records.model_records import ModelRecords

_FEWEST_STEPS = 3
"""A gate requires this many steps. We chose the number because a search of one or two steps is
little stronger than FGSM with a random start."""
_FEWEST_QUERIES = 1000
"""A gate requires this many queries for one image at one budget. We chose a fifth of what
AutoAttack gives Square Attack."""


def why_too_few_images(models: Sequence[ModelRecords]) -> str:
    """Return why a time limit left too few images, or "". A sample that the user chose will do."""
    counts = [model.entry.finished for model in models if model.entry.finished is not None]
    if not counts or min(counts) >= ENOUGH_IMAGES:
        return ""
    return (
        f"the time limit left only {min(counts)} images, and a gate needs {ENOUGH_IMAGES}. Repeat "
        "the run with the same --out to go on"
    )


def why_meaningless(models: Sequence[ModelRecords]) -> str:
    """Return why this model's robustness means nothing, or ""."""
    if reason := next(filter(None, map(why_degenerate, models)), ""):
        return f"{reason}, so its robustness means nothing. Check its weights and preprocessing"
    return ""


def why_too_weak(models: Sequence[ModelRecords], manifest: Manifest) -> str:
    """Return why the worst case under one of these threats says little about robustness, or ""."""
    for model in (model for model in models if model.threat.adversarial):
        if not model.attacks:
            return "no attack was run. Run it again without --attacks none"
        if model.is_targeted:
            return (
                "the attacks aimed at a target, and ignored other wrong answers. Run it again "
                "without --target, or judge this run with --attack worst-case"
            )
        if model.threat.universal:
            return (
                "all images got one perturbation, which is far weaker than one for each. Run it "
                "again without --universal, or judge this run with --attack worst-case"
            )
        queries = model.entry.most_queries
        if queries and queries < _FEWEST_QUERIES:
            return (
                f"--max-queries left an attack only {queries} queries for an image, and a gate "
                f"needs {_FEWEST_QUERIES:,}. Raise it, or judge this run with --attack worst-case"
            )
        searched = any(_is_long(model.entry.attacks[attack]) for attack in strong_attacks(model))
        if not (manifest.preset == "standard" or searched or is_exact(model)):
            if idle := [attack for attack in model.attacks if is_idle_plugin(model, attack)]:
                return (
                    f"{short_list(idle)} changed no image under {model.entry.threat}. Check what "
                    "the plugin's attack returns, or run it again with --preset standard"
                )
            return (
                f"only {short_list(model.attacks)} ran under {model.entry.threat}, which can "
                "overstate robustness by far. Run it again with --preset standard, or judge one "
                f"attack with --attack {model.attacks[0]}"
            )
    return ""


def _is_long(attack: AttackEntry) -> bool:
    fewest = {"steps": _FEWEST_STEPS, "queries": _FEWEST_QUERIES}
    efforts = ((attack.options.get(name), least) for name, least in fewest.items())
    return all(effort >= least for effort, least in efforts if isinstance(effort, int))
