"""What `harden` gains and costs with its default options, and ART's trainers in the same time.

python -m benchmarks.hardening mnist certified --zoo FOLDER
python -m benchmarks.hardening cifar-2 cifar-8
python -m benchmarks.hardening photos --photos FOLDER

Finished work in --out is reused.
"""

import argparse
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import harness
from benchmarks import art_trainers
from harness.cli.main import keep_freed_memory
from harness.data.loader import Loader
from harness.data.splits import Split
from harness.models.cnn import CNN
from harness.records.hardening import WEIGHTS_FILE

Pair = tuple[Tensor, Tensor]
CIFAR_IMAGES = 1000
AUTOATTACK_IMAGES = 100
PHOTO_SIDE = 96
PHOTO_OPTIONS = {"epochs": 30, "time_limit": "330s"}
"""These are the default epochs for so few images. The limit cuts the audit short."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def tensors(split: Split | None, count: int | None = None) -> Pair:
    assert split is not None
    indices = np.arange(count or len(split))
    return split.read(indices), torch.from_numpy(split.labels[indices])


def train_ordinarily(model: nn.Module, data: Pair, rate: float, batch: int, file: Path) -> None:
    """Train for eight epochs with Adam and mirroring, unless the file holds the result."""
    if not file.exists():
        batches = [rows for _ in range(8) for rows in torch.randperm(len(data[0])).split(batch)]
        optimiser = torch.optim.Adam(model.train().parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(batches))
        for rows in batches:
            images = data[0][rows]
            images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(3), images)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), data[1][rows]).backward()
            optimiser.step()
            schedule.step()
        torch.save(model.state_dict(), file)
    model.eval().load_state_dict(torch.load(file))


def summarise(results: harness.Results) -> str:
    """Describe both models of a run: the first is the original, and the last the hardened one."""
    hardening = results.manifest.hardening
    assert hardening is not None
    worst = results.robustness.query("attack == 'worst-case'")
    tables = {"clean": results.clean, "robust": worst, "certified": results.certified}
    changes = [
        f"{name} {table['accuracy'].iloc[0]:.2%} to {table['accuracy'].iloc[-1]:.2%}"
        for name, table in tables.items()
        if len(table)
    ]
    problems = [recovery.problem for recovery in hardening.recoveries]
    steps = {round(longer.epoch, 1): longer.steps for longer in hardening.longer_attacks}
    training = (
        f"{hardening.seconds:.0f} s of training, steps from epoch {steps}, recoveries {problems}"
    )
    return f"{', '.join(changes)} on {worst['n'].iloc[0]:,} images; {training}"


def confirm(results: harness.Results, test: Pair, eps: float) -> str:
    """Compare the run's verdict on the first test images with AutoAttack's."""
    images, labels = (part[:AUTOATTACK_IMAGES] for part in test)
    attack = AutoAttack(
        results.model.requires_grad_(False), norm="Linf", eps=eps, seed=0, device="cpu"
    )
    _, predictions = attack.run_standard_evaluation(images, labels, batch_size=AUTOATTACK_IMAGES)
    rows = results.images[results.images["model"] == results.manifest.models[-1]]
    ours = rows[rows["index"] < AUTOATTACK_IMAGES]["eps"].isna().sum()
    theirs = int((predictions == labels).sum())
    return (
        f"of the first {AUTOATTACK_IMAGES} images, standard leaves {ours} and AutoAttack {theirs}"
    )


def mnist(options: argparse.Namespace, method: Any) -> Iterator[str]:
    data, out = Loader().load("mnist"), options.out / f"mnist-{method}"
    model = runpy.run_path(str(options.zoo / "zoo.py"))["load"]("eran-convsmall")
    passes = [0]

    def count(_: nn.Module, __: object, output: Tensor) -> None:
        if not (out / WEIGHTS_FILE).exists():  # The attacks of the report do not count.
            passes[0] += len(output) * (2 if output.requires_grad else 1)

    model.register_forward_hook(count)
    test = tensors(data.test, options.images)
    splits = {"train": tensors(data.train), "test": test}
    results = harness.harden(model, splits, eps=0.3, method=method, out=out)
    yield summarise(results)
    yield f"{passes[0] / len(splits['train'][0]):.0f} passes for each training image"
    yield confirm(results, test, 0.3)
    if method == "certified":  # The attacks are slow on such a model, and the bounds are not.
        bounds: dict[str, Any] = {"eps": 0.3, "attacks": "none", "certify": "linear"}
        whole = harness.evaluate(results.model, tensors(data.test), out=f"{out}-all", **bounds)
        clean, certified = (table["accuracy"].item() for table in (whole.clean, whole.certified))
        yield f"on all test images, clean {clean:.2%} and certified {certified:.2%}"


def cifar(options: argparse.Namespace, levels: int) -> Iterator[str]:
    data, eps = Loader().load("cifar10"), levels / 255
    train, test = tensors(data.train), tensors(data.test, CIFAR_IMAGES)
    torch.manual_seed(0)
    model = nn.Sequential(CNN(data.info))  # In a Sequential, the harness takes it as trained.
    train_ordinarily(model, train, 3e-3, 128, options.out / "cifar.pt")
    out = options.out / f"cifar-{levels}"
    results = harness.harden(model, {"train": train, "test": test}, eps=eps, out=out)
    yield summarise(results)
    assert results.manifest.hardening is not None
    for name in art_trainers.TRAINERS:
        if not (file := options.out / f"cifar-{levels}-{name}.txt").exists():
            x, y = (part.numpy() for part in train)
            seconds = results.manifest.hardening.seconds
            trained, taken = art_trainers.train_for(name, model, x, y, eps, seconds)
            with torch.no_grad():
                clean = (trained(test[0]).argmax(1) == test[1]).float().mean()
            robust = harness.robust_accuracy(trained, test, eps=eps)
            file.write_text(f"ART's {name}: clean {clean:.1%}, robust {robust:.1%}; {taken:.0f} s")
        yield file.read_text()
    yield confirm(results, test, eps)


def photos(options: argparse.Namespace) -> Iterator[str]:
    images, labels = tensors(Loader(image_size=PHOTO_SIDE).load(str(options.photos)).train)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    file = options.out / "photos.pt"
    train_ordinarily(model, ((images - mean) / std, labels), 1e-3, 35, file)
    for seed in options.seeds:
        results = harness.harden(
            "timm:resnet18",
            options.photos,
            weights=file,
            image_size=PHOTO_SIDE,
            resize="crop",
            eps="1/255",
            seed=seed,
            out=options.out / f"photos-{seed}",
            **PHOTO_OPTIONS,  # type: ignore[arg-type]
        )
        yield f"seed {seed}: {summarise(results)}"


CASES: dict[str, Callable[[argparse.Namespace], Iterator[str]]] = {
    "mnist": lambda options: mnist(options, "auto"),
    "certified": lambda options: mnist(options, "certified"),
    "cifar-2": lambda options: cifar(options, 2),
    "cifar-8": lambda options: cifar(options, 8),
    "photos": photos,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--zoo", type=Path, help="the folder that holds zoo.py")
    parser.add_argument("--photos", type=Path, help="a folder with train/ and val/ of two classes")
    parser.add_argument("--images", type=int, help="the test images of MNIST (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--out", type=Path, default=Path("runs/hardening"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for case in options.cases:
        for line in CASES[case](options):
            print(f"{case}: {line}", flush=True)


if __name__ == "__main__":
    main()
