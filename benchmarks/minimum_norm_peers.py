"""The peers from adv-lib, which seek the smallest perturbation, with their default steps."""

import importlib
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import Tensor, nn

PEERS: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "l0": {"σ-zero": ("sigma_zero", {})},
    # By default DDN keeps to 256 grey levels, which no other tool here has to.
    "l2": {"DDN": ("ddn", {"levels": None}), "PDPGD": ("pdpgd", {"norm": 2})},
}
"""Under each norm, the peers by their titles, with their names in adv-lib and their options."""


def load_adv_lib() -> ModuleType:
    if find_spec("adv_lib") is None:
        raise ImportError(
            "standard-l2 and standard-l0 need adv-lib. Install it with `pip install --no-deps "
            "adv-lib`, which leaves out visdom, or leave these out of --work."
        )
    if "visdom" not in sys.modules and find_spec("visdom") is None:
        sys.modules["visdom"] = ModuleType("visdom")  # adv-lib needs it only for plots.
    return importlib.import_module("adv_lib.attacks")


def robust_to(
    peer: str, norm: str, model: nn.Module, images: Tensor, labels: Tensor, eps: float
) -> Tensor:
    """Return which images are robust. σ-zero counts changed values, but the budget is in pixels."""
    name, options = PEERS[norm][peer]
    attacked = getattr(load_adv_lib(), name)(model, images, labels, **options)
    delta = attacked - images
    size = delta.any(1).flatten(1).sum(1) if norm == "l0" else delta.flatten(1).norm(dim=1)
    is_correct = model(images).argmax(1) == labels
    robust: Tensor = is_correct & ((model(attacked).argmax(1) == labels) | (size > eps))
    return robust
