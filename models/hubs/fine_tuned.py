"""A hub's architecture can take a user's checkpoint, whose input size must then be worked out."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from harness import Framing, InputError
from harness.models.hubs.preprocessing import ASSUMED, Preprocessing


class CheckpointTensors(dict[str, Tensor]):
    """This mapping holds a checkpoint's weights for one network."""

    side: int | None = None
    """This is the image side that the checkpoint declares. Some networks must be built for it."""


@dataclass(frozen=True)
class HubSettings:
    """These settings of a run affect how a hub's model is built."""

    tensors_for: Callable[[nn.Module], CheckpointTensors] | None = None
    """Under `--weights`, this function returns the checkpoint's tensors for a given network."""
    side: int | None = None
    """This is the value of `--image-size`."""
    folder: Path | None = None
    """This is the local folder that holds the model, if the model is not taken from the hub."""
    prompts: tuple[str, ...] = ()
    """These are the values of `--prompt`, which only a zero-shot model reads."""
    class_names: tuple[str, ...] | None = None
    """These are the names in `--classes`, from which a zero-shot model makes its outputs."""


def side_of_positions(
    saved: Tensor | None, built: Tensor, grid: Sequence[int], side: int
) -> int | None:
    """Return the image side that a transformer's saved position embedding is for.

    `built` is the embedding of a network that cuts images of `side` into `grid` patches.
    """
    if saved is None or saved.ndim != built.ndim or grid[0] != grid[1]:
        return None
    # A class token is an example of a position that is not a patch.
    extra_tokens = math.prod(built.shape[:-1]) - math.prod(grid)
    patches = math.prod(saved.shape[:-1]) - extra_tokens
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        return None
    return side if patches == math.prod(grid) else math.isqrt(patches) * (side // grid[0])


def require_side(name: str, saved: int | None, given: int | None) -> None:
    """Refuse an `--image-size` that contradicts the saved position embedding."""
    if saved and given and saved != given:
        fix = f"Give --image-size {saved}, or leave it out."
        if name.startswith("timm:"):
            fix += f" If it was built to take any size, name it {name},dynamic_img_size=true."
        raise InputError(
            f"The position embedding of {name} is for images of {saved}×{saved}. {fix}"
        )


def assumed_preprocessing(
    usual: Preprocessing, side: int | None, channels: int | None, saved_side: int | None = None
) -> Preprocessing:
    """Adapt an architecture's preprocessing to a checkpoint, which does not record its own.

    Args:
        usual: The preprocessing of the hub's pretrained model.
        side: The value of `--image-size`.
        channels: The checkpoint's number of input channels, if it is not the architecture's.
        saved_side: The image side that the checkpoint's position embedding is for.
    """
    assumed = usual.attributed_to(ASSUMED)
    if channels:
        mean, std = ([statistics.mean(values)] * channels for values in (usual.mean, usual.std))
        assumed = replace(assumed, mean=mean, std=std, order=range(channels))
    if saved_side:
        # The resize is scaled along with the crop, so that the crop keeps its share of the image.
        resize = usual.framing.resize
        before_crop = resize if isinstance(resize, int) else resize[0]
        scaled = before_crop * saved_side // usual.framing.size[0]
        resize = scaled if isinstance(resize, int) else (scaled, scaled)
        framing = replace(usual.framing, size=(saved_side, saved_side), resize=resize)
        assumed = assumed.reframed(framing, "the checkpoint's size")
    return apply_image_size(assumed, side)


def apply_image_size(preprocessing: Preprocessing, side: int | None) -> Preprocessing:
    """Frame image files as for an export of the same model, so that the two can be compared."""
    if not side:
        return preprocessing
    return preprocessing.reframed(Framing((side, side), side), "--image-size")
