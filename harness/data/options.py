"""The options that settle how ambiguous data is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from harness.data.formats.tables.dataset import Shards
    from harness.data.splits import Labels


class LabelReader(Protocol):
    """Reads labels of another kind than one class for each image."""

    def from_arrays(
        self, raw: Mapping[str, Any], name: str, class_names: Sequence[str] | None
    ) -> "Labels | None":
        """Read the labels of each split, from an array or from a torch Dataset's items.

        None means that each image has one class after all.
        """

    def from_tables(
        self, name: str, splits: "Shards", image: str, role: str | None, options: "ReadingOptions"
    ) -> "tuple[Shards, Labels]":
        """Return the rows of each split and their labels. `image` is the column of images."""


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """Each field holds the flag of that name, or None if the reader is to choose."""

    layout: str | None = None
    image_size: int | None = None
    channels: int | None = None
    white_level: int | None = None
    label_column: str | None = None
    class_order: str | None = None
    split_column: str | None = None
    ignore_value: int | None = None
    label_reader: LabelReader | None = None
    """This is no flag. A task sets it to have its own labels read from the usual formats."""
