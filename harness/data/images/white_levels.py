"""Finding the pixel value that stands for white, in images that need not have 8 bits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError

_ROUNDING = 1e-3
"""Values may exceed their range by this share of it. We chose it to cover float16's rounding."""
_MAX_NORMALISED_VALUE = 20
"""Data whose largest value is above 1 but below this is taken to be normalised, not 0–255.

The value is our choice. Normalised images reach only a few standard deviations.
"""
_NEARLY_BLACK = 0.02
"""Data whose largest value is below this is refused. Images that were divided by 255 twice by
mistake reach at most 1/255, or about 0.004, and we chose a limit safely above that."""
SIXTEEN_BITS = 2**16 - 1


def find_white_level(
    extremes: NDArray[Any], stated: int | None, source: str, dtype: Any = None
) -> tuple[int, list[str]]:
    """Return the white level of images whose lowest and highest values are in `extremes`.

    `stated` is the value of --white-level, and `dtype` is the images' type if `extremes` has
    another. Notes for the user are returned too.
    """
    low, high = float(extremes.min()), float(extremes.max())
    dtype = dtype or extremes.dtype
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{source}: the images hold NaN or infinite values. Remove those images.")
    within_one = high <= 1 + _ROUNDING
    values = f"{source}: pixel values run from {low:.5g} to {high:.5g}"
    integer_default = SIXTEEN_BITS if dtype == np.uint16 and high > 255 else 255
    default = 1 if within_one else integer_default
    if low < -_ROUNDING * default:
        raise InputError(
            f"{values}, so the images look normalised, but attacks must change real pixels. Give "
            "them in 0–1 or 0–255: take any Normalize step out of a Dataset's or DataLoader's "
            "transform, and state its values with --mean and --std (in Python, mean= and std=)."
        )
    if 0 < high < _NEARLY_BLACK and stated != 1:
        raise InputError(
            f"{values}, so the images are nearly black, as if divided by 255 twice. Give them in "
            "0–1 or 0–255. If they are meant to be dark, give --white-level 1."
        )
    # --white-level applies to all data sets of a run, so those with an obvious scale ignore it.
    if within_one or dtype == np.uint8:
        return default, []
    if stated is not None:
        if high > (1 + _ROUNDING) * stated:
            raise InputError(f"{values}, which is above --white-level {stated}. Raise it.")
        return stated, []
    if high > (1 + _ROUNDING) * default or high < _MAX_NORMALISED_VALUE:
        raise InputError(
            f"{values}, so the images look normalised or rescaled. Give them in 0–1 or 0–255, and "
            "normalise inside the model, or say which value is white with --white-level."
        )
    if default == SIXTEEN_BITS and high <= SIXTEEN_BITS // 2:
        raise InputError(
            f"{values}, which is dark in 16 bits. Say which value is white: --white-level "
            f"{2 ** int(high).bit_length() - 1} for {int(high).bit_length()}-bit images, or "
            f"--white-level {SIXTEEN_BITS}."
        )
    if dtype == np.uint16 and default != SIXTEEN_BITS:
        return default, [f"{values}, and {default} is taken as white. --white-level sets it."]
    return default, []
