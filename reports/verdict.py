"""The verdict and the threat model in sentences, computed from the results."""

from collections.abc import Iterator

from harness.analysis.comparison import why_not_alike
from harness.analysis.findings.table import MASKING
from harness.analysis.results import Results, select
from harness.analysis.statistics import paired
from harness.config.settings import RANDOM_TARGET
from harness.core.errors import short_list
from harness.core.registry import without_options
from harness.core.traits import WHITE_BOX, Kind
from harness.records.completeness import gaps
from harness.records.model_records import ModelRecords
from harness.records.schema import BASELINES, WORST_CASE, Array
from harness.reports import certificates
from harness.reports.document import Text
from harness.reports.formatting import percent
from harness.reports.view import View

_KNOWLEDGE = {
    WHITE_BOX: "knows the weights and gradients",
    (Kind.ADAPTIVE,): "knows the model, the detector and its threshold",
    (Kind.TRANSFER,): "has only a surrogate model",
    (Kind.QUERY,): "sees only the model's outputs",
    (Kind.NOISE,): "knows nothing",
    (Kind.UNDECLARED,): "may use the weights and gradients",
}


def verdict(view: View) -> str:
    unranked = [
        f"{model.entry.model} has no worst case: it lacks "
        f"{short_list(gap.attack for gap in model.gaps)}."
        for model in view.models
        if model.gaps
    ]
    ranked = [model for model in view.models if model.has_worst_case]
    if not ranked:
        return " ".join([clean_only(view), *certificates.sentences(view, view.eps), *unranked])
    unlike = [why_not_alike(ranked[0], other) for other in ranked]
    if any(unlike):
        return " ".join([next(filter(None, unlike)), *unranked, trust(view)])
    outcome = _targets_reached(view, ranked) if view.is_targeted else _ranking(view, ranked)
    return " ".join(
        [
            outcome,
            *certificates.sentences(view, view.eps),
            *unranked,
            *_detection(view),
            trust(view),
        ]
    )


def clean_only(view: View) -> str:
    rows = view.rows("clean").to_dict("records")
    figures = short_list((f"{row['model']} gets {row['accuracy']:.1%}" for row in rows), 12)
    return (
        f"On {view.name}, {figures} of clean images right. This run does not show how that holds "
        "up under attack."
    )


def _targets_reached(view: View, ranked: list[ModelRecords]) -> str:
    names = [model.entry.model for model in ranked]
    rows = [view.row("robustness", model=n, attack=WORST_CASE, eps=view.eps) for n in names]
    figures = (f"{percent(row['reached_rate'])} for {row['model']}" for row in rows)
    return (
        f"On {view.name} at ε = {view.units.long(view.eps)}, the share of images that the attacker "
        f"gets taken for {goal_of(view)} is {short_list(figures, 12)}."
    )


def goal_of(view: View) -> str:
    target = view.results.manifest.target
    if target == RANDOM_TARGET:
        return "a wrong class drawn at random"
    name = view.models[0].target_name
    return f"the class {target}" + f" ({name})" * (str(target).isdecimal() and name != target)


def _ranking(view: View, ranked: list[ModelRecords]) -> str:
    def survivors(model: ModelRecords) -> Array:
        return model.correct(WORST_CASE)[model.budgets.index(view.eps)]  # type: ignore[no-any-return]

    best, *others = sorted(ranked, key=lambda model: -survivors(model).mean())
    name, accuracy = best.entry.model, survivors(best).mean()
    clean = view.row("clean", model=name)["accuracy"]
    kept = f"{accuracy:.1%} of images correct ({clean:.1%} unattacked)"
    opening = f"On {view.name} at ε = {view.units.long(view.eps)},"
    if not others:
        ranking = f"{opening} {name} keeps {kept}."
    elif not accuracy:
        ranking = f"{opening} no model keeps a single image correct."
    else:
        gap, second = paired(survivors(best), survivors(others[0])), others[0].entry.model
        interval = f"95% interval {100 * gap.low:.1f} to {100 * gap.high:.1f}"
        lead = f"{100 * gap.difference:.1f} points ahead of {second} ({interval})"
        if not gap.difference:
            ranking = (
                f"{opening} no model is clearly best: {name} keeps {kept} and ties with {second}."
            )
        elif gap.p < 0.05:
            ranking = f"{opening} {name} holds up best, with {kept}. That is {lead}."
        else:
            # With few images the interval, which is approximate, can leave out 0 all the same.
            test = f", which an exact test does not confirm (p = {gap.p:.2f})" * (gap.low > 0)
            ranking = f"{opening} no model is clearly best: {name} keeps {kept}, only {lead}{test}."
    return ranking


def _detection(view: View) -> Iterator[str]:
    rows = view.rows("detection", attack=WORST_CASE, eps=view.eps)
    rows = rows[~rows["signal"].isin(BASELINES)].dropna(subset="wrong_and_unflagged")
    if len(rows):
        best = rows.sort_values("wrong_and_unflagged", kind="stable").iloc[0]
        model = next(model for model in view.models if model.entry.model == best["model"])
        attacker = "aims at" if model.of_kind(Kind.ADAPTIVE) else "ignores"
        yield (
            f"The best detector is the {best['signal']} signal of {best['model']}: an attacker who "
            f"{attacker} it gets {best['wrong_and_unflagged']:.1%} of images wrong and unflagged."
        )


def trust(view: View) -> str:
    findings = view.rows("findings")
    sentences = []
    if gaps(view.results.manifest):
        sentences.append("Part of the run failed, so the results are incomplete.")
    black_boxes = [m.entry.model for m in view.models if m.entry.diagnosis.is_black_box]
    is_masking = findings["code"].isin(MASKING) & ~findings["model"].isin(black_boxes)
    if masked := list(findings["model"][is_masking].unique()):
        sentences.append(
            f"Gradients mislead on {short_list(masked, 3)}, so the true accuracy may be lower."
        )
    if loose := set(findings["threat"][findings["code"] == "upper-bound"]):
        records = (m for models in view.under_each_threat for m in models)
        ran = dict.fromkeys(name for m in records if m.entry.threat in loose for name in m.attacks)
        under = f" under {short_list(sorted(loose))}" * view.is_whole
        bounds = "the attacker may do better" if view.is_targeted else "these are upper bounds"
        sentences.append(f"Only {short_list(ran)} ran{under}, so {bounds}.")
    if not sentences and (findings["severity"] == "warning").any():
        sentences.append("Read the warnings before relying on this.")
    if not sentences and len(black_boxes) < len(view.models):
        sentences.append("No check found a sign of masked gradients; this is evidence, not proof.")
    return " ".join([*_access(view), *sentences])


def _access(view: View) -> Iterator[str]:
    """What the attacker could see of each model that did not give it its own gradients."""
    for entry in (model.entry for model in view.models):
        if entry.diagnosis.stand_in:
            yield f"{entry.model} was judged as it is, and its gradients were a float stand-in's."
        elif entry.diagnosis.is_black_box:
            costs = select(view.results.cost, model=entry.model, dataset=entry.dataset)
            yield (
                f"The attacker saw only the {entry.diagnosis.offers} of {entry.model}, whose "
                f"stored results took {costs['forward'].sum():,} queries."
            )
    if len({model.entry.diagnosis.offers for model in view.models}) > 1:
        yield "A model that shows less may look more robust than it is."


def threat_model(view: View) -> str:
    if not view.attacks:
        return f"On {view.name} no attack was run."
    units, budgets = view.units, view.budgets
    reach = view.models[0].threat.description.rstrip(".")
    span = units.long(budgets[-1])
    if len(budgets) > 1:
        span = f"{len(budgets)} budgets from {units.long(budgets[0])} to {span}"
    sigma = ", and σ is the data's standard deviation" if units.normalized else ""
    scale = f"In pixel units an image spans 0 to 1{sigma}. " if units.unit == "pixel units" else ""
    knowledge = []
    for kinds, knows in _KNOWLEDGE.items():
        names = {
            without_options(name): None for model in view.models for name in model.of_kind(*kinds)
        }
        knowledge += [f"{knows} ({', '.join(names)})"] if names else []
    goal = (
        f"to have it taken for {goal_of(view)}" if view.is_targeted else "to cause any wrong answer"
    )
    return (
        f"On {view.dataset.name} the attacker may {reach} ({units.label}), within the valid range, "
        f"{goal}. ε: {span}. {scale}The attacker {'; or '.join(knowledge)}."
    )


def notices(results: Results) -> list[Text]:
    texts = [Text(note, "notice") for note in results.manifest.notes]
    if results.manifest.target is not None:
        warning = "They ignore other wrong answers, so the accuracies here flatter the models."
        texts.insert(0, Text(warning, "notice", "The attacks aim at a target."))
    if results.manifest.settings.get("quick"):
        warning = "Training was cut short and few images were used, so do not quote these figures."
        texts.insert(0, Text(warning, "notice", "This is a quick run."))
    return texts


def findings(results: Results) -> list[Text]:
    """One paragraph for each message, however many models it was said of."""
    texts = []
    for (severity, message), rows in results.findings.groupby(["severity", "message"], sort=False):
        several = len(results.manifest.each_dataset) > 1
        where = (
            f" on {short_list(filter(None, rows['dataset'].unique()))}"
            if several and rows["dataset"].any()
            else ""
        )
        if results.manifest.norm is None and (threats := [*rows["threat"].dropna().unique()]):
            where += f" under {short_list(threats)}"
        kind = str(severity).replace("info", "note").capitalize()
        lead = f"{kind}, {short_list(rows['model'].unique(), 12)}{where}:"
        texts.append(Text(str(message), str(severity), lead))
    return texts
