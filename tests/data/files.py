"""Helpers that write small image files and inspect loaded data."""

from pathlib import Path

import numpy as np
from PIL import Image

from harness.data.loader import Loader, data_sources

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def save(*paths, image=None, **options):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (6, 4), (200, 100, 50))).save(path, **options)


def pixels(split):
    return split.read(np.arange(len(split))).numpy()


def notes_of(holder):
    return " ".join(holder.notes)


def load_each(texts, **options):
    return [*map(Loader(**options).load, data_sources(texts))]
