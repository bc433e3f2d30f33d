"""The sentences of the methods paragraph on how a model was hardened."""

from collections.abc import Callable, Iterator

from harness.analysis.units import format_eps
from harness.records.hardening import Hardening
from harness.records.manifest import Manifest
from harness.reports.render.formatting import listing, plural

Cite = Callable[[str, str], str]
"""A function that marks a text with citation keys."""
_METHODS = {
    "fast": ("single-step adversarial training", "wong2020fast"),
    "pgd": ("adversarial training", "madry2018towards"),
    "trades": ("TRADES with β = 6", "zhang2019theoretically"),
    "certified": ("training on interval bounds", "gowal2018effectiveness"),
}


def sentences(manifest: Manifest, cite: Cite) -> Iterator[str]:
    if not (hardening := manifest.hardening):
        return
    plan = hardening.plan
    labels = {name: threat.label for name, threat in manifest.threats.items()}
    threats = (
        f"{labels.get(name, name)} at ε = {format_eps(eps)}"
        for name, eps in hardening.budgets.items()
    )
    units = " standard deviations" if hardening.request["eps_units"] == "normalized" else ""
    steps = f", with an attack of {plan.attack_steps} steps" if plan.attack_steps > 1 else ""
    yield (
        f"{hardening.hardened} is {hardening.model} after {hardening.validations[-1].epoch:.3g} "
        f"epochs of {cite(*_METHODS[plan.method])} on {plan.training_images:,} training images of "
        f"{hardening.dataset}, against {listing(threats, None)}{units}{steps}."
    )
    changes = ["mirrored"] * plan.flip + [f"shifted by up to {plural(plan.shift, 'pixel')}"] * bool(
        plan.shift
    )
    yield (
        f"We used {cite('Muon', 'jordan2024muon')} for the hidden layers and AdamW for the rest, "
        f"with batches of {plan.batch_size}, a peak learning rate of {plan.learning_rate:g}"
        f"{', bfloat16' if plan.bfloat16 else ''} and the seed {hardening.request['seed']}. The "
        f"budget rose from 0 over the first {plan.ramp:.0%} of the training."
    )
    if changes:
        yield f"Training images were {listing(changes)} at random."
    yield from (recovery.description for recovery in hardening.recoveries)
    yield _selection(hardening)


def _selection(hardening: Hardening) -> str:
    kept = f"the weights of epoch {hardening.validations[hardening.kept].epoch:.3g}"
    kept = f"the running average of {kept}" if hardening.is_averaged else kept
    limit = ""
    if (most := hardening.request["max_clean_loss"]) is not None:
        limit = (
            f" among those that lost at most {100 * most:g} points of clean accuracy, and lowered "
            "the budget of training while they lost more"
        )
    return (
        f"We kept {kept if hardening.kept else 'the original weights'}, which did best "
        f"on {hardening.plan.validation_images:,} other images of the training split{limit}."
    )
