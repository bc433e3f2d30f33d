"""Training recipes of the built-in models, chosen on validation splits."""

from harness import DatasetInfo, Recipe

_MIRRORED = ("cifar10", "fashion-mnist")


def capsule_recipe(dataset: DatasetInfo) -> Recipe:
    """One recipe for CapsNet, KCN-GP and KCN, so that they get equal effort."""
    grey = dataset.shape[0] == 1
    return Recipe(
        epochs={"cifar10": 30, "svhn": 10}.get(dataset.name, 20),
        learning_rate=5e-3 if grey else 2e-3,
        weight_decay=0.02 if grey else 0.1,
        shift=2,
        flip=dataset.name in _MIRRORED,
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
