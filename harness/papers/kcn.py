"""Reproducing "Kernelized Capsule Networks"."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from harness.analysis import published
from harness.analysis.results import Results, select
from harness.papers import kcn_figures
from harness.papers.kcn_claims import Claim, claims
from harness.papers.kcn_readings import LARGEST_GAP, Readings, other_readings
from harness.papers.study import Cell, Run, Study, cell_table, effort_table
from harness.reports import accuracy_figures, detection_figures, verdict
from harness.reports.document import Block, Document, Section, Table
from harness.reports.formatting import decimal
from harness.reports.plotting import colours_of, styled
from harness.reports.run_report import views_of

DATASETS = published.KCN_DATASETS


def reproduce(study: Study) -> tuple[Document, dict[str, Any]]:
    clean: list[Cell] = []
    areas: list[Cell] = []
    judged: list[Claim] = []
    readings: list[Readings] = []
    pictures, runs = [], {}
    for dataset in study.seeds:
        first, runs[dataset] = study.repeated(dataset, models=published.KCN_MODELS)
        clean += _clean_cells(dataset, runs[dataset])
        areas += (cells := list(_auc_cells(dataset, runs[dataset])))
        judged += claims(dataset, runs[dataset])
        readings += other_readings(study, first, cells)
        with styled():
            pictures.append(Section(f"Figures for {dataset}", list(_figures(first))))
    source = f"Published figures are from {published.KCN_CITATION}. ± is the deviation over seeds."
    table1 = cell_table(
        "table1",
        f"Table 1. Accuracy in percent, mean entropy and mean l2, on clean test images. {source}",
        ["Data", "Model", "Measure"],
        (([c.dataset, c.model, c.measure], c) for c in clean),
    )
    table2 = cell_table(
        "table2",
        f"Table 2. Detection AUC under FGSM, pooled over 30 budgets up to 1 σ. {source}",
        ["Data", "Model", "Signal", "Attack"],
        (([c.dataset, c.model, c.measure, published.KCN_SIDES[str(c.attack)]], c) for c in areas),
    )
    summary: list[Block] = [*study.notices(), _claim_table(judged), table1, table2]
    sections = [Section("Results", summary), Section("Gaps", list(_readings_table(readings)))]
    sections += [Section("Training", [effort_table(runs)]), *pictures]
    document = Document(
        "Kernelized Capsule Networks, reproduced",
        [section for section in sections if section.blocks],
        colours=colours_of(published.KCN_MODELS),
    )
    parts: dict[str, Sequence[Any]] = {
        "table1": clean,
        "table2": areas,
        "claims": judged,
        "readings": readings,
    }
    return document, {name: [*map(asdict, rows)] for name, rows in parts.items()}


def _clean_cells(dataset: str, seeds: Sequence[Results]) -> Iterator[Cell]:
    for (model, measure), figures in published.KCN_CLEAN.items():
        rows = [select(results.clean, model=model).iloc[0] for results in seeds]
        ours = tuple(row[measure] if measure in row else row["signals"][measure] for row in rows)
        yield Cell(dataset, model, measure, ours, figures[DATASETS.index(dataset)])


def _auc_cells(dataset: str, seeds: Sequence[Results]) -> Iterator[Cell]:
    for (model, signal, attack), figures in published.KCN_AUC.items():
        ours = tuple(
            select(results.detection, model=model, signal=signal, attack=attack, eps=None)[
                "auc"
            ].item()
            for results in seeds
        )
        yield Cell(dataset, model, signal, ours, figures[DATASETS.index(dataset)], attack)


def _claim_table(judged: Sequence[Claim]) -> Table:
    rows = []
    for claim in judged:
        values, lows, highs = zip(*claim.advantages, strict=True)
        advantage = f"{fmean(values):+.3f} ({min(lows):+.3f} to {max(highs):+.3f})"
        rows.append([claim.dataset, claim.claim, claim.verdict, advantage])
    caption = (
        "The paper's claims for KCN. Its advantage over CapsNet is in accuracy, in accuracy lost "
        "over the sweep, or in AUC; brackets span the 95% intervals of all seeds. A claim holds or "
        "fails only if it does with every seed. 'As accurate' allows 0.005."
    )
    return Table("claims", caption, ["Data", "Claim", "Verdict", "KCN's advantage"], rows, 3)


def _readings_table(readings: Sequence[Readings]) -> Iterator[Table]:
    rows = []
    for each in readings:
        cell = each.cell
        words = [cell.dataset, cell.model, cell.measure, published.KCN_SIDES[str(cell.attack)]]
        rows.append([*words, *map(decimal, (cell.published, fmean(cell.ours), *each.auc.values()))])
    if rows:
        caption = (
            f"Each AUC more than {LARGEST_GAP} below the published one, under other readings "
            "of the paper, with the first seed. 'Other signal' is the entropy of ten drawn labels, "
            "or the l2 of a decoder that always draws the mean image. The last three columns are "
            "further runs on a sample of the test images."
        )
        header = ["Data", "Model", "Signal", "Attack", "Published", "Ours", *readings[0].auc]
        yield Table("readings", caption, header, rows, 4)


def _figures(run: Run) -> Iterator[Block]:
    (view,) = views_of(run.results)
    yield from (text for text in verdict.findings(run.results) if text.style != "info")
    yield from accuracy_figures.curves(view)
    yield from detection_figures.histograms(view)
    yield from kcn_figures.histograms_by_budget(view)
    yield from detection_figures.roc_curves(view)
    yield kcn_figures.auc_by_budget(view)
    yield kcn_figures.reconstructions(view)
    yield kcn_figures.capsule_map(view, run)
