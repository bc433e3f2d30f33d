"""Plain descriptions of data, of models and of training, importable without torch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from harness.core.errors import InputError, suggest
from harness.core.task_names import CLASSIFICATION

Access = Literal["gradients", "scores", "labels"]
ACCESS: tuple[Access, ...] = get_args(Access)
"""The levels of access to a model. Each includes those that follow it."""
Schedule = Literal["one-cycle", "constant"]
ShiftFill = Literal["edge", "black"]


@dataclass(frozen=True)
class DatasetInfo:
    """What a model's factory, or a threat model, is told about the data."""

    name: str
    """The name of the data set in the run."""
    shape: tuple[int, int, int]
    """The channels, the height and the width of one image, or the largest if the sizes vary."""
    classes: int
    """The number of classes."""
    mean: tuple[float, ...]
    """The mean of each channel, in pixel units, where an image spans 0 to 1."""
    std: tuple[float, ...]
    """The standard deviation of each channel, in pixel units."""
    class_names: tuple[str, ...] = ()
    """The name of each class, in the order of the labels. The tuple is empty if none are known."""
    task: str = CLASSIFICATION
    """What the data is for: "classification", "multi-label", "segmentation" or "detection"."""


@dataclass(frozen=True)
class Framing:
    """How an image file becomes a model's input: it is resized, and then its centre is cropped.

    The usual ImageNet preprocessing is `Framing(size=(224, 224), resize=256)`.
    """

    size: tuple[int, int]
    """The height and the width of the crop, which is what the model gets."""
    resize: int | tuple[int, int]
    """The length of the shorter side after resizing, or else a height and a width."""
    interpolation: str = "bilinear"
    """The name of one of Pillow's resampling filters, such as "bilinear" or "bicubic"."""
    round_down: bool = False
    """Whether the crop's offset is rounded down (Hugging Face), and not to even (torchvision)."""
    fit: Literal["stretch", "inside", "cover"] = "stretch"
    """For a `resize` of (H, W), whether the image is stretched to it, fits inside or covers it."""
    fill: tuple[int, ...] = (0,)
    """The colour, in 0–255, of the border around an image that ends up smaller than `size`."""
    file_size: tuple[int, int] | None = None
    """The only (H, W) of file for which the framing is right, if any. Other files are refused."""
    drop_alpha: bool = False
    """Whether to drop the alpha channel, as `convert("RGB")` does, and not composite on white."""


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What a model declares about itself, for plans and reports."""

    offers: Access = "gradients"
    """The most that an attacker can get from the model: "gradients", "scores" or "labels"."""
    stand_in: bool = False
    """Whether the gradients come from another model, such as a quantised model's float model."""
    preprocessing: str = ""
    """What is done to an image before the network sees it, in words for the report."""
    notes: tuple[str, ...] = ()
    """The choices that were made in loading the model. The report prints each after its name."""

    def __post_init__(self) -> None:
        if self.offers not in ACCESS:
            raise InputError(
                f"A model cannot offer {self.offers!r}. {suggest(self.offers, ACCESS)}"
            )

    def lacks(self, needs: Collection[str] | None) -> str | None:
        """Return the first of an attack's needs that this model cannot meet, or None."""
        unavailable = ACCESS[: ACCESS.index(self.offers)]
        return next((need for need in unavailable if need in (needs or ())), None)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train a model: with AdamW, and optionally with augmentation and PGD training."""

    epochs: int = 10
    """The number of passes over the training set."""
    batch_size: int = 128
    """The number of images in each update."""
    learning_rate: float = 3e-3
    """The learning rate at the peak of the schedule."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay."""
    shift: int = 0
    """The most pixels by which each training image is shifted at random."""
    flip: bool = False
    """Whether to mirror half of the training images, left to right."""
    plain_epochs: int = 0
    """The number of final epochs in which the images are neither shifted nor mirrored."""
    adversarial_eps: float = 0.0
    """The ℓ∞ budget of PGD training, in pixel units. 0 trains on clean images."""
    bfloat16: bool = False
    """Whether to train under autocast where the hardware has bfloat16. Evaluation never does."""
    min_steps: int = 0
    """The fewest updates. Epochs are added until a small data set gets this many."""
    schedule: Schedule = "one-cycle"
    """The schedule of the learning rate: "one-cycle" or "constant"."""
    betas: tuple[float, float] = (0.9, 0.99)
    """The decay rates of AdamW's two running means."""
    shift_fill: ShiftFill = "edge"
    """What fills the gap that a shift leaves: the image's "edge", or "black"."""

    def __post_init__(self) -> None:
        for name, kind in (("schedule", Schedule), ("shift_fill", ShiftFill)):
            value, known = getattr(self, name), get_args(kind)
            if value not in known:
                raise InputError(f"The recipe's {name} is {value!r}. {suggest(str(value), known)}")
        match self.betas:
            case (float() | int() as a, float() | int() as b) if 0 <= a < 1 and 0 <= b < 1:
                object.__setattr__(self, "betas", (float(a), float(b)))  # torch refuses an int.
            case _:
                raise InputError(
                    f"The recipe's betas are {self.betas!r}. Give two numbers from 0 to below 1."
                )
