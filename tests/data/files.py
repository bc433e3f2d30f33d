"""Small image files, and what a loader makes of them."""

from pathlib import Path

import numpy as np
from PIL import Image


def save(*paths, image=None, **options):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (6, 4), (200, 100, 50))).save(path, **options)


def pixels(split):
    return split.read(np.arange(len(split))).numpy()


def said(holder):
    return " ".join(holder.notes)
