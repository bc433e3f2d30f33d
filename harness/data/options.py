"""The options that settle how ambiguous data is read."""

from dataclasses import dataclass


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
