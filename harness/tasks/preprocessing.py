"""The steps from a whole image to a network's input, and how an `InputSpec` overrules them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from harness.core.errors import InputError
from harness.core.info import Framing
from harness.core.input_spec import FROM_TRANSFORM, InputSpec
from harness.models.hubs.preprocessing import describe_normalisation
from harness.tasks.resizing import INTERPOLATIONS, Sizing, Stretch

OWN = "the model's own"

_NO_CROP = "would crop the images, and so cut their masks or boxes."


@dataclass(frozen=True)
class Steps:
    """Resize, normalise, pad and order the channels. The defaults leave an image as it is."""

    sizing: Sizing = field(default_factory=Sizing)
    interpolation: str = "bilinear"
    antialias: bool = True
    mean: tuple[float, ...] = (0.0,)
    """The mean is in RGB order whatever `is_bgr` says, and so is `std`."""
    std: tuple[float, ...] = (1.0,)
    is_bgr: bool = False
    channels: int | None = None
    """The number of channels that the network takes, if that is known."""
    fill: float | None = None
    """The grey of the padding in [0, 1]. Without it, the padding is 0 after normalisation."""
    is_size_fixed: bool = False
    """Whether the network takes no other size, as most exported files do."""
    origins: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The origins of the "size" and of the "normalisation". An unknown one has no entry."""

    def attributed_to(self, origin: str) -> "Steps":
        return replace(self, origins=dict.fromkeys(("size", "normalisation"), origin))

    def overruled_by(self, spec: InputSpec) -> "Steps":
        steps = self._resized_by(spec)
        if steps.interpolation not in INTERPOLATIONS:
            raise InputError(
                f"Resizing with {steps.interpolation} has no gradient here. Choose from "
                f"{', '.join(INTERPOLATIONS)}, as in --resize stretch,bicubic."
            )
        origins = dict(steps.origins)
        if spec.normalises:
            origins["normalisation"] = origin_of(spec, "mean", "std")
        mean, std = spec.mean or self.mean, spec.std or self.std
        if not {len(mean), len(std)} <= {1, self.channels or 3}:
            raise InputError(
                f"--mean and --std have {len(mean)} and {len(std)} values. Give one value each, "
                "or one for each channel that the model takes."
            )
        is_bgr = spec.channel_order == "bgr" if spec.channel_order else self.is_bgr
        return replace(steps, mean=mean, std=std, is_bgr=is_bgr, origins=origins)

    def describe(self) -> list[str]:
        """Return the report's words for each step that changes the image."""
        words = []
        if resized := self.sizing.describe():
            words.append(f"{resized}, {self.interpolation} ({self.origins.get('size', OWN)})")
        if self.is_bgr:
            words.append("channels in the order BGR")
        if origin := self.origins.get("normalisation"):
            is_plain = set(self.mean) == {0} and set(self.std) == {1}
            how = "not normalised" if is_plain else describe_normalisation(self.mean, self.std)
            words.append(f"{how} ({origin})")
        return words

    def _resized_by(self, spec: InputSpec) -> "Steps":
        if spec.crop_share is not None and not spec.framing:
            raise InputError(f"--resize crop {_NO_CROP} Leave it out, or give --resize stretch.")
        side = None if self.is_size_fixed else spec.image_size
        origin = origin_of(spec, "image_size", "resize")
        interpolation = spec.interpolation if "," in (spec.resize or "") else self.interpolation
        if spec.framing:
            sizing, interpolation = sizing_of(spec.framing), spec.framing.interpolation
            origin = FROM_TRANSFORM
            if self.is_size_fixed and sizing != self._stretched(None):
                raise InputError(
                    f"transform= gives another size than the model's file takes "
                    f"({self.sizing.describe()}). Leave its resize out."
                )
        elif spec.resize:
            sizing = self._stretched(side)
        elif side:
            sizing = self.sizing.with_side(side)
        else:
            return self
        origins = {**self.origins, "size": origin}
        return replace(self, sizing=sizing, interpolation=interpolation, origins=origins)

    def _stretched(self, side: int | None) -> Sizing:
        if not side and isinstance(self.sizing, Stretch):
            return self.sizing
        if self.is_size_fixed:
            return Stretch(self.sizing.place((1, 1)).canvas)
        if not (side := side or self.sizing.own_side):
            raise InputError("--resize stretch needs a size for this model. Give --image-size too.")
        return Stretch((side, side))


def origin_of(spec: InputSpec, *parts: str) -> str:
    return " and ".join(dict.fromkeys(spec.origin(part) for part in parts if part in spec.parts))


def sizing_of(framing: Framing) -> Sizing:
    """Return the rule of a framing that only resizes, and refuse any other."""
    if framing.resize == framing.size and framing.fit == "stretch":
        return Stretch(framing.size)
    raise InputError(
        f"The model's transform or framing {_NO_CROP} Resize to a height and a width with no "
        "crop, or give --image-size in its place."
    )
