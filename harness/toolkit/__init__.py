"""The building blocks of the built-in attacks, threats and models. Plugins may use all of them."""

from harness.core.adapter import Normalize, resize
from harness.core.bpda.inner_scores import with_inner_scores
from harness.core.errors import describe, suggest
from harness.core.extras import import_extra
from harness.core.framing import frame
from harness.core.input_spec import DECLARED, InputSpec
from harness.core.losses import likeliest_rivals, log_odds, of_class, predicted, rivals
from harness.core.options import typed_option
from harness.core.task import TaskLoss
from harness.core.tensors import movable, per_image, pick, unit_length
from harness.toolkit.frontier import Frontier
from harness.toolkit.search import (
    Best,
    SearchAttack,
    Walk,
    allowed_calls,
    came_near,
    require_counts,
    side_by_side,
)
from harness.toolkit.targeted_losses import aimed_lead, aimed_odds, lead_gradient, targeted_dlr
from harness.toolkit.threat_kinds import Enumerable, PixelSet

__all__ = [
    "DECLARED",
    "Best",
    "Enumerable",
    "Frontier",
    "InputSpec",
    "Normalize",
    "PixelSet",
    "SearchAttack",
    "TaskLoss",
    "Walk",
    "aimed_lead",
    "aimed_odds",
    "allowed_calls",
    "came_near",
    "describe",
    "frame",
    "import_extra",
    "lead_gradient",
    "likeliest_rivals",
    "log_odds",
    "movable",
    "of_class",
    "per_image",
    "pick",
    "predicted",
    "require_counts",
    "resize",
    "rivals",
    "side_by_side",
    "suggest",
    "targeted_dlr",
    "typed_option",
    "unit_length",
    "with_inner_scores",
]
