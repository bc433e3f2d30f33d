"""Whole commands in fresh processes: start-up time, and growth with the number of images."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median


def _run(line: str) -> tuple[float, float]:
    """Seconds, and peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness", *line.format(out=folder).split()]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"`{line}` failed")
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def startup(repeats: int) -> Iterator[list[str]]:
    for line in ("--help", "list"):
        yield [line, f"{median(_run(line)[0] for _ in range(repeats)):.2f}", ""]


def scale(repeats: int) -> Iterator[list[str]]:
    for count in (1000, 10_000):
        line = f"evaluate --models kcn --dataset mnist --samples {count}"
        seconds, memory = zip(*(_run(line + " --out {out}") for _ in range(repeats)), strict=True)
        yield [line, f"{median(seconds):.1f}", f"{median(memory):.0f}"]
