"""Whether a GPU gives the CPU's results: `standard` on both, image by image."""

from collections.abc import Callable

from benchmarks.contestants import Contest

HEADER = ["Model", "Standing on the CPU", "On the device", "Images that differ", "Agree"]
_TOLERATED_SHARE = 0.02
"""Rounding sends a search another way, so an image at the boundary may fall on one device only."""


def agreement(model: str, contest_on: Callable[[str], Contest], device: str) -> list[str]:
    on_cpu, there = (contest_on(each).standing() for each in ("cpu", device))
    differing = int((on_cpu != there).sum())
    agree = differing <= _TOLERATED_SHARE * on_cpu.size
    return [model, str(on_cpu.sum()), str(there.sum()), str(differing), "yes" if agree else "no"]
