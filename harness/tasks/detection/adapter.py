"""The final adapter of an object detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.input_spec import InputSpec
from harness.tasks.detection.candidates import Detections, wants_candidates
from harness.tasks.detection.queries import QueryRule, rule_of_config
from harness.tasks.resizing import Placement
from harness.tasks.whole_images import WholeImageModel, config_of, network_of

_USUAL_THRESHOLD = 0.5
"""transformers' processors report an object from this score on, and torchvision has no default."""

_CONVENTION = (
    'Make it return a list with a dict for each image, of "boxes" (D×4 corners in pixels), '
    '"scores" and "labels", as torchvision\'s detectors do.'
)


class Detector(WholeImageModel):
    """It takes whole images, and returns a dict for each, with boxes in that image's pixels.

    The bare model may have the attributes `score_threshold`, `clips_boxes` and `query_rule`.
    """

    def __init__(self, bare: ModelAdapter, spec: InputSpec, details: str = "") -> None:
        own = getattr(network_of(bare), "score_threshold", _USUAL_THRESHOLD)
        threshold = float(getattr(bare, "score_threshold", own))
        self.query_rule: QueryRule | None = getattr(bare, "query_rule", None)
        super().__init__(bare, spec, f"{details} {threshold} {self.query_rule}")
        self.score_threshold = threshold
        # torchvision's detectors normalise their input in a module of this name.
        parts = (type(part).__name__ for part in bare.modules())
        self.knows_normalisation |= "GeneralizedRCNNTransform" in parts

    def input_forms(self, inputs: Tensor) -> list[Any]:
        batches = super().input_forms(inputs)
        return [*batches, *map(list, batches)]

    def forward(self, images: Tensor) -> Any:
        output, placement = self.run(images)
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if "logits" in fields and "pred_boxes" in fields:
            rule, extra = self._rule_for(fields["logits"].shape[-1]), wants_candidates(images)
            queries = zip(fields["logits"], fields["pred_boxes"], strict=True)
            output = [rule(logits, boxes, placement.canvas, extra) for logits, boxes in queries]
        elif isinstance(output, tuple) and len(output) == 2 and output[0] == {}:
            output = output[1]  # A scripted torchvision detector puts its empty losses first.
        if not isinstance(output, Sequence) or len(output) != len(images):
            raise InputError(f"The detector returned a {type(output).__name__}. {_CONVENTION}")
        return [self._in_image(_checked(found), placement, images) for found in output]

    def _rule_for(self, outputs: int) -> QueryRule:
        rule = rule_of_config(config_of(self.bare), outputs)
        if self.query_rule and self.query_rule.is_softmax != rule.is_softmax:
            raise InputError(
                "The detector's image processor is of another architecture, and would misread its "
                "scores. Save the model with the processor of its own class."
            )
        return self.query_rule or rule

    def _in_image(self, found: Detections, placement: Placement, images: Tensor) -> Detections:
        boxes, (height, width) = found["boxes"], images.shape[-2:]
        gains = [placement.size[1] / width, placement.size[0] / height]
        gains = [placement.gain] * 2 if placement.gain else gains
        offsets = boxes.new_tensor([placement.left, placement.top] * 2)
        boxes = (boxes - offsets) / boxes.new_tensor(gains * 2)
        if getattr(self.bare, "clips_boxes", False):
            boxes = boxes.clamp_min(0).minimum(boxes.new_tensor([width, height] * 2))
        return found | {"boxes": boxes}


def _checked(found: Any) -> Detections:
    """Return one image's detections in their usual types, without any masks or keypoints."""
    keys = ("boxes", "scores", "labels")
    if not (isinstance(found, Mapping) and all(isinstance(found.get(k), Tensor) for k in keys)):
        held = f" of {', '.join(map(str, found))}" if isinstance(found, Mapping) else ""
        raise InputError(
            f"The detector returned a {type(found).__name__}{held} for an image. {_CONVENTION}"
        )
    boxes, scores, labels = (found[key] for key in keys)
    boxes = boxes if boxes.numel() else boxes.reshape(0, 4)
    reported = found.get("reported", torch.ones_like(labels, dtype=torch.bool))
    rows = boxes.shape[:1]
    if boxes.shape[1:] != (4,) or any(part.shape != rows for part in (scores, labels, reported)):
        shapes = ", ".join(f"{key} of the shape {tuple(found[key].shape)}" for key in keys)
        raise InputError(f"The detector returned {shapes}. {_CONVENTION}")
    if ((scores < 0) | (scores > 1)).any():
        raise InputError("The detector's scores are not in [0, 1]. Make it return probabilities.")
    dtype = torch.promote_types(scores.dtype, torch.float32)
    return {
        "boxes": boxes.to(dtype),
        "scores": scores.to(dtype),
        "labels": labels.long(),
        "reported": reported.bool(),
    }
