"""Says how far to trust a verdict, and words the notices and findings behind that."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from harness.analysis.findings.rules import MASKING
from harness.analysis.results import Results, select
from harness.core.errors import short_list
from harness.records.completeness import gaps
from harness.reports.document import Block, Text
from harness.reports.render.formatting import listing
from harness.reports.sections import audit, certificates
from harness.reports.view import View


def trust(view: View, eps: float | None = None) -> str:
    """Return the paragraph on how far to trust the verdict at one budget, or over all threats."""
    sentences, unit = [], view.scoring.unit
    if gaps(view.results.manifest):
        sentences.append("Part of the run failed, so the results are incomplete.")
    elif eps is not None and certificates.is_settled(view, eps):
        return "Every image is either verified or broken, so no stronger attack can change this."
    elif eps is not None and _is_all_broken(view, eps):
        if view.scoring.ranks_scores:
            return f"The attacks broke every {unit}, so a stronger one could lower only the AP."
        return f"The attacks broke every {unit}, so a stronger one has nothing left to find."
    sentences += [*_on_masking(view), *_on_weak_attacks(view)]
    if view.lookup("findings", severity="warning"):
        sentences.append("Read the warnings before relying on this.")
    if not sentences and view.is_universal:
        sentences.append("A perturbation for each image would do far more harm than this one.")
    elif not sentences and not view.scoring.has_one_class:
        sentences.append(
            "For this task the checks catch only missing gradients, and attacks that are weaker "
            f"than noise. If the model masks its gradients otherwise, fewer {unit}s are robust."
        )
    elif not sentences and not all(model.entry.diagnosis.is_black_box for model in view.models):
        is_standard = view.results.manifest.preset == "standard"
        stronger = "a stronger attack" if is_standard else "the default attacks (--preset standard)"
        sentences.append(
            f"No check found a sign of gradient masking. This is evidence, not proof: {stronger} "
            f"could still break more {unit}s."
        )
    return " ".join([*_on_access(view), *sentences, *audit.sentence(view, eps)])


def _on_masking(view: View) -> Iterator[str]:
    findings = view.rows("findings")
    # Gradients say nothing of a black box, or of a model that is no better than a constant.
    exempt = [m.entry.model for m in view.models if m.entry.diagnosis.is_black_box]
    exempt += findings["model"][findings["code"].isin(("near-chance", "one-answer"))].tolist()
    is_masking = findings["code"].isin(MASKING) & ~findings["model"].isin(exempt)
    if not (masked := list(findings["model"][is_masking].unique())):
        return
    models = (m for records in view.under_each_threat for m in records if m.entry.model in masked)
    opening = f"Gradients mislead on {short_list(masked, 3)}"
    if all(any(a.traits.uses("inner-scores") for a in m.entry.attacks.values()) for m in models):
        yield f"{opening}, so the run also attacked the scores inside the model."
    else:
        yield f"{opening}, so the true robust accuracy may be lower."


def _on_weak_attacks(view: View) -> Iterator[str]:
    findings = view.rows("findings", code="upper-bound")
    if findings.empty:
        return
    threats, names = set(findings["threat"]), findings["model"].unique()
    models = (m for records in view.under_each_threat for m in records if m.entry.threat in threats)
    attacks = dict.fromkeys(attack for model in models for attack in model.attacks)
    under = f" under {short_list(sorted(threats))}" if view.is_joint else ""
    which = "these" if len(names) == len(view.models) else f"the figures of {short_list(names)}"
    bounds = f"{which} are upper bounds: a stronger attack may break far more images"
    consequence = "a stronger attacker may do better" if view.is_targeted else bounds
    yield f"Only {listing(attacks)} ran{under}, so {consequence}."


def _is_all_broken(view: View, eps: float) -> bool:
    ranking = view.ranking(eps)
    return bool(ranking) and all(row["rank"] and not row["standing"] for row in ranking)


def _on_access(view: View) -> Iterator[str]:
    """Say what the attacker could see of each model that does not offer its own gradients."""
    for entry in (model.entry for model in view.models):
        if entry.diagnosis.stand_in:
            yield f"{entry.model} was judged as it is, and attacked with a float model's gradients."
        elif entry.diagnosis.is_black_box:
            costs = select(view.results.cost, model=entry.model, dataset=entry.dataset)
            yield (
                f"The attacker saw only the {entry.diagnosis.offers} of {entry.model}, whose "
                f"stored results took {costs['forward'].sum():,.0f} queries."
            )
        if entry.is_one_draw:
            yield f"{entry.model} is random, and each image was judged on one fresh pass."
    if len({model.entry.diagnosis.offers for model in view.models}) > 1:
        yield "A model that offers less access may look more robust than it is."


def notices(results: Results) -> Iterator[Text]:
    """Yield what a reader must know before reading any figure."""
    if results.manifest.settings.get("quick"):
        was_trained = any(entry.history for entry in results.manifest.entries)
        shortcuts = "cut training short and used few images" if was_trained else "used few images"
        warning = f"It {shortcuts}, so do not quote these figures."
        yield Text(warning, "notice", "This is a quick run.")
    if results.manifest.target is not None:
        warning = "They ignore other wrong predictions, so these accuracies overstate robustness."
        yield Text(warning, "notice", "The attacks are targeted.")
    if results.manifest.settings.get("universal"):
        warning = "An attacker who perturbs each image in its own way does far more harm."
        yield Text(warning, "notice", "All images get one perturbation.")
    for entry in {e.model: e for e in results.manifest.distinct_models if e.trial}.values():
        name = results.manifest.series_of(entry.model) or entry.model
        text = (
            f"{entry.trial} So the run used this preprocessing: {entry.preprocessing}. If that is "
            "wrong, evaluate --help lists the options that set it."
        )
        yield Text(text, "notice", f"The preprocessing of {name} had to be guessed.")


def notes(results: Results) -> Iterator[Text]:
    yield from (Text(note, "info") for note in results.manifest.notes)
    if any(results.manifest.further_seeds.values()):
        yield Text(
            "Tables and accuracy curves give the mean over the training seeds, and ± is their "
            "standard deviation. Pictures, classes, histograms and ROC curves are of the first "
            "seed.",
            "info",
        )


def findings_by_choice(results: Results, datasets: list[View], threats: list[View]) -> list[Block]:
    """Return the findings for each choice on the page, given the data sets' and threats' views."""
    # A data set on which every model failed is no choice on the page, so its errors always show.
    is_offered = results.findings["dataset"].isin([view.dataset.name for view in datasets])
    always = findings(results, results.findings[~is_offered])
    blocks: list[Block] = [*always]
    single_threats = threats if any(view.is_joint for view in datasets) else []
    for view in (*datasets, *single_threats):
        texts = findings(results, view.rows("findings"))
        if not (texts or always):
            texts = [Text(f"No check found a problem on {view.name}.")]
        is_repeat = view in single_threats
        blocks += (replace(text, scope=view.scope, is_page_only=is_repeat) for text in texts)
    return blocks


def findings(results: Results, chosen: pd.DataFrame | None = None) -> list[Text]:
    """Word the chosen findings, or all of them. Models with the same message share a paragraph."""
    texts, chosen = [], results.findings if chosen is None else chosen
    for (severity, message), rows in chosen.groupby(["severity", "message"], sort=False):
        where = ""
        if len(results.manifest.distinct_datasets) > 1 and rows["dataset"].any():
            where += f" on {short_list(filter(None, rows['dataset'].unique()))}"
        if results.manifest.norm is None and (threats := [*rows["threat"].dropna().unique()]):
            known = results.manifest.threats
            where += f" under {short_list(known[t].label if t in known else t for t in threats)}"
        if "seed" in rows and any(results.manifest.further_seeds.values()):
            seeds = rows["seed"].unique()
            where += f" ({'seeds' if len(seeds) > 1 else 'seed'} {short_list(seeds)})"
        kind = str(severity).replace("info", "note").capitalize()
        lead = f"{kind}, {short_list(rows['model'].unique(), 12)}{where}:"
        command = next(iter(rows["command"].dropna()), "")
        words = str(message).removesuffix(command).rstrip()
        # The verdict covers the hidden models too, so the filter never hides a warning.
        models = [*rows["model"].unique()] if severity == "info" else []
        texts.append(Text(words, str(severity), lead, command, models))
    return texts
