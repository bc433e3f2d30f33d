"""Times whole commands in fresh processes: start-up, growth with the input, and shared cores.

If the variable `BENCHMARK_CHECKOUT` names another checkout, the commands run that one's code.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

_TINY_MODEL = """
import harness, torch

@harness.register_model("tiny")
class Tiny(harness.ModelAdapter):
    def forward(self, images):
        return 10 * (images.mean((1, 2, 3)) - 0.5)

    def predict(self, images):
        signals = {"spread": images.std((1, 2, 3)), "corner": images[:, 0, 0, 0]}
        return harness.Prediction(self(images), signals)
"""
_LINEAR_MODEL = """
import harness, torch

@harness.register_model("linear")
class Linear(harness.ModelAdapter):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.layer = torch.nn.Linear(784, 10)

    def forward(self, images):
        return self.layer(images.flatten(1))

    def recipe(self):
        return harness.Recipe(epochs=2)
"""


def _start(line: str, **variables: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "harness", *line.split()]
    quiet = subprocess.DEVNULL
    checkout = os.environ.get("BENCHMARK_CHECKOUT")  # `-m` looks in the working folder first.
    environment = os.environ | variables
    return subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment, cwd=checkout)


def _wait_for_peak_memory(process: "subprocess.Popen[bytes]") -> float:
    """Wait for a process to end, and return its peak memory in MiB."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{process.args!r} failed")
    return usage.ru_maxrss / 1024


def _run(line: str) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        memory = _wait_for_peak_memory(_start(line.format(out=folder)))
        return time.perf_counter() - started, memory


def _median_row(title: str, line: str, repeats: int) -> list[str]:
    seconds, memory = zip(*(_run(line) for _ in range(repeats)), strict=True)
    return [title, f"{median(seconds):.1f}", f"{median(memory):.0f}"]


def startup(repeats: int) -> Iterator[list[str]]:
    for line in ("--help", "list"):
        yield [line, f"{median(_run(line)[0] for _ in range(repeats)):.2f}", ""]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.py").write_text(_TINY_MODEL)
        images = np.random.default_rng(0).integers(256, size=(32, 8, 8), dtype=np.uint8)
        np.savez(f"{folder}/data.npz", x_test=images, y_test=np.arange(32) % 2)
        line = f"evaluate --plugin {folder}/tiny.py --models tiny --dataset {folder}/data.npz"
        line += " --attacks fgsm --out {out}"
        _run(line)  # The first run fills the caches of bytecode, fonts and the charting library.
        seconds, memory = zip(*(_run(line) for _ in range(repeats)), strict=True)
        title = "the smallest run: fgsm on 32 images, with its report"
        yield [title, f"{median(seconds):.2f}", f"{median(memory):.0f}"]


def scale(repeats: int) -> Iterator[list[str]]:
    for count in (1000, 10_000):
        line = f"evaluate --models kcn --dataset mnist --samples {count}"
        yield _median_row(line, line + " --out {out}", repeats)


def threats(repeats: int) -> Iterator[list[str]]:
    """Run every kind of threat at once, on a model so small that the harness's memory shows."""
    kinds = "linf:0.1 l2:1 l1:5 l0:3 patch:2 rotation:10 corruptions:3"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "linear.py").write_text(_LINEAR_MODEL)
        model = f"--plugin {folder}/linear.py --models linear --dataset mnist"
        _run(f"train {model}")
        model += " --surrogate linear"
        for count in (1000, 10_000):
            line = f"evaluate {model} --preset standard --threats {kinds} --samples {count}"
            yield _median_row(f"seven threats, {count:,} images", line + " --out {out}", repeats)


def memory(repeats: int) -> Iterator[list[str]]:
    """Run commands whose input is larger than the memory that they should take."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.py").write_text(_TINY_MODEL)
        evaluate = f"evaluate --plugin {folder}/tiny.py --models tiny --dataset {folder}/data.npz"

        def make_data(count: int, *shape: int) -> None:
            images = random.integers(256, size=(count, *shape), dtype=np.uint8)
            np.savez(f"{folder}/data.npz", x_test=images, y_test=np.arange(count) % 2)

        for count in (10_000, 100_000):
            make_data(count, 4, 4)
            _run(f"{evaluate} --attacks fgsm noise --out {folder}/{count}")
            yield _median_row(
                f"report, {count:,} images at 31 budgets", f"report {folder}/{count}", repeats
            )
        make_data(16, 1024, 1024, 3)
        title = "--save-adversarial, 16 images of 1024×1024 at 31 budgets"
        yield _median_row(
            title, f"{evaluate} --attacks fgsm --save-adversarial --out {{out}}", repeats
        )


def sharing(repeats: int) -> Iterator[list[str]]:
    """Run training jobs that each take all the cores, and time only their epochs."""
    line = "evaluate --models cnn --dataset mnist --quick --attacks none --out {}/run"
    threads = str(os.cpu_count())

    def epochs(jobs: int) -> float:
        with ExitStack() as stack:
            folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(jobs)]
            for process in [
                _start(line.format(f), HARNESS_CACHE=f, OMP_NUM_THREADS=threads) for f in folders
            ]:
                _wait_for_peak_memory(process)
            runs = [json.loads(Path(f, "run/results.json").read_bytes()) for f in folders]
        return float(max(sum(e["seconds"] for e in run["models"][0]["history"]) for run in runs))

    for jobs in (1, 2):
        seconds = median(epochs(jobs) for _ in range(repeats))
        yield [f"training cnn --quick, {jobs} at once", f"{seconds:.1f}", ""]
