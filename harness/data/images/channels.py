"""Converting a data set between grey and colour, for --channels."""

from dataclasses import replace

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.data.splits import Dataset, Indices, Split, measure_info

_LUMA = (0.299, 0.587, 0.114)
"""The luma weights come from ITU-R BT.601, which Pillow applies to image files too."""


class ConvertedSplit(Split):
    def __init__(self, source: Split, channels: int) -> None:
        self.source, self.labels = source, source.labels
        self.shape = (channels, *source.shape[1:])

    def read(self, indices: Indices) -> Tensor:
        return with_channels(self.source.read(indices), self.shape[0])

    def content_hash(self) -> str:
        return self.source.fingerprint


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Return grey or RGB images, N×C×H×W, with this many channels."""
    if images.shape[1] == channels:
        return images
    if channels == 3:
        return images.repeat(1, 3, 1, 1)
    return (images * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True).clamp_(0, 1)


def convert_channels(data: Dataset, channels: int | None) -> Dataset:
    info = data.info
    if channels is None or channels == info.shape[0]:
        return data
    if info.shape[0] not in (1, 3):
        raise InputError(
            f"The images of {info.name} have {info.shape[0]} channels, so they are neither grey "
            "nor RGB. Leave --channels out, or convert them yourself."
        )
    test = ConvertedSplit(data.test, channels)
    train = ConvertedSplit(data.train, channels) if data.train else None
    notes = (*data.notes, three_channel_note(info.name)) if channels == 3 else data.notes
    info = measure_info(info.name, train or test, info.class_names)
    return replace(data, info=info, test=test, train=train, notes=notes)


def three_channel_note(name: str) -> str:
    return (
        f"The grey images of {name} are read as colour, so an attack changes each of the three "
        "channels separately. With --channels 1 it changes one."
    )
