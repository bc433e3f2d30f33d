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
        f"We made {hardening.hardened} from {hardening.model} by {cite(*_METHODS[plan.method])} on "
        f"{plan.training_images:,} training images of {hardening.dataset}, against "
        f"{listing(threats, None)}{units}{steps}."
    )
    discarded = ", counting what recoveries discarded" if hardening.recoveries else ""
    yield f"Training ended at epoch {hardening.validations[-1].epoch:.3g}{discarded}."
    for longer in hardening.longer_attacks:
        yield cite(longer.description.removesuffix("."), "madry2018towards") + "."
    yield from _optimisation(hardening, cite)
    yield from (recovery.description for recovery in hardening.recoveries)
    yield _selection(hardening)


def _optimisation(hardening: Hardening, cite: Cite) -> Iterator[str]:
    plan = hardening.plan
    if plan.reweights:
        loss = cite("generalised cross-entropy", "zhang2018generalized")
        yield f"The loss was {loss}, with q rising from 0 to 0.5."
    yield (
        f"We used AdamW, and {cite('Muon', 'jordan2024muon')} for any layers between the first and "
        f"the last, with batches of {plan.batch_size}, a peak learning rate of "
        f"{plan.learning_rate:g}, a weight decay of {plan.weight_decay:g}"
        f"{', bfloat16' if plan.bfloat16 else ''} and the seed {hardening.request['seed']}. The "
        f"budget rose from 0 over the first {plan.ramp:.0%} of the training."
    )
    if plan.freezes_batch_norm:
        yield "Batch normalisation kept the original's statistics."
    changes = {"mirrored": plan.flip, f"shifted by up to {plural(plan.shift, 'pixel')}": plan.shift}
    if used := [words for words, is_used in changes.items() if is_used]:
        yield f"Training images were {listing(used)} at random."


def _selection(hardening: Hardening) -> str:
    kept = f"the weights of epoch {hardening.validations[hardening.kept].epoch:.3g}"
    kept = f"the running average of {kept}" if hardening.is_averaged else kept
    limit = ""
    if (most := hardening.request["max_clean_loss"]) is not None:
        limit = (
            f" among those that kept clean accuracy within {100 * most:g}% of the original's, and "
            "lowered the budget of training while it was lower"
        )
    return (
        f"We kept {'the original weights' if hardening.kept_original else kept}, which did best "
        f"on {hardening.plan.validation_images:,} other images of the training split{limit}."
    )
