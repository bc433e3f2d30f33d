"""Checks of how the attacks performed, alone and against each other.

Several are the signs of gradient masking that Athalye, Carlini and Wagner (2018) list in
"Obfuscated Gradients Give a False Sense of Security": one step beats many, a black-box attack or
random noise beats a white-box attack, and a larger budget does not lower the accuracy.
"""

from collections.abc import Iterator

import numpy as np

from harness.analysis.findings.case import Case, clearly_above
from harness.analysis.strength import ENOUGH_IMAGES, is_exact, strong_attacks
from harness.core.traits import WHITE_BOX, Kind
from harness.records.manifest import AUDIT_SIZE
from harness.records.model_records import ModelRecords
from harness.records.schema import WORST_CASE

_LATE_SHARE = 0.02
"""Our choice of how many late successes to tolerate. A lower share warns about more sound runs."""
_QUERY_ONLY_SHARE = 0.002
"""AutoAttack calls its result unreliable if Square Attack alone breaks more than this share."""
_ENOUGH_QUERIES = 5000
"""AutoAttack gives Square Attack this many queries."""


def over_budget(case: Case) -> Iterator[str]:
    for attack in case.model.attacks:
        if repaired := int(case.model.records(attack)["repaired"].sum()):
            yield (
                f"{attack} proposed {repaired:,} images that were NaN, out of range or over "
                "budget. They were projected back before being judged."
            )


def not_converged(case: Case) -> Iterator[str]:
    model = case.model
    for attack in (name for name in model.attacks if not _was_continued(model, name)):
        late = model.records(attack)["late"]
        if late.any() and model.kind(attack) is not Kind.ADAPTIVE:
            # Images that another attack breaks anyway cannot move the worst case.
            late = late & model.survivors([name for name in model.attacks if name != attack])
        counts = late.sum(1)
        if counts.max() > max(_LATE_SHARE * len(model.clean), 2):
            yield (
                f"{case.at_budget(counts.argmax())} {attack} broke {counts.max():,} images only in "
                "the last fifth of a run, so a longer run would break more."
            )


def _was_continued(model: ModelRecords, attack: str) -> bool:
    """Return whether a later attack of the same kind ran on this attack's survivors."""
    return any(
        attack in (model.earlier_attacks(later) or ())
        for later in model.attacks_of_kind(model.kind(attack))
    )


def accuracy_rises(case: Case) -> Iterator[str]:
    model, units = case.model, case.units
    # A large step can overshoot a target on any model, so a rise means nothing in a targeted run.
    if model.is_targeted or not model.threat.nested:
        return
    for attack in model.attacks_of_kind(*WHITE_BOX):
        correct = model.correct(attack)
        accuracy, chance = correct.mean(1), 1 / len(model.entry.class_names)
        # Large budgets turn images into noise, and guessing brings accuracy back up to chance.
        rise = (accuracy - np.minimum.accumulate(accuracy)) * (accuracy > 1.5 * chance)
        high = int(rise.argmax())
        low = int(accuracy[: high + 1].argmin())
        if clearly_above(correct[high], correct[low]):
            yield (
                f"Under {attack}, accuracy rises from {accuracy[low]:.1%} at ε = "
                f"{units.short(model.budgets[low])} to {accuracy[high]:.1%} at "
                f"{units.short(model.budgets[high])}. A larger budget cannot help a model, so the "
                "attack is failing there."
            )


def black_box_beats_white_box(case: Case) -> Iterator[str]:
    model = case.model
    for attack in model.attacks_of_kind(Kind.TRANSFER, Kind.NOISE, Kind.QUERY):
        # A long query attack may fairly beat one step, so it is compared with iterative attacks.
        kinds = [Kind.ITERATIVE] if model.kind(attack) is Kind.QUERY else WHITE_BOX
        yield from _beats(case, [attack], model.attacks_of_kind(*kinds), "the white-box")


def one_step_beats_many(case: Case) -> Iterator[str]:
    for attack in case.model.attacks_of_kind(Kind.ONE_STEP):
        yield from _beats(
            case, [attack], case.model.attacks_of_kind(Kind.ITERATIVE), "the iterative"
        )


def inner_scores_break_more(case: Case) -> Iterator[str]:
    model = case.model
    inner = [a for a in model.attacks if model.entry.attacks[a].traits.uses("inner-scores")]
    plain = [attack for attack in model.attacks_of_kind(*WHITE_BOX) if attack not in inner]
    yield from _beats(case, inner, plain, "following the model's own gradients,")


def flat_near_images(case: Case) -> Iterator[str]:
    iterative, minimising = case.model.attacks_of_kind(Kind.ITERATIVE), case.model.minimising
    minimum_norm = [name for name in iterative if name in minimising]
    # An attack that ran after the minimum-norm attacks never saw the images that they broke.
    fixed_budget = [
        name
        for name in iterative
        if not {name, *(case.model.earlier_attacks(name) or ())} & set(minimum_norm)
    ]
    yield from _beats(case, minimum_norm, fixed_budget, "the fixed-budget")


def _beats(case: Case, weaker: list[str], stronger: list[str], qualifier: str) -> Iterator[str]:
    """Report attacks that should be the weaker ones, if they clearly break more images."""
    if not (weaker and stronger):
        return
    model = case.model
    after_stronger, after_weaker = model.left_by(stronger), model.left_by(weaker)
    # A cumulative attack never saw the images that earlier ones broke, so its result includes them.
    is_cumulative = any(set(model.earlier_attacks(name) or ()) & set(stronger) for name in weaker)
    if is_cumulative:
        after_weaker = np.minimum(after_weaker, after_stronger)
    stronger_leaves, weaker_leaves = model.accuracy(after_stronger), model.accuracy(after_weaker)
    worst = int((stronger_leaves - weaker_leaves).argmax())
    if clearly_above(after_stronger[worst], after_weaker[worst], model.unit_counts):
        verb = "brings that down to" if is_cumulative else "leaves"
        state = "short of the target" if model.is_targeted else "correct"
        yield (
            f"{case.at_budget(worst)} {qualifier} {' + '.join(stronger)} leaves "
            f"{stronger_leaves[worst]:.1%} {state}, but {' + '.join(weaker)} {verb} "
            f"{weaker_leaves[worst]:.1%}."
        )


def queries_break_more(case: Case) -> Iterator[str]:
    model, query_attacks = case.model, case.model.attacks_of_kind(Kind.QUERY)
    if not (query_attacks and model.attacks_of_kind(Kind.ITERATIVE)):
        return
    # On a random model the attacks differ by chance. Under a discrete threat, queries break a few
    # extra images even where the gradients are sound.
    if model.entry.diagnosis.random or model.threat.discrete:
        return
    broken = model.broken_only_by(query_attacks).sum(1)
    if broken.max() > max(_QUERY_ONLY_SHARE * len(model.clean), 1):
        yield (
            f"{case.at_budget(broken.argmax())} {' + '.join(query_attacks)} broke "
            f"{broken.max():,} of {len(model.clean):,} images that no other attack did."
        )


def upper_bound(case: Case) -> Iterator[str]:
    model = case.model
    if not model.has_worst_case or strong_attacks(model) or is_exact(model):
        return
    if model.unbroken(WORST_CASE)[np.array(model.budgets) > 0][:, model.attackable].any():
        kind = "query" if model.entry.diagnosis.is_black_box else "iterative white-box"
        yield (
            f"No {kind} attack was run, so the robust accuracy is only an upper bound, and often a "
            "loose one."
        )


def black_box(case: Case) -> Iterator[str]:
    model, diagnosis = case.model, case.model.entry.diagnosis
    if diagnosis.is_black_box and model.attacks and not model.tried_all:
        yield f"The attacker could see only the model's {diagnosis.offers}."


def few_queries(case: Case) -> Iterator[str]:
    queries = case.model.entry.most_queries
    if queries is not None and queries < _ENOUGH_QUERIES:
        yield (
            f"--max-queries left each attack {queries:,} queries for an image at one budget, so "
            "the robust accuracy may be far too high."
        )


def small_audit(case: Case) -> Iterator[str]:
    if case.model.entry.audit_was_cut_short:
        yield (
            f"--time-limit allowed an audit of {case.model.entry.audit_size} of the survivors, "
            f"where up to {AUDIT_SIZE} is usual. That shows little, so the worst case may be too "
            "high."
        )


def few_images(case: Case) -> Iterator[str]:
    count = case.model.entry.finished
    if count is not None and count < min(ENOUGH_IMAGES, case.model.dataset.test_images):
        images = "1 image" if count == 1 else f"{count} images"
        yield f"--time-limit ended the run after {images}, so every figure is very uncertain."
