"""A transformers image processor is restated with gradients, and checked against the original."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.core.errors import InputError
from harness.models.hubs.preprocessing import colour_mapping, noise_picture
from harness.tasks.preprocessing import OWN, Steps
from harness.tasks.resizing import INTERPOLATIONS, Placement, ShorterSide, Size, Sizing
from harness.tasks.whole_images import prepare

_TRIAL_SIZES = ((301, 457), (431, 290), (700, 1900))
"""We chose a wide picture, a tall one, and one that is shrunk and meets any cap on its width."""

_MAX_MEAN_ERROR = 0.5 / 255
"""Two implementations of one 8-bit resize differ by less than this, as they only round apart."""

_USUAL_STRIDE = 32
"""Networks that were trained at one size often need sides that their last stride divides."""


class ProcessorSizing(Sizing):
    """The processor is asked for each size, because every class rounds in its own way."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self._placements: dict[Size, Placement] = {}

    @property
    def own_side(self) -> int | None:
        return min(_lengths(self.processor.size).values(), default=None)

    def place(self, size: Size) -> Placement:
        if size not in self._placements:
            inputs = self.processor(Image.new("RGB", size[::-1]), return_tensors="pt")
            canvas = inside = tuple(inputs["pixel_values"].shape[-2:])
            if (mask := inputs.get("pixel_mask")) is not None:
                inside = int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
            self._placements[size] = Placement(inside, canvas)
        return self._placements[size]

    def with_side(self, side: int) -> Sizing:
        if "height" in _lengths(self.processor.size) or not self.processor.do_resize:
            return ShorterSide(side, 1 if side % _USUAL_STRIDE else _USUAL_STRIDE)
        own, processor = self.own_side or side, copy.copy(self.processor)
        for name in ("size", "pad_size"):
            if lengths := _lengths(getattr(processor, name, None)):
                scaled = {key: round(length * side / own) for key, length in lengths.items()}
                setattr(processor, name, type(getattr(processor, name))(**scaled))
        return ProcessorSizing(processor)

    def describe(self) -> str:
        size = _lengths(self.processor.size)
        if not self.processor.do_resize:
            words = "kept at its size"
        elif "shortest_edge" in size:
            words = f"shorter side resized to {size['shortest_edge']}"
            if "longest_edge" in size:
                words += f" with the longer at most {size['longest_edge']}"
        elif "max_height" in size:
            words = "resized to fit inside {max_height}×{max_width}".format(**size)
        else:
            about = "about " if getattr(self.processor, "keep_aspect_ratio", False) else ""
            words = f"resized to {about}{'×'.join(map(str, size.values()))}"
        if any((placement := self.place(_TRIAL_SIZES[0])).padding):
            words += ", padded to {}×{}".format(*placement.canvas)
        return words

    def __repr__(self) -> str:
        return str(self.processor.to_json_string())


def restate(processor: Any, title: str) -> tuple[Steps, tuple[str, ...]]:
    """Return steps that reproduce the processor, and a note if its crop had to be left out."""
    notes: tuple[str, ...] = ()
    if getattr(processor, "do_center_crop", False):
        processor.do_center_crop = False
        if "shortest_edge" not in _lengths(processor.size):
            processor.size = processor.crop_size
        notes = ("sees whole images, as its processor's centre crop would cut the truth.",)

    def process(picture: Image.Image) -> Tensor:
        values: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0]
        return values

    mean, std, order = colour_mapping(process, "RGB")
    if is_bgr := order == [2, 1, 0]:
        mean, std = mean[::-1], std[::-1]
    sizing = ProcessorSizing(processor)
    steps = Steps(sizing, mean=tuple(mean), std=tuple(std), is_bgr=is_bgr, channels=3)
    pictures = [noise_picture(size, "RGB") for size in _TRIAL_SIZES]
    for interpolation in INTERPOLATIONS:
        for antialias in (True, False):
            candidate = replace(steps, interpolation=interpolation, antialias=antialias)
            if all(_agrees(candidate, picture, process(picture)) for picture in pictures):
                return candidate.attributed_to(OWN), notes
    raise InputError(
        f"The harness cannot reproduce the preprocessing of {title}, so its results would be "
        "wrong. Register a harness.ModelAdapter that does it in forward, with --plugin."
    )


def _agrees(steps: Steps, picture: Image.Image, theirs: Tensor) -> bool:
    images = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (steps.mean, steps.std))
    ours = prepare(images, steps, mean, std)[0][0]
    return ours.shape == theirs.shape and bool(
        ((ours - theirs) * std).abs().mean() < _MAX_MEAN_ERROR
    )


def _lengths(size: Any) -> dict[str, int]:
    """Return the entries of a processor's size that are set."""
    return {key: length for key, length in dict(size or {}).items() if length}
