"""Times the harness and its peers in turn, on the same model, images and threads."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from statistics import median

import torch
from tabulate import tabulate
from torch import nn

from benchmarks import commands, gradient_pass, routing
from benchmarks.comparison import ZOO_PLUGIN, Comparison, make_comparison
from benchmarks.meter import Reading, measure
from benchmarks.minimum_norm_peers import load_adv_lib
from harness.cli.main import keep_freed_memory
from harness.data.catalog import BY_NAME
from harness.protocol.presets import PAPER_SWEEP
from harness.runtime.environment import choose_device, describe_device, isolated

# We chose budgets that leave some images robust and break others. `pgd` runs eight, up to this one.
BUDGETS = {
    "cnn-adv": {"pgd": 0.4, "standard": 0.3, "standard-l2": 1.25},
    "kcn": {"pgd": 0.16, "standard": 0.075, "standard-l2": 1.2},
    "capsnet": {"pgd": 0.16, "standard": 0.075, "standard-l2": 1.2},
}
# Other people trained these classifiers. The plugin in the `--zoo` folder registers them.
ZOO_BUDGETS = {
    "wk17a": {"pgd": 0.2, "standard": 0.1, "standard-l2": 1.5},
    "mnist-cnn-a-adv": {"pgd": 0.4, "standard": 0.3, "standard-l2": 1.5},
    "eran-convsmall": {"pgd": 0.2, "standard": 0.12, "falling": 0.2, "standard-l2": 1.5},
    "cifar-cnn-a-mix": {"pgd": 8 / 255, "standard": 2 / 255, "standard-l2": 0.5},
    "trades-mnist": {"pgd": 0.4, "standard": 0.3, "standard-l2": 1.5},
    "colt-mnist.onnx": {"standard": 0.1},
    "mnistfc-256x4.onnx": {"standard": 0.05, "standard-l2": 1.0},
}
# The sparse threats run on the models that have a budget here.
SPARSE_BUDGETS = {
    "wk17a": {"standard-l1": 2, "standard-l0": 3},
    "mnist-cnn-a-adv": {"standard-l1": 4, "standard-l0": 4},
    "eran-convsmall": {"standard-l1": 8, "standard-l0": 8},
    "cifar-cnn-a-mix": {"standard-l1": 5, "standard-l0": 3},
}
USUAL_MODELS = ("cnn-adv", "kcn")
# `falling` is `standard` with a budget at which most images are broken.
IMAGES = {"fgsm": 1000, "pgd": 100, "standard": 1000, "falling": 1000, "standard-l2": 1000}
IMAGES |= {"standard-l1": 100, "standard-l0": 1000}
# A peer's time is proportional to the number of images, so it is extrapolated from this many. The
# harness's time is not proportional, since the audit's sample has a fixed size.
PEER_IMAGES = {"standard": 200, "falling": 200, "standard-l2": 200, "standard-l0": 200}
GROWTH_IMAGES = (100, 1000, 10_000)
# By device: the model, the side of its images, their number, and how many of them the peer sees.
PHOTOS = {
    "cpu": ("timm:resnet18.a1_in1k", 112, 20, 20),
    "cuda": ("timm:resnet50.a1_in1k", 224, 500, 50),
}
PHOTO_BUDGET = 0.1 / 255  # We chose it so that about half of the correct images stay correct.
REPEATS = 3
REPEATS_OF_SHORT_WORK = {"fgsm": 9, "pgd": 5, "pass": 5}
MNIST_STD = BY_NAME["mnist"].info.std[0]
COMMANDS = {
    "startup": commands.startup,
    "scale": commands.scale,
    "threats": commands.threats,
    "memory": commands.memory,
    "sharing": commands.sharing,
}
WORKS = (*IMAGES, "growth", "photos", "pass", "routing", *COMMANDS)
HEADER = [
    "Work", "Model", "Tool", "Seconds", "Times ours", "Forward", "Backward", "Peak MiB", "Accuracy",
]  # fmt: skip


def time_in_turn(
    tools: Mapping[str, Callable[[], float]],
    model: nn.Module,
    count: int,
    repeats: int,
    peer_count: int | None = None,
) -> Iterator[list[str]]:
    """Yield a row of medians for each tool. Taking turns spreads the machine's noise evenly.

    If the peers see only `peer_count` images, their seconds are scaled up to `count`.
    """
    readings: dict[str, list[Reading]] = {tool: [] for tool in tools}
    for repeat in range(repeats):
        for tool, call in tools.items():
            torch.manual_seed(repeat)
            readings[tool].append(measure(call, model, choose_device(None)))
    medians = {
        tool: Reading(*map(median, zip(*map(astuple, runs), strict=True)))
        for tool, runs in readings.items()
    }
    for tool, reading in medians.items():
        images = count if tool == "advharness" else peer_count or count
        seconds = reading.seconds * count / images
        ratio = seconds / medians["advharness"].seconds
        passes = [f"{total / images:,.0f}" for total in (reading.forward, reading.backward)]
        accuracy = f"{reading.accuracy:.2%}"
        if math.isnan(reading.accuracy):  # The work is not an attack.
            passes, accuracy = ["", ""], ""
        memory = f"{reading.megabytes:.0f}"
        yield [tool, f"{seconds:.2f}", f"{ratio:.2f}", *passes, memory, accuracy]


def budgets_for(work: str, model: str) -> list[float]:
    if work == "fgsm":
        return [eps * MNIST_STD for eps in PAPER_SWEEP[1:]]
    largest = ((BUDGETS | ZOO_BUDGETS)[model] | SPARSE_BUDGETS.get(model, {})).get(work)
    if largest is None:
        return []
    return [largest * step / 8 for step in range(1, 9)] if work == "pgd" else [largest]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--models", nargs="+", choices=BUDGETS | ZOO_BUDGETS)
    parser.add_argument(
        "--zoo",
        type=Path,
        metavar="FOLDER",
        help=f"add the models that its {ZOO_PLUGIN} registers, on the first test images",
    )
    parser.add_argument(
        "--photos", type=Path, metavar="FOLDER", help="ImageNet photos in class folders"
    )
    parser.add_argument(
        "--images", type=int, help="for every tool, in place of each work's own number"
    )
    parser.add_argument("--repeats", type=int, help="in place of each work's own number")
    parser.add_argument("--detection", action="store_true", help="score signals, as no peer does")
    options = parser.parse_args()
    options.models = options.models or [*USUAL_MODELS, *(ZOO_BUDGETS if options.zoo else ())]
    if options.zoo and not (options.zoo / ZOO_PLUGIN).is_file():
        parser.error(f"--zoo needs a folder that holds {ZOO_PLUGIN}, and {options.zoo} does not")
    if not options.zoo and (missing := [name for name in options.models if name in ZOO_BUDGETS]):
        parser.error(f"give --zoo FOLDER to run {', '.join(missing)}")
    for work in IMAGES.keys() & set(options.work) if options.work != WORKS else ():
        if not any(budgets_for(work, model) for model in options.models):
            parser.error(f"{work} has a budget for none of these models; add --zoo FOLDER")
    if "photos" in options.work and options.work != WORKS and not options.photos:
        parser.error("the work photos needs --photos FOLDER")
    has_l0 = "standard-l0" in options.work and SPARSE_BUDGETS.keys() & set(options.models)
    if has_l0 or "standard-l2" in options.work:
        try:
            load_adv_lib()
        except ImportError as error:
            parser.error(str(error))
    return options


def split_work(work: str) -> tuple[str, str]:
    """Return the attack or preset, and the norm, that a name such as `standard-l2` stands for."""
    attack, _, norm = work.replace("falling", "standard").partition("-")
    return attack, norm or "linf"


def comparison_for(
    work: str, model: str, options: argparse.Namespace, count: int = 0
) -> Comparison:
    attack, norm = split_work(work)
    return make_comparison(
        model,
        attack,
        budgets_for(work, model),
        count=count or options.images or IMAGES[work],
        zoo=options.zoo if model in ZOO_BUDGETS else None,
        threat=norm,
        peer_images=None if options.images else PEER_IMAGES.get(work),
        no_detection=not options.detection,
    )


def comparisons(
    options: argparse.Namespace, device: torch.device
) -> Iterator[tuple[str, str, Comparison]]:
    """Yield each work that is an attack, with the model's name and the comparison."""
    for work in (work for work in options.work if work in IMAGES):
        for model in (model for model in options.models if budgets_for(work, model)):
            yield work, model, comparison_for(work, model, options)
    if "growth" in options.work:
        model = options.models[0]
        for count in GROWTH_IMAGES:
            yield "growth", model, comparison_for("standard", model, options, count=count)
    if "photos" in options.work and options.photos:
        model, side, count, peer_count = PHOTOS[device.type]
        settings = {"dataset": str(options.photos), "image_size": side, "no_detection": True}
        count, peer_count = options.images or count, options.images or peer_count
        photos = make_comparison(
            model, "standard", [PHOTO_BUDGET], count, None, "linf", peer_count, **settings
        )
        yield "photos", model, photos


def main() -> None:
    options = read_options()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    device = choose_device(None)
    repeats = {work: options.repeats or REPEATS_OF_SHORT_WORK.get(work, REPEATS) for work in WORKS}
    print(f"{describe_device(device)}; medians of", *(f"{repeats[w]} ({w})" for w in options.work))

    rows = []
    for work, model, comparison in comparisons(options, device):
        tools = comparison.tools(work if work in ("fgsm", "pgd") else "standard")
        count, peer_count = comparison.count, len(comparison.labels)
        for row in time_in_turn(tools, comparison.model, count, repeats[work], peer_count):
            rows.append([work, f"{model}, {count:,} images", *row])
            print(*rows[-1], sep="  ", flush=True)
    if "routing" in options.work:
        timed = time_in_turn(
            routing.tools(device), nn.Identity(), routing.IMAGES, repeats["routing"]
        )
        rows += [["routing", f"{routing.IMAGES} images", *row] for row in timed]
    if rows:
        print(tabulate(rows, HEADER, "github", disable_numparse=True), end="\n\n")
    if "pass" in options.work:
        rows = [*gradient_pass.rows(device, repeats["pass"])]
        print(tabulate(rows, gradient_pass.HEADER, "github", disable_numparse=True), end="\n\n")
    rows = [row for w in options.work if w in COMMANDS for row in COMMANDS[w](repeats[w])]
    if rows:
        print(tabulate(rows, ["Command", "Seconds", "Peak MiB"], "github", disable_numparse=True))


if __name__ == "__main__":
    with isolated():
        main()
