"""Converting the torchvision evaluation transform of `transform=` into an input spec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from harness.core.errors import InputError, describe
from harness.core.info import Framing
from harness.core.input_spec import FROM_TRANSFORM, InputSpec
from harness.data.formats.pytorch import randomness
from harness.models.hubs.preprocessing import matching_preprocessing

_TEST_SIZES = ((300, 400), (500, 350))
"""Two arbitrary sizes, one wide and one tall, which show how a transform resizes and crops."""


def spec_from_transform(transform: Any) -> InputSpec:
    """Measure the transform's steps on test pictures, and refuse a transform that does more."""

    def process(picture: Image.Image) -> Tensor:
        return torch.as_tensor(transform(picture.convert("RGB")))

    generators = randomness.generators_of(transform)
    before = randomness.state_hash(generators)
    try:
        shapes = [process(Image.new("RGB", size[::-1])).shape for size in _TEST_SIZES]
        channels = shapes[0][0]
        sizes = [(shape[1], shape[2]) for shape in shapes]
    except Exception as error:
        raise InputError(
            f"transform= failed on a picture ({describe(error)[:200]}). Give one that turns a PIL "
            "image into a C×H×W tensor, as a torchvision Compose with ToTensor does."
        ) from error
    # A step with a small probability seldom changes a picture, but it always draws a number.
    if randomness.state_hash(generators) != before and not randomness.is_switched_off(transform):
        raise InputError(
            "transform= cannot be used, because it is random, as a training transform is. Give "
            "the evaluation transform, without steps such as RandomHorizontalFlip."
        )
    keeps_size = tuple(sizes) == _TEST_SIZES
    framings = [Framing(sizes[0], sizes[0], file_size=sizes[0])] if keeps_size else []
    try:
        steps = matching_preprocessing(
            "transform=", process, framings or _framings(transform, sizes[0]), channels
        )
    except InputError as error:
        raise InputError(
            "transform= has a geometry other than Resize((H, W)), or Resize with CenterCrop; or it "
            "has a step that is no normalisation; or it is random. Write it in one of those forms, "
            "and move any other step into the model."
        ) from error
    by_colour = sorted(range(channels), key=lambda channel: steps.order[channel])
    spec = InputSpec(
        mean=_one_if_equal([steps.mean[channel] for channel in by_colour]),
        std=_one_if_equal([steps.std[channel] for channel in by_colour]),
        channel_order="bgr" if list(steps.order) == [2, 1, 0] else "rgb",
    )
    return (spec if keeps_size else _add_framing(spec, steps.framing)).marked(FROM_TRANSFORM)


def _one_if_equal(values: Sequence[float]) -> tuple[float, ...]:
    """Round off the noise of float32, and merge equal values into one, which suits grey too."""
    rounded = tuple(float(f"{round(value, 8):.6g}") + 0 for value in values)
    return rounded[:1] if len(set(rounded)) == 1 else rounded


def _add_framing(spec: InputSpec, framing: Framing) -> InputSpec:
    """Add the framing to the spec, and the nearest options, which the run's config stores."""
    height, width = framing.size
    whole = framing.resize if isinstance(framing.resize, int) else framing.resize[0]
    resize = "stretch" if framing.resize == framing.size else f"crop:{min(height / whole, 1):.4g}"
    if framing.interpolation != "bilinear":
        resize += f",{framing.interpolation}"
    side = height if height == width else None
    return replace(spec, image_size=side, resize=resize, framing=framing)


def _framings(transform: Any, size: tuple[int, int]) -> Iterator[Framing]:
    """Yield a framing for each `Resize` step, or for a preset such as `weights.transforms()`."""
    for step in getattr(transform, "transforms", [transform]):
        resize = getattr(step, "resize_size", None) or getattr(step, "size", None)
        if resize and (method := getattr(step, "interpolation", None)) is not None:
            sides = [resize] if isinstance(resize, int) else list(resize)
            whole = sides[0] if len(sides) == 1 else (sides[0], sides[1])
            yield Framing(size, whole, str(getattr(method, "value", method)))
