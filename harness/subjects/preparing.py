"""Applying a run's preprocessing options to one model, and saying what it is fed."""

from dataclasses import dataclass, replace

from harness.core.adapter import ModelAdapter, Normalize
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.models.preprocessing import framing_in_words, normalisation_in_words
from harness.models.pretrained import Pretrained
from harness.subjects.preprocessed import Preprocessed


@dataclass(frozen=True)
class Preparation:
    """What `--mean`, `--std` and `--image-size` say for one model."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    side: int | None = None

    @property
    def normalises(self) -> bool:
        return bool(self.mean or self.std)

    def contradicts(self, adapter: ModelAdapter) -> bool:
        """Whether the model fixes another size."""
        return bool(self.side and adapter.framing and adapter.framing.size != (self.side,) * 2)

    def scaled(self, info: DatasetInfo) -> DatasetInfo:
        """The data as a model file gets it. Image files have that size already."""
        return replace(info, shape=(info.shape[0], self.side, self.side)) if self.side else info


def prepared(
    adapter: ModelAdapter, name: str, asked: Preparation, info: DatasetInfo, *, is_file: bool
) -> ModelAdapter:
    if isinstance(adapter, Pretrained):
        _require_counts(name, asked, len(adapter.order), "it takes")
        adapter.normalise_with(asked.mean, asked.std)
        return adapter
    shape = asked.scaled(info).shape if is_file and not asked.contradicts(adapter) else info.shape
    if shape == info.shape and not asked.normalises:
        return adapter
    if {len(values) for values in (asked.mean, asked.std) if values} - {1, 3} or shape[0] != 1:
        _require_counts(name, asked, shape[0], f"the images of {info.name} have")
    size = None if shape == info.shape else shape[1:]
    return Preprocessed(info, adapter, asked.mean or (0.0,), asked.std or (1.0,), size)


def state_preprocessing(
    adapter: ModelAdapter, asked: Preparation, *, is_file: bool, is_built_in: bool, of_files: bool
) -> tuple[str, ...]:
    """Put it into the adapter's traits. Returns notes that go on from the model's name."""
    if isinstance(adapter, Pretrained):
        adapter.model_traits = adapter.traits_for(of_files=of_files)
        return ()
    steps = []
    if is_file and of_files and adapter.framing:
        steps.append(f"{framing_in_words(adapter.framing)} (the file's size)")
    elif is_file and asked.side and (of_files or getattr(adapter, "size", None)):
        how = "resized and centre-cropped" if of_files else "scaled"
        steps.append(f"{how} to {asked.side}×{asked.side} (--image-size)")
    if asked.normalises:
        given = " and ".join(f"--{name}" for name in ("mean", "std") if getattr(asked, name))
        steps.append(f"{normalisation_in_words(asked.mean or [0], asked.std or [1])} ({given})")
    elif is_file:
        steps.append("no normalisation outside the file")
    elif is_built_in and isinstance(own := getattr(adapter, "normalize", None), Normalize):
        if own.size != adapter.dataset.shape[1:]:
            steps.append(f"scaled to {own.size[0]}×{own.size[1]}")
        steps.append(
            f"{normalisation_in_words(adapter.dataset.mean, adapter.dataset.std)} (the data's)"
        )
    if isinstance(adapter, Preprocessed):
        adapter.words = "; ".join(steps)
    elif steps:
        words = "; ".join(filter(None, [*steps, adapter.model_traits.preprocessing]))
        adapter.model_traits = replace(adapter.model_traits, preprocessing=words)
    note = (
        "is given images in [0, 1], since a file does not say how it wants them. If it was trained "
        "on normalised images and does not normalise them itself, pass --mean and --std."
    )
    notes = [note] if is_file and not asked.normalises else []
    if is_file and asked.contradicts(adapter):
        notes.append("has a fixed size of its own, so --image-size does not apply to it.")
    return tuple(notes)


def _require_counts(name: str, asked: Preparation, channels: int, whose: str) -> None:
    for option, values in (("--mean", asked.mean), ("--std", asked.std)):
        if values and len(values) not in (1, channels):
            has = "one channel" if channels == 1 else f"{channels} channels"
            raise InputError(
                f"{option} has {len(values)} values for {name}, but {whose} {has}. Give one value"
                f"{', or one for each channel' * (channels > 1)}."
            )
