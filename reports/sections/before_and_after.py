"""The verdict and the tables of a hardening: what it gained and what it cost, on test images."""

from collections.abc import Iterator

from harness.analysis.hardening import BeforeAndAfter, Change
from harness.analysis.statistics import SIGNIFICANCE
from harness.records.hardening import Hardening
from harness.reports.document import Table, Text
from harness.reports.render.formatting import percent, plural
from harness.reports.sections.all_threats import joint_ranking
from harness.reports.sections.verdict import unranked
from harness.reports.view import View

_MOST_CLASSES = 25
"""We chose this limit so that a model with a thousand classes still gets a short table."""
_PAIRED = "Changes are in points, with paired 95% intervals that leave out the training seed."


def verdict(view: View, eps: float | None) -> list[Text]:
    """Return the opening paragraphs at one budget, or with None those of a joint view.

    The list is empty if the run has no complete pair of models, so that the usual verdict stands.
    """
    hardening, pair = view.results.manifest.hardening, _pair(view)
    if hardening is None or pair is None or not (measure := _robustness(view, pair, eps)):
        return []
    setting, robust = measure
    ranking = joint_ranking(view) if eps is None else view.ranking(eps)
    sentences = [
        f"On {view.dataset.name}, {setting}, hardening {_moved(robust, 'robust accuracy')}.",
        f"It {_moved(pair.clean, 'clean accuracy')}.",
        *unranked(view, ranking),
    ]
    texts = [Text(" ".join(sentences), "verdict")]
    if hardening.kept_original:
        within = (
            " within --max-clean-loss" if hardening.request["max_clean_loss"] is not None else ""
        )
        why = (
            f"No trained weights{within} were more robust on the validation images, so "
            f"{hardening.hardened} has the original's. Try a smaller budget or more training."
        )
        texts.insert(0, Text(why, "notice", "Hardening gained nothing."))
    texts.append(Text(" ".join(_class_sentences(pair, robust)), lead="By class."))
    events = [recovery.description for recovery in hardening.recoveries]
    if events := [*events, *_cost_of_the_limit(hardening)]:
        texts.append(Text(" ".join(events), lead="What happened in training."))
    return texts


def _cost_of_the_limit(hardening: Hardening) -> Iterator[str]:
    """Say so if `--max-clean-loss` ruled out weights that were more robust than the kept ones."""
    seen = (a for v in hardening.validations for a in (v.current, v.averaged) if a)
    most_robust = max(seen, key=lambda accuracies: accuracies.robust)
    kept = hardening.validations[hardening.kept].accuracies(is_averaged=hardening.is_averaged)
    if hardening.request["max_clean_loss"] is not None and most_robust.robust > kept.robust:
        yield (
            f"--max-clean-loss ruled out weights that were {percent(most_robust.robust)} robust "
            f"and {percent(most_robust.clean)} accurate on the validation images, where the kept "
            f"ones are {percent(kept.robust)} and {percent(kept.clean)}."
        )


def overall_table(view: View) -> Iterator[Table]:
    if not (pair := _pair(view)):
        return
    changes = {"Clean": pair.clean}
    for part in view.parts if view.is_joint else [view]:
        for eps in part.budgets:
            setting = f"{part.units.label} at ε = {part.units.short(eps)}"
            if not part.models[0].threat.group:
                changes[f"Robust, {setting}"] = pair.robust(part.dataset.threat, eps)
            if certified := pair.certified(part.dataset.threat, eps):
                changes[f"Certified, {setting}"] = certified
    if view.is_joint and pair.union:
        changes["Robust, all threats"] = pair.union
    rows = [[name, *_cells(change)] for name, change in changes.items()]
    caption = f"Accuracy before and after hardening, on {view.images}. {_PAIRED}"
    header = ["Accuracy", "Before", "After", "Change"]
    yield Table(view.file("hardening"), caption, header, rows, main="Change")


def class_table(view: View) -> Iterator[Table]:
    pair = _pair(view)
    if not (pair and (measure := _robustness(view, pair, None if view.is_joint else view.eps))):
        return
    setting, robust = measure
    classes, which = pair.classes, "each class"
    if len(classes) > _MOST_CLASSES:
        which = f"the {_MOST_CLASSES} of {len(classes):,} classes that lost the most clean accuracy"
        classes.sort(key=lambda item: pair.clean.among(item[1]).difference.difference)
    rows = [
        [name, f"{mask.sum():,}", *_cells(pair.clean.among(mask)), *_cells(robust.among(mask))]
        for name, mask in classes[:_MOST_CLASSES]
    ]
    titles = (
        f"{kind} {when}" for kind in ("Clean", "Robust") for when in ("before", "after", "change")
    )
    caption = (
        f"Accuracy before and after hardening, for {which}. Robust accuracy is {setting}. {_PAIRED}"
    )
    yield Table(view.file("hardening-by-class"), caption, ["Class", "Images", *titles], rows)


def _pair(view: View) -> BeforeAndAfter | None:
    if not (hardening := view.results.manifest.hardening):
        return None
    records = {models[0].entry.model: models for models in view.under_each_threat}
    pair = BeforeAndAfter(records.get(hardening.model, ()), records.get(hardening.hardened, ()))
    return pair if pair.is_complete else None


def _robustness(view: View, pair: BeforeAndAfter, eps: float | None) -> tuple[str, Change] | None:
    """Return the words for a view's main setting, and the change in robustness there."""
    if eps is None:
        if pair.union:
            return "under all threats together", pair.union
        attacked = [part for part in view.parts if part.models[0].threat.adversarial]
        return _robustness(attacked[0], pair, attacked[0].eps) if attacked else None
    setting = f"under {view.units.label} at ε = {view.units.short(eps)}"
    return setting, pair.robust(view.dataset.threat, eps)


def _moved(change: Change, measure: str) -> str:
    test, before, after = change.difference, change.before.mean(), change.after.mean()
    if before == after:
        return f"left the {measure} at {percent(after)}"
    verb = "raised" if after > before else "lowered"
    chance = (
        "" if test.p < SIGNIFICANCE else f", which could be chance (McNemar's p = {test.p:.2f})"
    )
    return (
        f"{verb} the {measure} from {percent(before)} to {percent(after)} "
        f"({_points(test.difference)} points, 95% interval {_interval(change)}){chance}"
    )


def _class_sentences(pair: BeforeAndAfter, robust: Change) -> Iterator[str]:
    clean = pair.clean
    name, mask = min(pair.classes, key=lambda item: clean.among(item[1]).difference.difference)
    before, after = clean.before[mask].mean(), clean.after[mask].mean()
    if after < before:
        yield (
            f"The class that lost the most clean accuracy is “{name}”, from {percent(before)} to "
            f"{percent(after)} of {plural(int(mask.sum()), 'image')}."
        )
    else:
        yield "No class lost clean accuracy."
    name, mask = min(pair.classes, key=lambda item: robust.after[item[1]].mean())
    images = plural(int(mask.sum()), "image")
    yield f"The least robust is now “{name}”, at {percent(robust.after[mask].mean())} of {images}."


def _cells(change: Change) -> list[str]:
    difference = f"{_points(change.difference.difference)} ({_interval(change)})"
    return [percent(change.before.mean()), percent(change.after.mean()), difference]


def _interval(change: Change) -> str:
    return f"{_points(change.difference.low)} to {_points(change.difference.high)}"


def _points(share: float) -> str:
    return f"{100 * share:+z.1f}".replace("-", "−")
