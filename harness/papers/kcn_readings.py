"""Other readings of what the KCN paper leaves open, tried where our AUC is far below its own.

They explain a gap. None of them replaces our figure.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.analysis.results import Results, select
from harness.core.adapter import ModelAdapter, Prediction
from harness.models.capsule_network import CapsuleNetwork
from harness.models.kcn import KCN, entropy
from harness.papers.study import Cell, Run, Study
from harness.planning.inputs import Objects
from harness.planning.presets import PAPER_SWEEP

LARGEST_GAP = 0.05
_SAMPLES = 500
_LABEL_DRAWS = 10
_SHORT_EPOCHS = 1


@dataclass(frozen=True)
class Readings:
    cell: Cell
    auc: dict[str, float | None]


class _OtherSignals(ModelAdapter):
    """A trained capsule network with other definitions of its signals."""

    def __init__(self, network: CapsuleNetwork) -> None:
        super().__init__(network.dataset)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images)
        return logits

    def predict(self, images: Tensor) -> Prediction:
        network, signals = self.network, {}
        capsules = network.capsules(images)
        logits = network.classify(capsules)
        if isinstance(network, KCN):
            # Labels at evenly spaced quantiles stand for sampled ones, and are repeatable.
            quantiles = (torch.arange(_LABEL_DRAWS, device=images.device) + 0.5) / _LABEL_DRAWS
            drawn = (logits.softmax(1).cumsum(1).unsqueeze(2) < quantiles).sum(1)
            counts = nn.functional.one_hot(drawn, logits.shape[1]).sum(1)
            signals["entropy"] = entropy(counts.log())
        if network.decoder is not None:
            # What a decoder that had learnt only the mean image would score.
            signals["l2"] = network.normalize(images).square().mean((1, 2, 3))
        return Prediction(logits, signals)


def other_readings(study: Study, run: Run, cells: Sequence[Cell]) -> Iterator[Readings]:
    short = [cell for cell in cells if cell.difference < -LARGEST_GAP]
    if not short:
        return
    dataset, models = short[0].dataset, tuple(dict.fromkeys(cell.model for cell in short))
    shared: dict[str, Any] = {
        "dataset": (dataset,),
        "models": models,
        "samples": study.settings.samples or _SAMPLES,
    }
    wrapped = {subject.name: _OtherSignals(net) for subject, net in run.capsule_networks()}
    trials = {
        "ε in pixel units": study.run(f"{dataset}-pixel-units", eps=PAPER_SWEEP, **shared),
        "Other signal": study.run(f"{dataset}-other-signals", Objects(wrapped), **shared),
        "One epoch": study.run(f"{dataset}-one-epoch", epochs=_SHORT_EPOCHS, **shared),
    }
    for cell in short:
        each = select(
            run.results.detection, model=cell.model, attack=cell.attack, signal=cell.measure
        )
        readings = {
            "ε = 0.3 σ only": _auc(run.results, cell, 0.3),
            "Best single ε": float(each["auc"].max()),
            "Successful only": _auc(run.results, cell, None, "auc_successful"),
        }
        yield Readings(
            cell, readings | {name: _auc(t.results, cell, None) for name, t in trials.items()}
        )


def _auc(results: Results, cell: Cell, eps: float | None, column: str = "auc") -> float | None:
    rows = select(
        results.detection, model=cell.model, attack=cell.attack, signal=cell.measure, eps=eps
    )
    value: float | None = rows[column].item()
    return value
