"""Times one gradient pass of a large model, in plain torch and on the harness's fast copies.

The weights are random, which changes no time and needs no download. Making a copy is not timed,
since a run does that once.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from harness import DatasetInfo
from harness.core.extras import import_extra
from harness.core.inference.frozen_model import FrozenModel
from harness.engine.fast_copy.copies import FastCopies
from harness.loading.adapters.module import ModuleAdapter

MODELS = ("resnet18", "vit_base_patch16_224")
BATCH_SIZES = {"cpu": 8, "cuda": 128}
HEADER = ["Model", "Gradient pass", "Milliseconds for an image", "Speed-up"]
_IMAGENET = DatasetInfo("noise", (3, 224, 224), 1000, (0.5,) * 3, (0.25,) * 3)


def rows(device: torch.device, repeats: int) -> Iterator[list[str]]:
    torch.manual_seed(0)
    images = torch.rand(BATCH_SIZES[device.type], *_IMAGENET.shape, device=device)
    labels = torch.arange(len(images), device=device)
    for name in MODELS:
        network = import_extra("timm", "dev").create_model(name)
        network.to(device).eval().requires_grad_(False)
        copies = FastCopies(FrozenModel(ModuleAdapter(_IMAGENET, network)), images, labels)
        passes: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"torch": partial(_plain, network)}
        for dtype in (torch.float32, torch.bfloat16):
            if copy := copies.get(dtype, device):
                passes[f"{str(dtype).removeprefix('torch.')} copy"] = copy.gradient
        # The passes take turns, and the first turn only warms up.
        turns = [[_seconds(p, images, labels) for p in passes.values()] for _ in range(repeats + 1)]
        seconds = [median(times) for times in zip(*turns[1:], strict=True)]
        for title, each in zip(passes, seconds, strict=True):
            yield [name, title, f"{1000 * each / len(images):.2f}", f"{seconds[0] / each:.2f}"]


def _plain(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    images = images.clone().requires_grad_()
    return torch.autograd.grad(nn.functional.cross_entropy(network(images), labels), images)[0]


def _seconds(gradient: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    started = time.perf_counter()
    gradient(images, labels).sum().item()  # Reading a value waits for a GPU.
    return time.perf_counter() - started
