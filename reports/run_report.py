"""The report of a run, section by section."""

from collections.abc import Callable, Iterable, Iterator

from harness.analysis.results import Results
from harness.core.errors import short_list
from harness.records.manifest import Diagnosis, Manifest
from harness.reports import (
    accuracy_figures,
    all_threats,
    certificates,
    corruptions,
    detection_figures,
    tables,
    verdict,
)
from harness.reports.document import ABSENT, Block, Document, Picker, Section, Table, Text
from harness.reports.gallery import galleries
from harness.reports.paper_tables import beside_the_paper
from harness.reports.plotting import styled
from harness.reports.view import View

_MOST_MAPPED_CLASSES = 50


def views_of(results: Results) -> list[View]:
    """One for each data set under each adversarial threat."""
    threats = results.manifest.threats
    entries = (each for each in results.manifest.datasets if threats[each.threat].adversarial)
    return [view for view in (View(results, dataset) for dataset in entries) if view.models]


def dataset_views(results: Results) -> list[View]:
    """One for each data set, for what does not depend on the threat."""
    if not _is_joint(results):
        return views_of(results)
    views = (View(results, dataset, is_whole=True) for dataset in results.manifest.each_dataset)
    return [view for view in views if view.models]


def run_document(results: Results) -> Document:
    views, wholes, manifest = views_of(results), dataset_views(results), results.manifest
    joint = wholes if _is_joint(results) else []

    def each(blocks: Callable[[View], Iterable[Block]], of: list[View] = views) -> list[Block]:
        return [block for view in of for block in blocks(view)]

    def by_dataset(
        under_threat: Callable[[View], Iterable[Block]], whole: Callable[[View], Iterable[Block]]
    ) -> list[Block]:
        return each(lambda view: [*each(under_threat, _parts(view, views)), *whole(view)], wholes)

    with styled():
        sections = [
            Section("Verdict", [*verdict.notices(results), *each(summary, wholes)]),
            Section(
                "Findings", [*verdict.findings(results)] or [Text("No check found anything amiss.")]
            ),
            Section("Threat model", each(lambda view: [Text(verdict.threat_model(view))])),
            Section("Beside the KCN paper", [*beside_the_paper(wholes)]),
            Section("All threats", each(_all_threats, joint)),
            Section("Corruptions", each(corruptions.blocks, joint)),
            Section("Accuracy", each(_accuracy)),
            Section("Certificates", each(certificates.blocks)),
            Section("Detection", by_dataset(_detection, tables.other_data)),
            Section(
                "Classes", by_dataset(lambda view: [accuracy_figures.by_class(view)], _mapping)
            ),
            Section("Gallery", each(galleries)),
            Section("Cost", each(tables.cost, wholes)),
            Section("Settings", [*settings(manifest)]),
        ]
    datasets = short_list(view.name for view in wholes)
    return Document(
        f"Robustness of {short_list(manifest.models, 4)} on {datasets}",
        [section for section in sections if section.blocks],
        [Picker(v.name, {eps: v.units.long(eps) for eps in v.budgets}, v.eps) for v in views],
        wholes[0].colours,
        "Data set and threat" if joint else "Data set",
    )


def summary(view: View) -> tuple[Text, Table]:
    """The verdict and its table, for one of `dataset_views`."""
    if view.is_whole:
        return Text(all_threats.verdict(view), "verdict"), all_threats.table(view)
    return Text(verdict.verdict(view), "verdict"), tables.headline(view)


def _is_joint(results: Results) -> bool:
    """Whether the run is more than one adversarial threat."""
    first, *others = results.manifest.threats.values()
    return bool(others) or not first.adversarial


def _parts(whole: View, views: list[View]) -> list[View]:
    return [view for view in views if view.dataset.name == whole.dataset.name]


def _all_threats(view: View) -> Iterator[Block]:
    yield from all_threats.figure(view)
    yield tables.clean_summary(view)


def _accuracy(view: View) -> Iterator[Block]:
    is_alone = not _is_joint(view.results)
    if not is_alone:
        yield Text(verdict.verdict(view), dataset=view.name)
    if view.attacks:
        yield from accuracy_figures.curves(view)
    if is_alone:
        yield tables.clean_summary(view)
    if not view.attacks:
        return
    yield tables.by_attack(view)
    yield from tables.radii(view)
    yield from accuracy_figures.radius_curves(view)
    yield from tables.once_saved(view)


def _detection(view: View) -> Iterator[Block]:
    yield from tables.pooled_auc(view)
    yield from detection_figures.histograms(view)
    yield from detection_figures.roc_curves(view)
    yield from tables.at_threshold(view)


def _mapping(view: View) -> Iterator[Block]:
    names, entries = view.dataset.class_names, [model.entry for model in view.models]
    shown = list(enumerate(names))
    if len(shown) > _MOST_MAPPED_CLASSES:  # numbered folders leave many classes without images
        present = set(view.models[0].clean["label"])
        shown = [(at, name) for at, name in shown if entries[0].class_outputs[at] in present]

    def output(classes: list[str], index: int, name: str) -> str:
        known = index < len(classes) and classes[index] not in (name, str(index))
        return f"{index}: {classes[index]}" if known else str(index)

    rows = [
        [name, *(output(entry.class_names, entry.class_outputs[at], name) for entry in entries)]
        for at, name in shown[:_MOST_MAPPED_CLASSES]
    ]
    rest = f" These are the first {len(rows)}; run.json has all." if len(shown) > len(rows) else ""
    caption = (
        f"Class mapping: the output of each model that stands for each class of {view.name}.{rest}"
    )
    header = ["Class", *(entry.model for entry in entries)]
    yield Table(view.file("mapping"), caption, header, rows, len(header), view.scope)


def settings(manifest: Manifest) -> Iterator[Block]:
    if manifest.command:
        yield Text("This command repeats the run, and so does --config with its config.toml:")
        yield Text(manifest.command, "code")
    else:
        yield Text("This run was made from Python objects. Its other options are in config.toml.")
    rows = [
        [
            entry.model,
            entry.dataset,
            entry.weights_hash,
            f"{entry.parameters:,}" if entry.parameters else ABSENT,
            str(len(entry.history) or ABSENT),
            f"{sum(epoch['seconds'] for epoch in entry.history) / 60:.1f}"
            if entry.history
            else ABSENT,
        ]
        for entry in manifest.each_model
    ]
    header = ["Model", "Data", "Weights hash", "Parameters", "Epochs", "Training minutes"]
    yield Table("models", "The models.", header, rows, 3)
    rows = [
        [
            entry.model,
            entry.dataset,
            "×".join(map(str, entry.shape)),
            _offered(entry.diagnosis),
            entry.preprocessing or "none outside the model",
        ]
        for entry in manifest.each_model
        if entry.shape  # format 1 did not record it
    ]
    if rows:
        caption = "What each model gets and offers. Attacks come before any normalisation."
        header = ["Model", "Data", "Attacked images", "Offers", "Preprocessing"]
        yield Table("preprocessing", caption, header, rows, len(header))
    facts = {
        f"Data: {d.name}": f"{d.evaluated:,} of {d.test_images:,} test images, {d.train_images:,} "
        f"training images, shape {'×'.join(map(str, d.shape))}, hash {d.hash}"
        for d in manifest.each_dataset
    }
    facts |= {"Seed": str(manifest.seed), "Device": manifest.device, **manifest.versions}
    yield Table("settings", "Data and versions.", ["Item", "Value"], [*map(list, facts.items())], 2)


def _offered(seen: Diagnosis) -> str:
    return "a stand-in's gradients" if seen.stand_in else seen.offers
