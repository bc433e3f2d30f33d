"""The reproduction of Silva's application of CapsNet to Fashion-MNIST.

The paper is "A Quick Summary of Capsule Networks with an Application on FashionMNIST". Its table I
gives the accuracies, and its figure 2 perturbs each dimension of a shoe's class capsule.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import seaborn as sns
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import confusion_matrix

from harness.analysis import published
from harness.analysis.results import select
from harness.papers.study import Cell, Design, Run, Study, cell_table, effort_table
from harness.reports.document import Document, Figure, Section
from harness.reports.figures.gallery import Strip, image_grid
from harness.reports.figures.plotting import add_legend, export_figure, figure_style, panels
from harness.reports.run_report import threat_views
from harness.reports.view import View

DATASETS = ("fashion-mnist",)
_PICTURED_MODEL = "capsnet-sabour"

_SHOE = 9
"""This is Fashion-MNIST's label for an ankle boot."""

_OFFSETS = np.linspace(-0.25, 0.25, 11)
"""These offsets are those of figure 4 of Sabour et al. (2017). Silva's range is 0 to 1."""


def designs(study: Study) -> list[Design]:
    """Return the paper's one experiment, which measures clean accuracy."""
    models = tuple(published.FASHION_ACCURACY)
    settings = {"dataset": DATASETS, "models": models, "attacks": ("none",), "no_detection": True}
    return [Design(dataset, "", settings) for dataset in study.seeds]


def reproduce(study: Study) -> tuple[Document, dict[str, Any]]:
    (design,) = designs(study)
    dataset = design.dataset
    first, seeds = study.run_seeds(design)
    cells = []
    for model, figure in published.FASHION_ACCURACY.items():
        ours = tuple(select(seed.clean, model=model)["accuracy"].item() for seed in seeds)
        cells.append(Cell(dataset, model, "accuracy", ours, figure))
    epochs = {entry.model: str(len(entry.history)) for entry in first.results.manifest.entries}
    table = cell_table(
        "table1",
        "The paper's Table I: test accuracy in percent. capsnet-sabour has three routing "
        "iterations unless its name says otherwise. Published figures are from "
        f"{published.FASHION_CITATION}.",
        ["Model", "Epochs"],
        (([cell.model, epochs[cell.model]], cell) for cell in cells),
    )
    (view,) = threat_views(first.results)
    with figure_style():
        figures = [*_decoder_figures(first), _training_curves(view), _confusion(view)]
    sections = [
        Section("Results", [*study.notices(), table]),
        Section("Training", [effort_table({dataset: seeds})]),
        Section("Figures", [*figures]),
    ]
    document = Document("CapsNet on Fashion-MNIST, reproduced", sections, colours=view.colours)
    return document, {"table1": [*map(asdict, cells)]}


def _decoder_figures(run: Run) -> Iterator[Figure]:
    network = next(net for loaded, net in run.capsule_networks() if loaded.name == _PICTURED_MODEL)
    data, device = run.plan.groups[0].protocol.data, run.plan.inputs.device
    labels, first_indices = np.unique(data.test.labels, return_index=True)
    images = data.test.read(first_indices).to(device)
    shoe = network.capsules(images[labels == _SHOE])
    classes = torch.full((len(_OFFSETS),), _SHOE, device=device)
    offsets = [(f"{offset:+.2f}", "black") for offset in _OFFSETS]
    strips: list[Strip] = []
    for dimension in range(shoe.shape[2]):
        perturbed = shoe.repeat(len(_OFFSETS), 1, 1)
        perturbed[:, _SHOE, dimension] += torch.from_numpy(_OFFSETS).to(perturbed)
        decoded = network.decode(perturbed, classes)
        assert decoded is not None
        below = offsets if dimension == shoe.shape[2] - 1 else []
        strips.append((f"dimension {dimension}", decoded.cpu().numpy(), below))
    caption = "The paper's Figure 2: an ankle boot's capsule, decoded with one dimension perturbed."
    yield export_figure(image_grid(strips, cell=0.42, gap=0.04), "dimensions", caption)

    decoded = network.reconstruct(images)
    assert decoded is not None
    names = [(data.info.class_names[label], "black") for label in labels]
    strips = [("input", images.cpu().numpy(), []), ("decoded", decoded.cpu().numpy(), names)]
    caption = "The first test image of each class, and its reconstruction from the winning capsule."
    yield export_figure(image_grid(strips, cell=0.7, gap=0.08), "reconstructions", caption)


def _training_curves(view: View) -> Figure:
    canvas, (loss, accuracy) = panels(2)
    for entry in (model.entry for model in view.models):
        for axes, key in ((loss, "loss"), (accuracy, "validation_accuracy")):
            points = [(epoch["epoch"], epoch[key]) for epoch in entry.history]
            axes.plot(*zip(*points, strict=True), marker=".", color=view.colours[entry.model])
            axes.set(xlabel="Epoch", ylabel=key.replace("_", " ").capitalize())
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    add_legend(canvas, [(model, {"color": colour}) for model, colour in view.colours.items()])
    caption = "Training curves. The CNN's loss is cross-entropy, so compare only its shape."
    return export_figure(canvas, "training", caption)


def _confusion(view: View) -> Figure:
    clean = next(model.clean for model in view.models if model.entry.model == _PICTURED_MODEL)
    names = view.dataset.class_names
    counts = confusion_matrix(clean["label"], clean["prediction"], labels=range(len(names)))
    canvas, (axes,) = panels(1, (5.4, 4.8))
    sns.heatmap(counts, ax=axes, annot=True, fmt="d", cmap="Blues", cbar=False)
    axes.set(xlabel="Predicted", ylabel="True", xticklabels=names, yticklabels=names)
    axes.tick_params("x", rotation=90)
    axes.tick_params("y", rotation=0)
    return export_figure(
        canvas, "confusion", f"Confusion matrix of {_PICTURED_MODEL} on the test images."
    )
