"""A hub model's preprocessing is restated in our terms, and checked against the original.

The hub's own processor cannot be used, because attacks work after its crop and before its
normalisation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness import Framing, InputError
from harness.toolkit import frame

Processor = Callable[[Image.Image], Tensor]
"""A processor is a model's own function from a picture to its C×H×W input."""

_TRIAL_SIZES = ((301, 457), (431, 290), (256, 333), (375, 500))
"""We chose wide and tall pictures with odd and even sides, so that a crop one pixel off shows."""

_MAX_MEAN_ERROR = 1 / 255
"""Our preprocessing may differ from the processor's by one 8-bit level on average."""

# The report prints an origin, such as these two, after each part of the preprocessing.
ASSUMED = "assumed"
FROM_TIMM_FOLDER = "from its config.json"
"""timm saves the pretrained model's settings, whatever the training used, so they may be wrong."""

_PARTS = ("size", "mean", "std")


@dataclass(frozen=True)
class Preprocessing:
    """Frame the picture, put its channels in `order`, subtract `mean` and divide by `std`."""

    framing: Framing
    mean: Sequence[float]
    std: Sequence[float]
    order: Sequence[int]
    origins: Mapping[str, str] = field(
        default_factory=lambda: dict.fromkeys(_PARTS, "the model's own")
    )
    """This says where each part came from, such as the "size", the "mean" and the "std"."""

    def attributed_to(self, origin: str) -> "Preprocessing":
        return replace(self, origins=dict.fromkeys(self.origins, origin))

    def reframed(self, framing: Framing, origin: str) -> "Preprocessing":
        return replace(self, framing=framing, origins={**self.origins, "size": origin})


def matching_preprocessing(
    name: str, processor: Processor, framings: Iterable[Framing], channels: int
) -> Preprocessing:
    """Return a preprocessing that reproduces `processor`, with the first framing that does so."""
    mode = "L" if channels == 1 else "RGB"
    mean, std, order = colour_mapping(processor, mode)
    for framing in framings:
        candidate = Preprocessing(framing, mean, std, order)
        sizes = [framing.file_size] if framing.file_size else _TRIAL_SIZES
        if all(_agrees(candidate, processor, noise_picture(size, mode)) for size in sizes):
            return candidate
    raise InputError(
        f"The harness cannot reproduce the preprocessing of {name}, so its results would be "
        "wrong. Register a harness.ModelAdapter that does it in forward, with --plugin."
    )


def describe_normalisation(mean: Sequence[float], std: Sequence[float]) -> str:
    def format_values(values: Sequence[float]) -> str:
        texts = [f"{value + 0:.4g}" for value in values]  # Adding 0 turns −0 into 0.
        return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"

    return f"normalised with mean {format_values(mean)} and std {format_values(std)}"


def describe_framing(framing: Framing) -> str:
    words = ["alpha channel dropped"] if framing.drop_alpha else []
    if isinstance(framing.resize, int):
        words.append(f"shorter side resized to {framing.resize}")
    else:
        how = {"stretch": "to", "inside": "to fit inside", "cover": "to cover"}[framing.fit]
        words.append("resized {} {}×{}".format(how, *framing.resize))
    words.append(framing.interpolation)
    if framing.resize != framing.size or framing.fit != "stretch":
        words.append("centre {}×{} taken".format(*framing.size))
    return ", ".join(words)


def timm_framing(config: Mapping[str, Any]) -> Framing:
    """Translate timm's data config, as its evaluation transform reads it."""
    _, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    squashed = Framing((height, width), scaled, config["interpolation"])
    if config["crop_mode"] == "squash":
        return squashed
    if config["crop_mode"] == "border":
        return replace(squashed, fit="inside", fill=tuple(round(255 * v) for v in config["mean"]))
    if height == width:
        return replace(squashed, resize=scaled[0])
    return replace(squashed, fit="cover")


def hugging_face_framings(
    config: Mapping[str, Any], processor: Processor, data_size: tuple[int, int], channels: int
) -> Iterator[Framing]:
    """Yield the framings that a processor's config may mean, as each class reads it differently."""
    if "data_config" in config:
        yield timm_framing(config["data_config"])
    height, width = processor(noise_picture(data_size, "L" if channels == 1 else "RGB")).shape[1:]
    method = Image.Resampling(int(config.get("resample", 2))).name.lower()
    squashed = Framing((height, width), (height, width), method, round_down=True)
    size = config.get("size") or {}
    if size.get("height"):
        yield replace(squashed, resize=(size["height"], size["width"]))
    if edge := size.get("shortest_edge") or size.get("height"):
        # ConvNeXt's processor enlarges by its crop_pct before it crops, and LeViT's by 256/224.
        enlarged = edge / (config.get("crop_pct") or 1), 256 / 224 * edge
        yield from (replace(squashed, resize=int(side)) for side in (edge, *enlarged))
    yield squashed
    # Some processors' output size follows the picture's, so all pictures must have one size.
    yield replace(squashed, file_size=data_size)


def colour_mapping(processor: Processor, mode: str) -> tuple[list[float], list[float], list[int]]:
    """Measure the processor's mean, std and channel order on pictures of a single colour.

    A processor's settings do not reveal that it uses BGR, or that it divides twice.
    """

    def response(colour: str) -> Tensor:
        values = processor(Image.new(mode, (256, 256), colour)).double()
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black = response("black")
    std = 1 / (response("white") - black)
    primaries = torch.stack([response(colour) for colour in ("red", "lime", "blue")])
    order = ((primaries - black) * std).argmax(0).tolist() if mode == "RGB" else [0] * len(std)
    # Rounding recovers the published constants from their float32 results.
    return (-black * std).round(decimals=8).tolist(), std.round(decimals=8).tolist(), order


def _agrees(candidate: Preprocessing, processor: Processor, picture: Image.Image) -> bool:
    framed = np.atleast_3d(np.array(frame(picture, candidate.framing), np.float32)) / 255
    ours = torch.from_numpy(framed).permute(2, 0, 1)[list(candidate.order)]
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (candidate.mean, candidate.std))
    theirs = processor(picture) * std + mean
    return ours.shape == theirs.shape and bool((ours - theirs).abs().mean() < _MAX_MEAN_ERROR)


def noise_picture(size: tuple[int, int], mode: str) -> Image.Image:
    """Return a picture with noise at two scales, so that some noise survives any downscaling."""
    generator = np.random.default_rng(0)
    grids = (generator.integers(0, 256, (side, side, 3), np.uint8) for side in (23, 149))
    coarse, fine = (Image.fromarray(g).resize(size[::-1], Image.Resampling.NEAREST) for g in grids)
    return Image.blend(coarse, fine, 0.5).convert(mode)
