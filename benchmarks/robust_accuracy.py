"""Times `harness.robust_accuracy`, and the part of that time which its attacks take.

python -m benchmarks.robust_accuracy --zoo FOLDER
"""

import argparse
import runpy
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from tabulate import tabulate

import harness
from harness.data.loader import Loader
from harness.engine.executors import in_process
from harness.engine.executors.work import Work
from harness.engine.worker.execution import execute
from harness.records.schema import RESERVED_ATTACKS

CASES = (
    ("eran-convsmall", 0.12, "standard"),
    ("eran-convsmall", 0.12, "pgd"),
    ("mnist-cnn-a-adv", 0.3, "pgd:steps=10"),
)
HEADER = ["Model", "ε", "Attacks", "Robust", "Seconds", "In attacks", "Added"]


def timed_call(*arguments: Any, **options: Any) -> tuple[float, float, float]:
    """Return the accuracy, the seconds of the call, and those of its attacks' work items.

    Loading, the input trial, the probe, the clean pass and all bookkeeping count as added time.
    """
    seconds = []

    def timed(work: Work, *others: Any) -> Any:
        started = time.perf_counter()
        result = execute(work, *others)
        if work.attack not in RESERVED_ATTACKS:
            seconds.append(time.perf_counter() - started)
        return result

    with patch.object(in_process, "execute", timed):
        started = time.perf_counter()
        accuracy = harness.robust_accuracy(*arguments, device="cpu", **options)
        return accuracy, time.perf_counter() - started, sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, required=True, help="the folder that holds zoo.py")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    load = runpy.run_path(str(options.zoo / "zoo.py"))["load"]
    test, indices = Loader().load("mnist").test, np.arange(options.images)
    data = test.read(indices), test.labels[indices]
    # Only a program's first call pays for the imports.
    harness.robust_accuracy(load(CASES[0][0]), data, eps=0.3, samples=8)
    rows = []
    for name, eps, attacks in CASES:
        runs = [
            timed_call(load(name), data, eps=eps, attacks=attacks) for _ in range(options.repeats)
        ]
        accuracy, total, attacking = map(median, zip(*runs, strict=True))
        added = median(whole / part - 1 for _, whole, part in runs)
        times = [f"{total:.2f}", f"{attacking:.2f}", f"{added:.0%}"]
        rows.append([name, eps, attacks, f"{accuracy:.1%}", *times])
    print(tabulate(rows, HEADER, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
