"""A torch `Dataset` of (image, label) pairs."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from harness.core.errors import InputError
from harness.data.arrays import as_array, channels_first, white_level
from harness.data.images import as_seen, to_tensor
from harness.data.labels import read_labels
from harness.data.splits import Dataset, Indices, Split, assemble


class TorchSplit(Split):
    """Reads every item once for its label, range and hash, and keeps none of the images."""

    def __init__(self, items: Any, layout: str | None, name: str) -> None:
        self.items, self.layout, self.name = items, layout, name
        if not len(items):
            raise InputError(f"{name} is empty. Give it at least one image.")
        first = self._item(0)[0]
        if not np.array_equal(first, self._item(0)[0], equal_nan=True):
            raise InputError(f"{name} gives another image on each read. Remove random transforms.")
        self.shape = (first.shape[0], first.shape[1], first.shape[2])
        self.raw_labels, extremes, hashed = [], [], hashlib.sha256()
        for index in range(len(items)):
            image, label = self._item(index)
            if image.shape != self.shape:
                raise InputError(f"{name}: image {index} differs in size. Add a Resize transform.")
            self.raw_labels.append(as_array(label))
            extremes.append((image.min(), image.max()))
            hashed.update(np.ascontiguousarray(image).data)
        self.white, self._hash = white_level(np.array(extremes), name), hashed.hexdigest()

    def read(self, indices: Indices) -> Tensor:
        images = np.stack([self._item(int(index))[0] for index in indices]).astype(np.float32)
        return torch.from_numpy(images).contiguous().div_(self.white).clamp_(0, 1)

    def content_hash(self) -> str:
        return self._hash

    def _item(self, index: int) -> tuple[NDArray[Any], Any]:
        item = self.items[index]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"{self.name} must give (image, label) pairs.")
        image, label = item[:2]
        if isinstance(image, Image.Image):
            return to_tensor(as_seen(image, 1 if image.mode == "L" else 3)).numpy(), label
        return channels_first(as_array(image)[None], self.layout, self.name)[0], label


def from_torch(name: str, sources: Mapping[str, Any], layout: str | None) -> Dataset:
    splits = {key: TorchSplit(items, layout, name) for key, items in sources.items()}
    names = [str(label) for label in getattr(sources["test"], "classes", [])] or None
    labels = read_labels({key: split.raw_labels for key, split in splits.items()}, name, names)
    for key, split in splits.items():
        split.labels = labels.by_split[key]
    return assemble(name, splits, labels.class_names, labels.are_names)
