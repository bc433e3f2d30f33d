"""The rules by which a model resizes a whole image, and a resize that gradients pass through."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

Size = tuple[int, int]
"""A height and a width, in pixels."""

INTERPOLATIONS = {"bilinear": "bilinear", "bicubic": "bicubic", "nearest": "nearest-exact"}
"""torch has these counterparts of Pillow's filters."""


@dataclass(frozen=True)
class Placement:
    """Where an image lies in the network's input. The rest of that input is padding."""

    size: Size
    """The size of the image after resizing."""
    canvas: Size
    """The size of the network's input."""
    top: int = 0
    left: int = 0
    gain: float | None = None
    """The scale before the size was rounded, if the model's library maps boxes back with that."""

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """The padding at the left, the right, the top and the bottom, as torch's `pad` takes it."""
        rows, columns = self.canvas[0] - self.size[0], self.canvas[1] - self.size[1]
        return self.left, columns - self.left, self.top, rows - self.top


class Sizing:
    """A rule for the size of the network's input. This base rule leaves an image as it is."""

    @property
    def own_side(self) -> int | None:
        """The shorter side that the rule aims for, if it has one."""
        return None

    def place(self, size: Size) -> Placement:
        return Placement(size, size)

    def with_side(self, side: int) -> "Sizing":
        """Return the rule that `--image-size` makes of this one."""
        return ShorterSide(side)

    def describe(self) -> str:
        return ""

    def __repr__(self) -> str:
        return "Sizing()"


@dataclass(frozen=True)
class ShorterSide(Sizing):
    """The aspect ratio is kept, and the longer side is rounded down as torchvision does."""

    side: int
    multiple: int = 1
    """The longer side is then rounded to the nearest multiple of this."""

    @property
    def own_side(self) -> int:
        return self.side

    def place(self, size: Size) -> Placement:
        longer = round(self.side * max(size) // min(size) / self.multiple) * self.multiple
        resized = (self.side, longer) if size[0] <= size[1] else (longer, self.side)
        return Placement(resized, resized)

    def describe(self) -> str:
        longer = f" and the longer to a multiple of {self.multiple}" if self.multiple > 1 else ""
        return f"shorter side resized to {self.side}{longer}"


@dataclass(frozen=True)
class Stretch(Sizing):
    size: tuple[int | None, int | None]
    """A side of None stays as it is."""

    @property
    def own_side(self) -> int | None:
        return min(filter(None, self.size), default=None)

    def place(self, size: Size) -> Placement:
        resized = self.size[0] or size[0], self.size[1] or size[1]
        return Placement(resized, resized)

    def describe(self) -> str:
        return "resized to {}×{}".format(*(side or "?" for side in self.size))


@dataclass(frozen=True)
class Letterbox(Sizing):
    """The image is scaled to fit the canvas and centred on it, as YOLO does."""

    canvas: Size

    @property
    def own_side(self) -> int:
        return min(self.canvas)

    def place(self, size: Size) -> Placement:
        gain = min(self.canvas[0] / size[0], self.canvas[1] / size[1])
        height, width = (max(1, round(side * gain)) for side in size)
        top, left = (self.canvas[0] - height) // 2, (self.canvas[1] - width) // 2
        return Placement((height, width), self.canvas, top, left, gain)

    def with_side(self, side: int) -> Sizing:
        return Letterbox((side, side))

    def describe(self) -> str:
        return "letterboxed to {}×{}".format(*self.canvas)


def resize_as_bytes(images: Tensor, size: Size, interpolation: str, antialias: bool) -> Tensor:
    """Resize as a library resizes 8-bit pictures, rounding included, but keep the gradient.

    The nearest 8-bit picture is resized in integers, and the remainder in floats.
    """
    if tuple(images.shape[-2:]) == size:
        return images

    def resized(values: Tensor) -> Tensor:
        smooths = antialias and interpolation != "nearest"
        return interpolate(values, size, mode=INTERPOLATIONS[interpolation], antialias=smooths)

    levels = (images.detach() * 255).round().clamp(0, 255)
    # Only the CPU resizes integers, and that is also where the libraries do it.
    whole = resized(levels.to("cpu", torch.uint8)).to(images.device)
    return whole.to(images.dtype) / 255 + resized(images - levels / 255)
