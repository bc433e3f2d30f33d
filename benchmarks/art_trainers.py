"""ART's adversarial trainers, each given a number of seconds.

The attacks and loss weights are those of each trainer's paper. ART leaves the optimiser to its
user, except that its fast trainer sets the learning rate of SGD itself.
"""

import copy
import math
import time
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences import trainer
from art.estimators.classification import PyTorchClassifier
from numpy.typing import NDArray
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, _LRScheduler

TRAINERS = ("Fast", "Madry PGD", "TRADES", "AWP")
_TIMED_IMAGES = 1280


class _Cosine(CosineAnnealingLR, _LRScheduler):
    """ART takes only a subclass of `_LRScheduler`, which torch's own schedules no longer are."""


def train_for(
    name: str, original: nn.Module, x: NDArray[Any], y: NDArray[Any], eps: float, seconds: float
) -> tuple[nn.Module, float]:
    """Return a trained copy and its seconds. The epochs are rounded up, in ART's favour."""
    _fit(name, original, x[:128], y[:128], eps, epochs=1)  # The first batch is slow.
    _, sample_seconds = _fit(name, original, x[:_TIMED_IMAGES], y[:_TIMED_IMAGES], eps, epochs=1)
    epochs = math.ceil(seconds / (sample_seconds * len(x) / _TIMED_IMAGES))
    return _fit(name, original, x, y, eps, epochs)


def _fit(
    name: str, original: nn.Module, x: NDArray[Any], y: NDArray[Any], eps: float, epochs: int
) -> tuple[nn.Module, float]:
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002

    def wrap(model: nn.Module) -> Any:
        optimiser: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        if name == "Fast":
            optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        shape, loss = x.shape[1:], nn.CrossEntropyLoss()
        return PyTorchClassifier(
            model, loss, shape, 10, optimiser, clip_values=(0, 1), device_type="cpu"
        )

    model = copy.deepcopy(original)
    classifier, options = wrap(model), dict[str, Any](batch_size=128, nb_epochs=epochs)
    attack = ProjectedGradientDescent(
        classifier,
        np.inf,
        eps,
        eps / 4,
        max_iter=10,
        num_random_init=1,
        batch_size=128,
        verbose=False,
    )
    if name == "Fast":
        chosen = trainer.AdversarialTrainerFBFPyTorch(classifier, eps)
    elif name == "Madry PGD":
        chosen = trainer.AdversarialTrainerMadryPGD(classifier, eps=eps, eps_step=eps / 4)
        chosen.attack.set_params(batch_size=128, verbose=False)
    else:
        options["scheduler"] = _Cosine(classifier.optimizer, epochs)
        chosen = trainer.AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)
        if name == "AWP":
            proxy = wrap(copy.deepcopy(original))
            chosen = trainer.AdversarialTrainerAWPPyTorch(
                classifier, proxy, attack, "PGD", gamma=0.01, beta=6.0, warmup=0
            )
    started = time.perf_counter()
    chosen.fit(x, np.eye(10, dtype=np.float32)[y], **options)
    return model.eval(), time.perf_counter() - started
