"""The only module that imports the Adversarial Robustness Toolbox (ART), with fixes for it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

# On import ART reconfigures logging, which closes the handlers of the program that called us.
with mock.patch("logging.config.dictConfig"), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # ART's first import on a machine fails if another process writes ~/.art/config.json
    # meanwhile. The file is then there, so the import below succeeds.
    with suppress(NameError):
        import_module("art")
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

__all__ = ["evasion", "make_classifier", "paste_at_centre", "patched_attacks"]


class _Classifier(PyTorchClassifier):
    def predict(self, x: Any, *_: Any, **__: Any) -> Any:
        """Predict without ART's DataLoader, which takes longer than a small model's pass."""
        with torch.no_grad():
            return self.model(torch.from_numpy(np.array(x, np.float32))).numpy()


def make_classifier(model: nn.Module, shape: tuple[int, ...], classes: int) -> Any:
    """Wrap the model for ART. ART's arrays stay on the host, and the model moves them itself."""
    # The loss is a sum, because ART adds a constant to a gradient's norm, which a mean shrinks.
    loss = nn.CrossEntropyLoss(reduction="sum")
    return _Classifier(model, loss, shape, classes, clip_values=(0, 1), device_type="cpu")


def paste_at_centre(images: Tensor, patch: Tensor) -> Tensor:
    """Return the images with one C×H×W patch pasted over the centre of each."""
    height, width = patch.shape[1:]
    patched = images.clone()
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    patched[:, :, top : top + height, left : left + width] = patch
    return patched


@contextmanager
def patched_attacks() -> Iterator[None]:
    """Work around the faults of three attacks of ART while the context is open.

    - GeoDA would save its DCT basis in the working directory, and trust any that it finds there.
      GeoDA also calls `np.mat`, which NumPy 2 has dropped.
    - Brendel and Bethge's attack always draws a progress bar.
    - ART trains a patch through two resamplings, which miss its position on oblong images and blur
      its edges on others. Here the patch is trained exactly where it is later pasted.
    """
    no_files = SimpleNamespace(path=SimpleNamespace(exists=lambda _: False))
    numpy = SimpleNamespace(**vars(np) | {"save": lambda *_: None, "mat": np.asmatrix})
    with (
        mock.patch.multiple(evasion.geometric_decision_based_attack, os=no_files, np=numpy),
        mock.patch("tqdm.auto.trange", lambda *bounds, **_: range(*bounds)),
        mock.patch.object(
            evasion.AdversarialPatchPyTorch,
            "_random_overlay",
            lambda _, images, patch, **__: paste_at_centre(images, patch),
        ),
    ):
        yield
