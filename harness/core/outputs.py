"""Reading class scores out of whatever a model returns."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from harness.core.errors import ModelError

OutputKind = Literal["logits", "probabilities", "log-probabilities"]


def raw_scores(output: Any, count: int) -> Tensor:
    """The N×K tensor in a tensor, a tuple, a dict or an object with `.logits`."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        named = [output[key] for key in ("logits", "out", "output", "scores") if key in output]
        if named or len(output) == 1:
            output = (named or list(output.values()))[0]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise ModelError(
            f"forward returned {found}, not class scores. Return a float tensor of N × classes, "
            "first in a tuple, or under the key or attribute 'logits'."
        )
    # A model that squeezes its output drops the batch axis of a single image.
    squeezed = count == 1 and output.ndim < 2
    if not squeezed and (output.shape[:1] != (count,) or output.shape[2:].numel() != 1):
        raise ModelError(
            f"forward returned the shape {tuple(output.shape)} for {count} images. "
            "Return N × classes."
        )
    scores = output.reshape(count, -1)
    return scores if scores.dtype == torch.float64 else scores.float()


def output_kind(scores: Tensor) -> OutputKind:
    """What these scores look like."""
    scores = scores[~scores.isnan().any(1)]
    if len(scores) and scores.shape[1] > 1:
        if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 5e-3:
            return "probabilities"
        if scores.logsumexp(1).abs().max() < 5e-3:
            return "log-probabilities"
    # One column that is never negative would always mean class 1 if it were a logit.
    elif len(scores) and scores.min() >= 0 and scores.max() <= 1:
        return "probabilities"
    return "logits"


def as_logits(output: Any, count: int, kind: OutputKind = "logits") -> Tensor:
    """Logits, N × classes. One score for each image stands for two classes."""
    scores = raw_scores(output, count)
    if kind == "probabilities":
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores, scores], 1)
        return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    if scores.shape[1] == 1:
        return torch.cat([torch.zeros_like(scores), scores], 1)
    return scores.clamp_min(-1e30)  # the logarithm of a probability of exactly 0
