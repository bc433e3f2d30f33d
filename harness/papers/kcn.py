"""The reproduction of Killian, Goodwin, Brown and Son, "Kernelized Capsule Networks" (2019).

The paper is at https://arxiv.org/abs/1906.03164. This module assembles the report, and the other
`kcn_` modules run the experiments and compute its parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from harness.analysis import published
from harness.papers import kcn_figures
from harness.papers.kcn_ablation import (
    ablation_summary,
    ablation_table,
    retrained_designs,
    run_ablation,
)
from harness.papers.kcn_claims import claim_table, claims
from harness.papers.kcn_experiments import AS_PUBLISHED, TUNED, WHITE_BOX, Experiment, SetupDesign
from harness.papers.kcn_readings import other_readings, readings_table
from harness.papers.kcn_stronger_attacks import (
    StrongerAttacks,
    comparison_tables,
    comparisons,
    stronger_designs,
)
from harness.papers.study import Cell, Study, cell_table, effort_table, mean_and_std
from harness.reports.document import ABSENT, Block, Document, Section, Table, Text
from harness.reports.figures import accuracy_figures, detection_figures
from harness.reports.figures.plotting import figure_style, model_colours
from harness.reports.run_report import threat_views
from harness.reports.sections import trust

DATASETS = published.KCN_DATASETS
_SOURCE = (
    f"Published figures are from {published.KCN_CITATION}. ± is the standard deviation over seeds."
)

Rows = dict[str, list[Any]]
"""The rows of each table are dataclasses, listed under the table's key in results.json."""


def designs(study: Study) -> list[SetupDesign]:
    """Return the experiments that `reproduce` runs whatever the results."""
    return [TUNED.design(dataset) for dataset in study.seeds]


def designs_as_published(study: Study) -> Iterator[SetupDesign]:
    """Yield the experiments that `reproduce_as_published` runs whatever the results."""
    for dataset in study.seeds:
        yield AS_PUBLISHED.design(dataset)
        yield from stronger_designs(study, dataset)
        yield from retrained_designs(dataset).values()


def reproduce(study: Study) -> tuple[Document, dict[str, Any]]:
    """Run the paper's experiment with our training recipe, and with FGSM on cross-entropy."""
    experiments = [Experiment.run(study, design) for design in designs(study)]
    rows = _published_tables(study, experiments)
    rows["claims"] = [claim for experiment in experiments for claim in claims(experiment)]
    method = Text(
        "The models are trained by our recipe, and white-box FGSM raises cross-entropy. "
        "--as-published follows the paper's recipe and attack."
    )
    tables = [claim_table(rows["claims"]), _table1(rows["table1"]), _table2(rows["table2"])]
    return _report(study, "reproduced", experiments, [method, *tables], rows)


def reproduce_as_published(study: Study) -> tuple[Document, dict[str, Any]]:
    """Run the experiment with the paper's recipe and attack, an ablation and stronger attacks."""
    experiments = [Experiment.run(study, AS_PUBLISHED.design(dataset)) for dataset in study.seeds]
    stronger = {dataset: StrongerAttacks.run(study, dataset) for dataset in study.seeds}
    ablations = [run_ablation(study, e, stronger[e.dataset].cross_entropy) for e in experiments]
    rows = _published_tables(study, experiments)
    rows["claims"] = [claim for e in experiments for claim in claims(e, stronger[e.dataset])]
    rows["ablation"] = [variant for ablation in ablations for variant in ablation]
    rows["sound"] = [row for e in experiments for row in comparisons(e, stronger[e.dataset])]
    table2 = _table2(rows["table2"])
    table2.header.append("Cross-entropy FGSM")
    for row, cell in zip(table2.rows, rows["table2"], strict=True):
        row.append(_auc_under_cross_entropy(cell, stronger[cell.dataset]))
    method = Text(
        "The models are trained by the paper's appendix A, and white-box FGSM raises each model's "
        "own training loss, unless a table says otherwise."
    )
    results: list[Block] = [method, *map(ablation_summary, ablations)]
    results += [ablation_table(rows["ablation"]), *comparison_tables(rows["sound"])]
    results += [claim_table(rows["claims"]), _table1(rows["table1"]), table2]
    return _report(study, "as published", experiments, results, rows)


def _published_tables(study: Study, experiments: Sequence[Experiment]) -> Rows:
    """Measure the cells of tables 1 and 2, and try other readings where ours fall short."""
    rows: Rows = {"table1": [], "table2": [], "readings": []}
    for experiment in experiments:
        dataset, column = experiment.dataset, DATASETS.index(experiment.dataset)
        for (model, measure), figures in published.KCN_CLEAN.items():
            ours = experiment.clean(model, measure)
            rows["table1"].append(Cell(dataset, model, measure, ours, figures[column]))
        auc_cells = []
        for (model, signal, attack), figures in published.KCN_AUC.items():
            ours = experiment.detection(model, signal, attack)
            auc_cells.append(Cell(dataset, model, signal, ours, figures[column], attack))
        rows["table2"] += auc_cells
        rows["readings"] += other_readings(study, experiment, auc_cells)
    return rows


def _report(
    study: Study, subtitle: str, experiments: Sequence[Experiment], results: list[Block], rows: Rows
) -> tuple[Document, dict[str, Any]]:
    sections = [
        Section("Results", [*study.notices(), *results]),
        Section("Other readings of the paper", list(readings_table(rows["readings"]))),
        Section("Training", [effort_table({e.dataset: e.seeds for e in experiments})]),
    ]
    with figure_style():
        sections += [Section(f"Figures for {e.dataset}", list(_figures(e))) for e in experiments]
    document = Document(
        f"Kernelized Capsule Networks, {subtitle}",
        [section for section in sections if section.blocks],
        colours=model_colours([*map(experiments[0].setup.model, published.KCN_MODELS)]),
    )
    return document, {name: [*map(asdict, table)] for name, table in rows.items()}


def _auc_under_cross_entropy(cell: Cell, stronger: StrongerAttacks) -> str:
    if cell.attack != WHITE_BOX:
        return ABSENT
    return mean_and_std(stronger.cross_entropy.detection(cell.model, cell.measure, WHITE_BOX), 4)


def _table1(cells: Sequence[Cell]) -> Table:
    return cell_table(
        "table1",
        "The paper's Table 1: accuracy in percent, mean entropy and mean l2, on clean test images. "
        f"{_SOURCE}",
        ["Data", "Model", "Measure"],
        (([c.dataset, c.model, c.measure], c) for c in cells),
    )


def _table2(cells: Sequence[Cell]) -> Table:
    return cell_table(
        "table2",
        "The paper's Table 2: detection AUC under FGSM, pooled over 30 budgets up to 1 σ. "
        f"{_SOURCE}",
        ["Data", "Model", "Signal", "Attack"],
        (([c.dataset, c.model, c.measure, published.KCN_SIDES[str(c.attack)]], c) for c in cells),
    )


def _figures(experiment: Experiment) -> Iterator[Block]:
    results = experiment.first.results
    (view,) = threat_views(results)
    yield from (text for text in trust.findings(results) if text.style != "info")
    yield from accuracy_figures.curves(view)
    yield from detection_figures.histograms(view)
    yield from kcn_figures.histograms_by_budget(view, experiment)
    yield from detection_figures.roc_curves(view)
    yield kcn_figures.auc_by_budget(view, experiment)
    yield kcn_figures.reconstructions(view, experiment)
    yield kcn_figures.capsule_embedding(view, experiment)
