"""A conversion is checked against ONNX Runtime, which also finds its fastest way to batch."""

from collections.abc import Callable, Sequence

import onnx
import torch
from torch import Tensor

from harness import DatasetInfo, ModelError
from harness.models.onnx.conversion import Batching, Conversion
from harness.models.onnx.dequantising import is_quantised
from harness.models.onnx.graph import Proto, find_all
from harness.models.onnx.layout import Layout
from harness.models.onnx.runtime import Runtime
from harness.toolkit import resize

_BATCH_SIZES = (1, 2, 5)
"""The eight trial inputs are split like this, because a conversion may work for only one size."""

# The scores may differ from ONNX Runtime's by these shares of their size. We chose them to allow
# for each type's rounding. A tighter value would deny some sound files their gradients.
FLOAT32_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 0.03
_QUANTISED_TOLERANCE = 0.5


def trial_inputs(layout: Layout, dataset: DatasetInfo) -> Tensor:
    """Return two inputs each of fine noise, coarse noise, dark noise and noise in [−2, 2].

    The last range is that of normalised images, which a file that takes bytes cannot be given.
    """
    generator = torch.Generator().manual_seed(0)
    channels, size = layout.channels or dataset.shape[0], layout.size_for(dataset.shape)

    def noise(*grid: int) -> Tensor:
        return resize(torch.rand(2, channels, *grid, generator=generator), size)

    wide = noise(9, 9) if layout.dtype == torch.uint8 else 4 * noise(9, 9) - 2
    return layout.arrange(torch.cat([noise(*size), noise(4, 4), noise(14, 14) ** 4, wide]))


def check_conversion(
    conversion: Conversion,
    model: Proto,
    runtime: Runtime,
    inputs: Tensor,
    outputs: Sequence[str],
    batch_sizes: Sequence[int] = _BATCH_SIZES,
    parts_of: Callable[[Tensor], Sequence[Tensor]] = lambda scores: [scores],
) -> None:
    """Set the fastest batching that agrees and has a backward pass, or raise the last error.

    `parts_of` splits an output that holds values of different scales, such as boxes and scores.
    """
    quantised = is_quantised(model)
    tolerance = FLOAT32_TOLERANCE
    if quantised:
        tolerance = _QUANTISED_TOLERANCE
    elif any(tensor.data_type == tensor.FLOAT16 for tensor in find_all(model, onnx.TensorProto)):
        tolerance = _FLOAT16_TOLERANCE
    batches = inputs.split(list(batch_sizes))
    expected = [
        torch.cat([torch.from_numpy(part).float() for part in parts])
        for parts in zip(*(runtime(batch, outputs) for batch in batches), strict=True)
    ]

    def check(batching: Batching) -> None:
        conversion.batching = batching
        scores = [_forward_and_backward(conversion, batch) for batch in batches]
        for ours, theirs in zip(zip(*scores, strict=True), expected, strict=True):
            for our, their in zip(parts_of(torch.cat(ours)), parts_of(theirs), strict=True):
                error = _relative_error(our, their, quantised)
                if not error <= tolerance:  # This form of the test also catches NaN.
                    raise ModelError(f"its scores differ from ONNX Runtime's by {error:.1%}")

    try:
        check("mapped" if runtime.layout.batch else "whole")
    except Exception:
        check("looped")


@torch.enable_grad()
def _forward_and_backward(conversion: Conversion, batch: Tensor) -> list[Tensor]:
    batch = batch.clone().requires_grad_()
    outputs = conversion(batch)
    if not any(scores.requires_grad for scores in outputs):
        raise ModelError("its scores have no derivative")
    torch.autograd.grad(sum(scores.sum() for scores in outputs), batch)  # type: ignore[arg-type]
    return [scores.detach().float() for scores in outputs]


def _relative_error(ours: Tensor, theirs: Tensor, quantised: bool) -> float:
    finite = theirs.isfinite()  # A trial input may lie outside the range that the model can take.
    errors = (ours.view_as(theirs) - theirs).where(finite, 0)
    theirs = theirs.where(finite, 0)
    if not quantised:
        return float(errors.abs().max() / (theirs.abs().max() + 1e-9))
    # Quantisation moves every score, and moves those of a few images far, so we take the median.
    spread = theirs - theirs.mean(1, keepdim=True) if theirs.shape[1] > 1 else theirs
    return float(errors.norm(dim=1).median() / (spread.norm(dim=1).mean() + 1e-9))
