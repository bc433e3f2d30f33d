"""Runs the device tests, the main job, harden, the solver and the benchmark on a GPU.

It checks the results against the CPU's, and needs no network. The exit status is 0 only if every
step has passed.
"""

import argparse
import os
import signal
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

_STEPS = ("tests", "main-job", "harden", "solver", "benchmark")
_MODULES = {
    "art": "adversarial-robustness-toolbox",
    "faster_coco_eval": "faster-coco-eval",
    "vl_convert": "vl-convert-python",
    "xdist": "pytest-xdist",
    **{name: name for name in ("chardet", "gpytorch", "platformdirs", "pydantic", "tenacity")},
    **{name: name for name in ("foolbox", "hypothesis", "pyautoattack", "pytest", "tabulate")},
}
"""The steps need these packages, which a machine that is set up for PyTorch may lack."""
_CORES_FOR_BOTH = 8
"""With this many cores, each process takes a quarter, and the CPU works beside the GPU."""


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    add_folder = partial(parser.add_argument, type=lambda f: Path(f).resolve(), metavar="FOLDER")
    add_folder("--out", required=True, help="where figures.md and log.txt are written")
    add_folder("--zoo", help="benchmark wk17a from this folder, in place of training kcn")
    add_folder("--photos", help="also benchmark a ResNet, from the hub's cache, on these photos")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this command"
    )
    parser.add_argument("--minutes", type=float, default=9, help="the deadline (default: 9)")
    parser.add_argument("--small", action="store_true", help="use sizes that suit one core")
    parser.add_argument(
        "--steps", nargs="+", choices=_STEPS, default=_STEPS, help="solver needs harden's weights"
    )
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if options.zoo and not (options.zoo / "zoo.py").is_file():
        parser.error(f"--zoo needs a folder that holds zoo.py, and {options.zoo} does not")
    if missing := [package for module, package in _MODULES.items() if not find_spec(module)]:
        parser.error(f"install these packages first: {' '.join(missing)}")
    return options


def choose_dataset() -> tuple[str, str]:
    """Return the name of the data set, and a sentence about it."""
    from harness.data.catalog import BY_NAME
    from harness.data.named import UnavailableError, load_named

    try:
        load_named(BY_NAME["mnist"], offline=True)
    except UnavailableError as error:
        return "digits", f"The data is scikit-learn's digits, since {error}"
    return "mnist", "The data is MNIST."


def main() -> None:
    started, options = time.monotonic(), read_options()

    # These imports come after the check for missing packages.
    import torch

    from benchmarks.device import figures
    from benchmarks.device.schedule import Schedule
    from benchmarks.device.steps import Setup, steps
    from harness.runtime.environment import describe_device, versions

    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("There is no GPU. Try the command with --device cpu --small.")
    cores = len(os.sched_getaffinity(0))
    has_spare_cores = on_gpu and cores >= _CORES_FOR_BOTH
    if has_spare_cores:
        torch.set_num_threads(cores // 4)
    dataset, about_data = choose_dataset()
    libraries = ", ".join(f"{name} {version}" for name, version in versions().items())
    heading = f"# {describe_device(torch.device(options.device))}\n\n"
    heading += "" if on_gpu else "**The CPU is compared with itself. Nothing ran on a GPU.** "
    heading += f"{about_data} Threads in each process: {torch.get_num_threads()}. {libraries}."
    options.out.mkdir(parents=True, exist_ok=True)
    # Python would otherwise end at once, and leave the steps' processes running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        given = options.small, options.zoo, options.photos
        setup = Setup(options.device, dataset, Path(scratch), cores, *given)
        chosen = [step for step in steps(setup) if step.name.split()[0] in options.steps]
        environment = os.environ | {
            "HARNESS_CACHE": f"{scratch}/cache",  # The device trains every model anew.
            "HARNESS_OFFLINE": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "PYTHONUNBUFFERED": "1",
            **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        }
        seconds = 60 * options.minutes - (time.monotonic() - started)
        write = partial(figures.write, options.out, heading)
        print(f"The figures go to {options.out / figures.FIGURES} as each step ends.", flush=True)
        outcomes = Schedule(seconds, environment, write, has_spare_cores).run(chosen)
    print(figures.summary(outcomes))
    if any(outcome.verdict != "passed" for outcome in outcomes):
        raise SystemExit(f"Not every step has passed. See {options.out / figures.LOG}.")


if __name__ == "__main__":
    main()
