"""The final adapter of a segmenter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from harness.core.errors import InputError
from harness.models.declarations import DETECTION, EMBEDDING, unsupported_task
from harness.tasks.resizing import Placement, Size
from harness.tasks.whole_images import WholeImageModel, config_of

SCORE_NAMES = ("out", "logits")
"""torchvision and transformers give these names to a segmenter's main output."""

MASK_SIZES = {"mask2former": (384, 384), "maskformer": None}
"""The processor of each model type resizes its masks to this size before it combines them."""

INTEGER_MASK = "returns a mask of integers, and attacks need scores. Leave its argmax out."

_CONVENTION = "Make it return N × classes × H × W scores."


class Segmenter(WholeImageModel):
    """It takes whole images, and returns N × classes × H × W scores at their size."""

    def forward(self, images: Tensor) -> Tensor:
        output, placement = self.run(images)
        size = images.shape[2], images.shape[3]
        if isinstance(output, Mapping) and "masks_queries_logits" in output:
            scores = _at_image_size(self._combined_masks(output), placement, size)
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        scores = _checked(_scores_in(output, self.bare._logits_path), len(images), placement.canvas)
        return _at_image_size(scores, placement, size)

    def _combined_masks(self, output: Mapping[str, Tensor]) -> Tensor:
        """Weight each query's mask by its class probabilities, as MaskFormer does."""
        kind = getattr(config_of(self.bare), "model_type", "")
        if kind not in MASK_SIZES:
            raise InputError(
                "The segmenter returns a mask for each query, and only those of MaskFormer and "
                f"Mask2Former can be combined. {_CONVENTION}"
            )
        masks = output["masks_queries_logits"]
        if size := MASK_SIZES[kind]:
            masks = interpolate(masks, size, mode="bilinear")
        classes = output["class_queries_logits"].softmax(-1)[..., :-1]
        return torch.einsum("nqc,nqhw->nchw", classes, masks.sigmoid())


def _scores_in(output: Any, path: str | None) -> Any:
    """Return the output at the path that `--logits` gives, or else the main one."""
    for step in path.split(".") if path else ():
        try:
            if isinstance(output, Mapping):
                output = output[step]
            else:
                output = output[int(step)] if step.isdecimal() else getattr(output, step)
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"The segmenter has no output {path}. Check --logits.") from error
    if isinstance(output, list | tuple) and output:
        return _scores_in(output[0], None)
    if not isinstance(output, Mapping):
        return getattr(output, "logits", output)
    if "boxes" in output or "pred_boxes" in output:
        raise unsupported_task("It", DETECTION)
    if name := next((name for name in SCORE_NAMES if name in output), None):
        return output[name]
    if "last_hidden_state" in output:
        raise unsupported_task("It", EMBEDDING)
    if len(output) != 1:
        names = ", ".join(map(str, output))
        raise InputError(f"The segmenter returns {names}. Choose its scores with --logits.")
    return next(iter(output.values()))


def _checked(scores: Any, count: int, canvas: Size) -> Tensor:
    if not isinstance(scores, Tensor):
        raise InputError(f"The segmenter returned a {type(scores).__name__}. {_CONVENTION}")
    if not scores.is_floating_point():
        raise InputError(f"The segmenter {INTEGER_MASK}")
    shape = tuple(scores.shape)
    if shape == (count, *canvas):  # A binary segmenter may have squeezed its one channel.
        return scores[:, None]
    has_classes_last = shape[1:3] == canvas != shape[2:]
    if len(shape) != 4 or shape[0] != count or has_classes_last or shape[2:] == (1, 1) != canvas:
        raise InputError(
            f"The model returned the shape {shape} for {count} images of {canvas[0]}×{canvas[1]}, "
            f"which is not a segmenter's. {_CONVENTION}"
        )
    return scores


def _at_image_size(scores: Tensor, placement: Placement, size: Size) -> Tensor:
    if any(placement.padding):
        # The padding need not end between two cells of a coarse output.
        scores = interpolate(scores, placement.canvas, mode="bilinear")
        scores = scores.narrow(2, placement.top, placement.size[0])
        scores = scores.narrow(3, placement.left, placement.size[1])
    return scores if scores.shape[2:] == size else interpolate(scores, size, mode="bilinear")
