"""Reading detections from the queries of DETR and its relatives, as transformers does."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.tasks.detection.candidates import MAX_ROWS, Detections, corners
from harness.tasks.resizing import Size

_CLASSES_PER_QUERY = 3
"""An attack gets this many classes of each softmax query. Later ones are too unlikely to matter."""

_TOP_100 = ("conditional_detr", "dab-detr", "deformable_detr", "lw_detr")
"""The processors of these model types keep 100 detections. Others keep as many as the queries."""


@dataclass(frozen=True)
class QueryRule:
    is_softmax: bool
    """With a softmax, each query reports its best class, and the last class is "no object".
    Otherwise each class has a sigmoid, and the best pairs of a query and a class are reported."""
    kept: int | None = None
    """The number of pairs that are reported, or None for the number of queries."""

    def __call__(
        self, logits: Tensor, boxes: Tensor, size: Size, with_candidates: bool
    ) -> Detections:
        """Read one image's queries × classes logits, and its boxes as shares of `size`."""
        scores = logits.softmax(1)[:, :-1] if self.is_softmax else logits.sigmoid()
        queries, classes = scores.shape
        if self.is_softmax:
            count = queries
            labels = scores.topk(min(_CLASSES_PER_QUERY, classes), 1).indices
            pairs = labels + classes * torch.arange(queries, device=labels.device)[:, None]
            others = pairs[:, 1:].flatten()
            others = others[scores.flatten()[others].argsort(descending=True)]
            pairs = torch.cat([pairs[:, 0], others])
        else:
            count = min(self.kept or queries, scores.numel())
            pairs = scores.flatten().topk(min(max(count, MAX_ROWS), scores.numel())).indices
        pairs = pairs[: max(count, MAX_ROWS) if with_candidates else count]
        return {
            "boxes": (corners(boxes) * boxes.new_tensor(size[::-1] * 2))[pairs // classes],
            "scores": scores.flatten()[pairs],
            "labels": pairs % classes,
            "reported": torch.arange(len(pairs), device=pairs.device) < count,
        }


def rule_of_config(config: Any, outputs: int) -> QueryRule:
    """Return the rule of a model with this many logits for each query."""
    if config is None or outputs - config.num_labels not in (0, 1):
        raise InputError(
            "The detector returns logits and pred_boxes, but no config says whether its last class "
            'is "no object". Make it return a list of dicts with boxes, scores and labels.'
        )
    if outputs > config.num_labels:
        return QueryRule(is_softmax=True)
    return QueryRule(is_softmax=False, kept=100 if config.model_type in _TOP_100 else None)


def rule_of_processor(processor: Any, title: str) -> QueryRule:
    """Return the rule that gives what the processor gives for random outputs."""
    generator, size, queries = torch.Generator().manual_seed(0), (300, 500), 401
    logits = torch.randn(1, queries, 7, generator=generator)
    boxes = torch.rand(1, queries, 4, generator=generator)
    outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
    try:
        theirs = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[size])
    except (AttributeError, TypeError):  # It has no such method, or it needs other outputs.
        rules = []
    else:
        count = len(theirs[0]["scores"])
        rules = [QueryRule(True), QueryRule(False, None if count == queries else count)]
    for rule in rules:
        ours = rule(logits[0], boxes[0], size, with_candidates=False)
        pairs = [(ours[key], theirs[0][key]) for key in ("boxes", "scores", "labels")]
        if all(a.shape == b.shape and torch.allclose(a, b.to(a), atol=1e-4) for a, b in pairs):
            return rule
    raise InputError(
        f"The harness cannot reproduce how the processor of {title} reads detections, so its "
        "results would be wrong. Register a harness.ModelAdapter that returns them, with --plugin."
    )
