"""Assembles the report of a run from its sections."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.analysis.harden_command import suggest_hardening
from harness.analysis.results import Results
from harness.reports import signals
from harness.reports.document import (
    ALL_THREATS,
    Block,
    Choice,
    Document,
    Scope,
    Section,
    Table,
    Text,
)
from harness.reports.figures import accuracy_figures, detection_figures
from harness.reports.figures.plotting import figure_style, model_colours
from harness.reports.render.formatting import listing, plural
from harness.reports.sections import (
    all_threats,
    audit,
    before_and_after,
    certificates,
    checkpoints,
    classes,
    corruptions,
    hardening_curves,
    methods,
    model_tables,
    tables,
    task_metrics,
    threat_model,
    trust,
    universal,
    verdict,
)
from harness.reports.sections.drawings import DrawnAlbum
from harness.reports.sections.paper_tables import beside_the_paper
from harness.reports.sections.pictures import Album
from harness.reports.sections.run_settings import settings
from harness.reports.view import View, ranked

_Builder = Callable[[View], Iterable[Block]]
_FOR_A_PAPER = (
    "The folder tables/ has every table as LaTeX and CSV, and figures/ has every figure as PDF. "
    "methods.tex has the paragraph above with its citations, which are in methods.bib."
)
_ON_DETECTION = (
    "A signal is a score that a model gives each image, and a high score flags the image as "
    "attacked. A baseline is a signal that any classifier has. AUC is the chance that an attacked "
    "image scores higher than a clean one: 1 is perfect, and 0.5 is guessing."
)
_ON_FGSM_DETECTION = (
    "The rest of this section follows the KCN paper, and attacks with FGSM alone. A detector can "
    "look far better against it than against the attacks above."
)
_NO_DETECTOR = (
    "No model has a detector, so these figures use only signals that any classifier has, such as "
    "its confidence. To add a detector, give --detectors."
)


class _Parts(NamedTuple):
    """The sections that depend on whether an image has one class or several units."""

    album: Callable[[View, int], Album | DrawnAlbum]
    classes: _Builder
    metrics: _Builder = lambda _: ()
    clean_summary: _Builder = lambda _: ()
    joint_fragile: _Builder = lambda _: ()
    joint_classes: _Builder = lambda _: ()


_FOR_ONE_CLASS = _Parts(
    Album,
    classes.blocks,
    clean_summary=tables.clean_summary,
    joint_fragile=Album.fragile_under_all_threats,
    joint_classes=classes.under_all_threats,
)
_FOR_SEVERAL_UNITS = _Parts(DrawnAlbum, task_metrics.by_class, metrics=task_metrics.table)


def threat_views(results: Results) -> list[View]:
    """Return a view of each data set under each adversarial threat."""
    threats = results.manifest.threats
    views = (View(results, d) for d in results.manifest.datasets if threats[d.threat].adversarial)
    return [view for view in views if view.models]


def dataset_views(results: Results) -> list[View]:
    """Return a view of each data set. It is joint unless the run has one adversarial threat."""
    first, *others = results.manifest.threats.values()
    is_joint = bool(others) or not first.adversarial
    views = (View(results, dataset, is_joint) for dataset in results.manifest.distinct_datasets)
    return [view for view in views if view.models]


def verdict_results(results: Results) -> Results:
    """Return the results that the verdict rests on. In the main job they leave out FGSM's run."""
    return (results.parts[0] if results.parts else results).over_seeds()


def run_document(results: Results) -> Document:
    # The main job takes clean accuracy and AUCs from FGSM's run on all images, as the paper does.
    fgsm_views = threat_views(results.parts[1].over_seeds()) if results.parts else []
    results, manifest = verdict_results(results), results.manifest
    views, datasets = threat_views(results), dataset_views(results)
    joint = [view for view in datasets if view.is_joint]
    largest = fgsm_views or datasets
    parts = _FOR_ONE_CLASS if manifest.scoring.has_one_class else _FOR_SEVERAL_UNITS
    albums = {view: parts.album(view, len(views)) for view in views}
    with figure_style():
        sections: dict[str, list[Block]] = {
            "Verdict": [
                *trust.notices(results),
                *_by_choice(joint, lambda view: _joint_verdict(view, albums)),
                *_by_choice(views, lambda view: _verdict(view, albums[view])),
            ],
            "Hardening": [
                *_by_choice([*joint, *views], before_and_after.overall_table),
                *_by_choice([*joint, *views], before_and_after.class_table),
                *hardening_curves.blocks(manifest.hardening),
            ],
            "Checkpoints": _by_choice([*joint, *views], checkpoints.blocks),
            "Findings": trust.findings_by_choice(results, datasets, views),
            "About the run": [*trust.notes(results)],
            "All threats": [
                *_by_choice(joint, all_threats.figures),
                *_by_choice(joint, all_threats.metrics_table),
            ],
            "Corruptions": _by_choice(joint, corruptions.blocks),
            "Accuracy": [
                *_by_choice(views, parts.metrics),
                *_by_choice(views, _accuracy),
                *_by_dataset(largest, parts.clean_summary),
            ],
            "Universal perturbation": _by_choice(views, universal.blocks),
            "Certificates": _by_choice(views, certificates.blocks),
            "Fragile images": [
                *_by_choice(joint, parts.joint_fragile),
                *_by_choice(views, lambda view: albums[view].fragile()),
            ],
            "Classes": [
                *_by_choice(joint, parts.joint_classes),
                *_by_choice(views, parts.classes),
            ],
            "Detection": [
                *_by_choice(views, lambda view: _detection(view, fgsm_views)),
                *_by_dataset(largest, tables.out_of_distribution),
            ],
            "Gallery": _by_choice(views, lambda view: albums[view].gallery()),
            "Threat model": _by_choice(views, threat_model.blocks),
            "FGSM on all images": _by_choice(fgsm_views, _fgsm_sweep),
            "Beside the KCN paper": [*beside_the_paper(largest, views)],
            "For a paper": [
                *_by_choice(joint, all_threats.by_threat),
                *_by_choice(views, model_tables.by_attack),
                Text(methods.paragraph(results), lead="Methods."),
                Text(_FOR_A_PAPER),
            ],
            "Cost": _by_dataset(datasets, tables.cost),
            "Settings": [*settings(manifest), *_by_dataset(datasets, classes.mapping)],
        }
    shown = {title: Section(title, blocks) for title, blocks in sections.items() if blocks}
    has_detector = any(model.entry.signals for model in results.model_records)
    if "Detection" in shown and not (has_detector or len(results.ood)):
        shown["Detection"] = replace(shown.pop("Detection"), folded_behind=_NO_DETECTOR)
    return Document(
        title(results),
        [*shown.values()],
        choices=[_choice(view) for view in (*joint, *views)],
        colours=model_colours(manifest.models),
        files=methods.files(results),
    )


def title(results: Results) -> str:
    manifest = results.manifest
    models = dict.fromkeys(
        f"{plural(len(manifest.series[series]), 'checkpoint')} of {series}" if series else name
        for name, series in ((name, manifest.series_of(name)) for name in manifest.models)
    )
    datasets = listing(view.name for view in dataset_views(results))
    return f"Robustness of {listing(models, 3)} on {datasets}"


def summary(view: View) -> tuple[list[Text], Table]:
    """Return the verdict and its table for the terminal, given one of `dataset_views`."""
    if view.is_joint:
        return _verdict_texts(view, None), all_threats.table(view)
    return _verdict_texts(view, view.eps), model_tables.headline(view)


def _verdict_texts(view: View, eps: float | None) -> list[Text]:
    """Return the verdict at one budget, or with None that of a joint view."""
    outcome, *others = all_threats.verdict(view) if eps is None else verdict.verdict(view, eps)
    opening = before_and_after.verdict(view, eps) or [outcome]
    return [*opening, *checkpoints.best(view, eps), *others, *_harden_command(view, eps)]


def _harden_command(view: View, eps: float | None) -> Iterator[Text]:
    """Suggest hardening the most robust model, if even that one does badly."""
    ranking = ranked(all_threats.joint_ranking(view) if eps is None else view.ranking(eps))
    candidates = view.under_each_threat if eps is None else [[model] for model in view.models]
    best = (
        {models[0].entry.model: models for models in candidates}.get(ranking[0]["model"])
        if ranking
        else None
    )
    if best and (step := suggest_hardening(view.results.manifest, best, eps or 0)):
        yield Text(step.introduction, command=step.command)


def _by_choice(views: list[View], build: _Builder) -> list[Block]:
    """Build blocks that the page shows while their view's data set and threat are chosen."""
    return [replace(block, scope=view.scope) for view in views for block in build(view)]


def _by_dataset(views: list[View], build: _Builder) -> list[Block]:
    """Build blocks that the page shows while their view's data set is chosen, under any threat."""
    return [replace(block, scope=Scope(v.dataset.name)) for v in views for block in build(v)]


def _choice(view: View) -> Choice:
    if view.is_joint:
        return Choice(view.dataset.name, ALL_THREATS, "All threats", [], None)
    budgets = [(eps, view.units.long(eps)) for eps in view.budgets]
    return Choice(view.dataset.name, view.dataset.threat, view.units.label, budgets, view.eps)


def _verdict(view: View, album: Album | DrawnAlbum) -> Iterator[Block]:
    for eps in view.budgets:
        yield from (replace(text, budgets=[eps]) for text in _verdict_texts(view, eps))
    yield from album.example(view.budgets)
    yield from model_tables.ranking_table(view)


def _joint_verdict(view: View, albums: dict[View, Album | DrawnAlbum]) -> Iterator[Block]:
    yield from _verdict_texts(view, None)
    # The picture comes from the first threat's largest budget, and shows at any choice of budget.
    if first := next((v for v in albums if v.dataset.name == view.dataset.name), None):
        for block in albums[first].example(first.budgets[-1:]):
            yield replace(block, cards=[replace(card, budgets=None) for card in block.cards])
    yield all_threats.table(view)


def _accuracy(view: View) -> Iterator[Block]:
    if not view.attacks:
        yield model_tables.headline(view)
        return
    yield from accuracy_figures.curves(view)
    yield from accuracy_figures.overview_chart(view)
    yield model_tables.headline(view)
    yield from accuracy_figures.each_attack_chart(view)
    yield tables.by_attack(view)
    yield from audit.table(view)
    yield from tables.radii(view)
    yield from accuracy_figures.radius_curves(view)
    yield from tables.saved_images(view)


def _fgsm_sweep(view: View) -> Iterator[Block]:
    yield Text(
        f"This is the KCN paper's experiment, on {view.dataset.evaluated:,} images at "
        f"{len(view.dataset.budgets)} budgets. FGSM takes one step, so these figures overstate "
        "robustness, and the verdict does not rest on them."
    )
    yield from (replace(f, name=f"fgsm-{f.name}") for f in accuracy_figures.curves(view))
    yield from accuracy_figures.overview_chart(view)
    table = tables.by_attack(view)
    yield replace(table, name=f"fgsm-{table.name}")


def _aucs(view: View) -> Iterator[Block]:
    yield from detection_figures.auc_chart(view)
    yield from detection_figures.histograms(view)
    yield from detection_figures.histogram_chart(view)
    yield from detection_figures.roc_curves(view)
    yield from detection_figures.roc_chart(view)
    yield from tables.pooled_auc(view)


def _detection(view: View, fgsm_views: list[View]) -> list[Block]:
    """If the data set has a run of FGSM on all images, its AUCs follow the strong attacks'."""
    fgsm = next((v for v in fgsm_views if v.dataset.name == view.dataset.name), None)
    blocks = [*(detection_figures.auc_chart(view) if fgsm else _aucs(view))]
    blocks += tables.at_threshold(view)
    if fgsm and (under_fgsm := [*_aucs(fgsm)]):
        blocks += [Text(_ON_FGSM_DETECTION, lead="Under FGSM."), *under_fgsm]
    if not blocks:
        return []
    pairs = ((model, name) for model in view.models for name in model.detectors.names)
    return [Text(_ON_DETECTION), Text(signals.explain(view, pairs), lead="Signals."), *blocks]
