"""The Python entry point `harness.harden`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

from numpy.typing import ArrayLike

from harness.analysis.results import Results
from harness.api import FilePath, Names, read_arguments
from harness.config.settings import HardenSettings
from harness.core.errors import InputError
from harness.hardening.run import run
from harness.runtime.environment import isolated
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger


def harden(
    model: Any,
    data: Any,
    *,
    weights: FilePath | None = None,
    eps: float | str | Sequence[float | str] | ArrayLike | None = None,
    threats: Names | None = None,
    method: Literal["auto", "fast", "pgd", "trades", "certified"] = "auto",
    epochs: int | None = None,
    time_limit: float | str | timedelta | None = None,
    max_clean_loss: float | str | None = None,
    samples: int | None = None,
    out: FilePath | None = None,
    seed: int = 0,
    quiet: bool = False,
    **options: Any,
) -> Results:
    """Train a copy of a model to withstand attacks, and evaluate both on the test images.

    Args:
        model: One model, in any form that `evaluate` takes and that has torch weights. Your module
            and its files are not changed.
        data: One data set with training images, such as `{"train": (x, y), "test": (x, y)}`, a
            name, or a folder with train/ and test/.
        weights: The checkpoint to start from.
        eps: The budgets to evaluate, such as "8/255". Training is for the largest.
        threats: In place of `eps`, threat models with their budgets, such as `["l2:1", "patch:4"]`.
            Training is against all of them.
        method: "fast" trains against one attack step, "pgd" against several, "trades" by TRADES,
            and "certified" on interval bounds. "auto" turns from "fast" to "pgd" where needed.
        epochs: The number of epochs. The default is 15, or more for few images.
        time_limit: End within this time: seconds, or text such as "10m". Training gets 70% of it.
        max_clean_loss: Keep the most robust weights that lose at most this much clean accuracy on
            the validation images, such as "3%" or 0.03.
        samples: The number of test images, which are chosen at random.
        out: The run folder. Repeat the call to resume. The default is a new folder in `runs/`.
        seed: The seed of training, sampling and attacks.
        quiet: Print no progress.
        **options: The arguments of `evaluate` that load a model, read the data, add attacks,
            detectors or certificates, or say where to run, such as `mean`, `certify` or `device`.

    Returns:
        The results of NAME and NAME-hardened. Their `model` is the new module, in eval mode.

    Raises:
        InputError: The input is bad or cannot be hardened. The message has the cause and the fix.
        ModelError: The model failed.

    Examples:
        >>> results = harness.harden(net, {"train": train, "test": test}, eps="8/255")
        >>> torch.save(results.model.state_dict(), "robust.pt")
    """
    named = dict(locals())  # At this point the only local names are the arguments.
    for name in ("model", "data", "quiet", "options"):
        del named[name]
    if options.keys() & {"models", "dataset"}:
        raise InputError("harden takes the model and the data as its first two arguments.")
    with isolated():
        arguments = named | options | {"models": model, "dataset": data}
        settings, objects = read_arguments(HardenSettings, arguments)
        return run(settings, Journal(Messenger(quiet)), objects)
