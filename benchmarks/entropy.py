"""The KCN paper's GP detects FGSM on CIFAR-10 by its entropy. This measures why ours does not.

Far from its inducing points a GP falls back to its prior, which has the highest entropy. So this
measures how far attacked features move, and how far they end from the nearest inducing point, in
length scales of the kernel. It does so for the published model and for three changes to it.

Everything is measured on the validation images, so that a change can be chosen by the result.
"""

import argparse
import csv
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import harness
from harness.cli.main import keep_freed_memory
from harness.config.settings import Settings
from harness.data.splits import hold_out
from harness.loading.loaded_model import LoadedModel
from harness.loading.models import build_models, train_models
from harness.loading.run_inputs import read_inputs
from harness.models.capsules.kcn import KCN, KCNGP, entropy
from harness.protocol.presets import PAPER_SWEEP
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger

TABLE = Path("runs/entropy/tables/entropy.csv")
IMAGES = 1000
EXAMPLE_BUDGET = 0.3
"""Distances are given at the budget of the paper's histograms, in standard deviations."""
FIXED_LENGTH_SCALE = 0.5
"""We chose half the distance between two class prototypes at the start of training."""

MODELS = ("kcn:recipe=paper", "kcn-gp:recipe=paper", "fixed-scale", "unit-length", "spectral-norm")


@harness.register_model("fixed-scale")
class FixedScale(KCNGP):
    """KCN-GP as published, but with a short length scale that training cannot lengthen."""

    def __init__(self, dataset: harness.DatasetInfo) -> None:
        super().__init__(dataset, recipe="paper")
        kernel = self.head.latents.kernel.base_kernel
        kernel.lengthscale = FIXED_LENGTH_SCALE
        kernel.raw_lengthscale.requires_grad_(False)


@harness.register_model("unit-length")
class UnitLength(FixedScale):
    """The features also lie on the unit sphere, so that only their direction counts."""

    def capsules(self, images: Tensor) -> Tensor:
        capsules = super().capsules(images)
        return nn.functional.normalize(capsules.flatten(1)).view_as(capsules)


@harness.register_model("spectral-norm")
class SpectralNorm(FixedScale):
    """The convolutions are also spectrally normalised (Miyato et al., 2018)."""

    def __init__(self, dataset: harness.DatasetInfo) -> None:
        super().__init__(dataset)
        for layer in list(self.trunk.modules()):
            if isinstance(layer, nn.Conv2d):
                spectral_norm(layer)


def measure(loaded: LoadedModel, surrogate: LoadedModel) -> dict[str, str]:
    """Return one row of the table. Distances are medians, under white-box FGSM."""
    network, split = loaded.built.adapter, loaded.data.train
    assert isinstance(network, KCN)
    assert split is not None
    indices = hold_out(split)[1][:IMAGES]
    images, labels = split.read(indices), torch.from_numpy(split.labels[indices])
    sigma = torch.tensor(loaded.data.info.std).view(-1, 1, 1)
    white_box = sigma * loaded.model.differentiate_training_loss(images, labels)[1].sign()
    black_box = sigma * surrogate.model.gradient(images, labels).sign()

    def capsules(step: Tensor, eps: float) -> Tensor:
        return network.capsules((images + eps * step).clamp(0, 1))

    def pooled_auc(step: Tensor) -> float:
        scores = [entropy(network.classify(capsules(step, eps))) for eps in PAPER_SWEEP]
        # The sweep's first budget is 0, which gives the clean images.
        is_attacked = torch.arange(len(scores) * len(images)) >= len(images)
        return float(roc_auc_score(is_attacked, torch.cat(scores)))

    latents = network.head.latents
    length_scale = float(latents.kernel.base_kernel.lengthscale)
    inducing_points = latents.variational_strategy.inducing_points

    def to_nearest(features: Tensor) -> float:
        nearest = torch.cdist(features.flatten(1), inducing_points).amin(1)
        return float(nearest.median()) / length_scale

    clean, attacked = capsules(white_box, 0), capsules(white_box, EXAMPLE_BUDGET)
    moved = float((attacked - clean).flatten(1).norm(dim=1).median()) / length_scale
    accuracy = (network.classify(clean).argmax(1) == labels).float().mean()
    return {
        "Model": loaded.name,
        "Accuracy": f"{100 * accuracy:.1f}",
        "Length scale": f"{length_scale:.2f}",
        "Moved": f"{moved:.2f}",
        "Nearest, clean": f"{to_nearest(clean):.2f}",
        "Nearest, attacked": f"{to_nearest(attacked):.2f}",
        "AUC, white-box": f"{pooled_auc(white_box):.3f}",
        "AUC, black-box": f"{pooled_auc(black_box):.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="default: the table's models")
    keep_freed_memory()
    settings = Settings(
        models=tuple(parser.parse_args().models), dataset=("cifar10-kcn",), preset="paper"
    )
    journal = Journal(Messenger(), debug=True)
    (group,) = train_models(build_models(read_inputs(settings, journal), journal), journal)
    assert group.surrogate is not None
    rows = [measure(loaded, group.surrogate) for loaded in group.loaded_models]
    TABLE.parent.mkdir(parents=True, exist_ok=True)
    with TABLE.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    print(TABLE.read_text())


if __name__ == "__main__":
    main()
