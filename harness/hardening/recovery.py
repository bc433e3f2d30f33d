"""Recognising the ways in which adversarial training fails, and changing what caused them."""

from dataclasses import dataclass, replace

from harness.hardening.validation import Outcome
from harness.records.hardening import Plan, Problem

# These constants are our choice. A false alarm only costs the training since the last validation.
PGD_STEPS, _MOST_ATTACK_STEPS = 3, 24
"""PGD starts with the first number of steps, and recoveries may double them up to the second."""
_LEAST_MISSED_SHARE, _LEAST_MISSED_IMAGES = 0.1, 8
"""Training's attack must miss this share and this number of images, or chance may explain it."""
_OVERFITTED_SHARE = 0.7
"""A model may have overfitted to an attack once this share of its correct images survives it."""
_TOLERATED_ERROR_RATIO = 1.5
"""`auto` keeps the single step until a stronger attack causes this many times as many errors."""
_LONGEST_RAMP = 0.8
"""After a collapse, the budget may rise over at most this share of the training."""
_CLEAN_WEIGHT = 0.5
"""After a collapse, the loss on clean images has this weight."""
_BUDGET_CUT, _BUDGET_RISE = 0.7, 1.2
"""These are the factors by which `--max-clean-loss` moves the budget of training."""


@dataclass(frozen=True)
class Hyperparameters:
    """The values that may change during training."""

    attack_steps: int
    learning_rate: float
    ramp: float
    clean_weight: float = 0
    most_budget: float = 1
    """The largest share of the full budget at which training attacks."""

    @classmethod
    def of(cls, plan: Plan) -> "Hyperparameters":
        return cls(plan.attack_steps, plan.learning_rate, plan.ramp)


def diagnose(
    now: Outcome, *, is_finite: bool, has_learned: bool, last_robust: float, attack_steps: int
) -> tuple[Problem, str] | None:
    """Return the problem that a validation shows with a clause on the evidence, or None.

    Args:
        now: The result of the validation.
        is_finite: Whether the training loss has stayed finite.
        has_learned: Whether earlier weights were better than guessing.
        last_robust: The robust accuracy at the last sound validation.
        attack_steps: The steps of the attack that training uses.
    """
    if not is_finite:
        return "divergence", "the loss was not finite"
    if has_learned and not now.beats_guessing:
        return "collapse", f"a clean accuracy of {now.clean.mean():.1%} was no better than guessing"
    weak, strong = now.under_training_attack.mean(), now.under_stronger_attack.mean()
    # The stronger attack halves a low accuracy, or doubles the errors behind a high one.
    is_far_weaker = strong < weak / 2 or 1 - strong > 2 * (1 - weak)
    # An attack that still breaks many images, or still adds robustness, has more to teach.
    has_stalled = weak >= _OVERFITTED_SHARE * now.clean.mean() and now.robust.mean() <= last_robust
    least_missed = max(_LEAST_MISSED_SHARE, _LEAST_MISSED_IMAGES / len(now.clean))
    is_fooled = is_far_weaker and has_stalled and weak - strong >= least_missed
    if is_fooled and attack_steps < _MOST_ATTACK_STEPS:
        evidence = f"the accuracy was {weak:.1%} under training's attack and {strong:.1%} under a "
        return "catastrophic overfitting", evidence + "stronger one"
    return None


def auto_attack_steps(now: Outcome, steps: int) -> int:
    """Turn from one step to PGD if the stronger attack finds enough more to be worth the cost."""
    weak, strong = now.under_training_attack, now.under_stronger_attack
    finds_more = (~strong).sum() > _TOLERATED_ERROR_RATIO * (~weak).sum()
    is_too_weak = finds_more or 2 * strong.sum() < weak.sum()
    # No training is discarded here, so less evidence will do than for a recovery.
    is_clear = weak.sum() - strong.sum() >= _LEAST_MISSED_IMAGES // 2
    return max(steps, PGD_STEPS) if is_too_weak and is_clear else steps


def remedy(problem: Problem, old: Hyperparameters) -> tuple[Hyperparameters, str]:
    """Return the values to go on with, and words for the change."""
    if problem == "catastrophic overfitting":
        steps = max(PGD_STEPS, 2 * old.attack_steps)
        return replace(old, attack_steps=steps), f"an attack of {steps} steps"
    if problem == "divergence":
        return replace(old, learning_rate=old.learning_rate / 4), "a quarter of the learning rate"
    new = replace(
        old,
        learning_rate=old.learning_rate / 2,
        ramp=max(old.ramp, min(2 * old.ramp, _LONGEST_RAMP)),
        clean_weight=_CLEAN_WEIGHT,
    )
    if not old.clean_weight:
        return new, "half the learning rate, a slower ramp and half of the loss on clean images"
    # A constant answer is the best one if the budget lets the classes overlap.
    new = replace(new, most_budget=old.most_budget / 2)
    return new, f"half the learning rate and {new.most_budget:.0%} of the budget"


def steer_budget(old: Hyperparameters, budget_share: float, *, is_within: bool) -> Hyperparameters:
    """Lower the budget while clean accuracy is beyond `--max-clean-loss`, and else raise it."""
    most = min(1, old.most_budget * _BUDGET_RISE) if is_within else budget_share * _BUDGET_CUT
    return replace(old, most_budget=most)
