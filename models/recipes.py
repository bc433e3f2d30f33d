"""Training recipes of the built-in models, chosen on validation splits."""

from typing import Literal

from harness import DatasetInfo, Recipe

RecipeName = Literal["tuned", "paper"]
_MIRRORED = ("cifar10", "cifar10-kcn", "fashion-mnist")
_CAPSULE_EPOCHS = {"cifar10": 30, "cifar10-kcn": 30, "svhn": 10}


def capsule_recipe(dataset: DatasetInfo) -> Recipe:
    """One recipe for CapsNet, KCN-GP and KCN, so that they get equal effort."""
    grey = dataset.shape[0] == 1
    return Recipe(
        epochs=_CAPSULE_EPOCHS.get(dataset.name, 20),
        learning_rate=5e-3 if grey else 2e-3,
        weight_decay=0.02 if grey else 0.1,
        shift=2,
        flip=dataset.name in _MIRRORED,
        bfloat16=True,
        min_steps=800,
    )


def paper_recipe(dataset: DatasetInfo) -> Recipe:
    """Killian et al. (2019), appendix A. It leaves the epochs and the batch size open."""
    return Recipe(
        epochs=40 if dataset.name.startswith("cifar10") else 30,
        batch_size=512,
        learning_rate=1e-2,
        schedule="constant",
        betas=(0.9, 0.999),
        shift=4,
        shift_fill="black",
        bfloat16=True,
        min_steps=800,
    )


def sabour_recipe(dataset: DatasetInfo) -> Recipe:
    return Recipe(
        epochs=50,
        batch_size=64,
        learning_rate=1e-3,
        weight_decay=0.02,
        shift=2,
        plain_epochs=4,
        bfloat16=True,
    )


def cnn_recipe(dataset: DatasetInfo) -> Recipe:
    return Recipe(epochs=8, shift=1, flip=dataset.name in _MIRRORED, min_steps=600)
