"""Other people's attacks on detectors and segmenters, as plugins, so that one judge scores all."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import harness
from benchmarks.minimum_norm_peers import load_adv_lib

_TRAITS = harness.Traits(["gradients"], ["linf"], iterative=True, any_task=True)
DETR = "facebook/detr-resnet-50"
DETR_SIDE = 320


class SegPGD(harness.Attack):
    """Gu et al. (2022): PGD whose cross-entropy moves its weight from right to wrong pixels."""

    traits = _TRAITS

    def __init__(self, steps: int, step_share: float) -> None:
        self.steps, self.step_share = steps, step_share

    def perturb(self, task: harness.AttackTask, eps: float) -> Tensor:
        images = task.random_start(eps, 0, torch.arange(len(task.images)))
        for step in range(self.steps):

            def loss(logits: Tensor, masks: Tensor, share: float = step / self.steps / 2) -> Tensor:
                weights = torch.where(logits.argmax(1) == masks, 1 - share, share)
                losses = functional.cross_entropy(logits, masks, ignore_index=-1, reduction="none")
                return (weights * losses).mean((1, 2))

            gradient = task.model.differentiate(images, loss, task.labels)[2]
            moved = images + self.step_share * eps * gradient.sign()
            images = task.threat.project(moved, task.images, eps)
        return images


class AlmaProx(harness.Attack):
    """adv-lib's ℓ∞ attack on segmenters. It seeks a small norm, so its result is clipped to ε."""

    traits = _TRAITS

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def perturb(self, task: harness.AttackTask, eps: float) -> Tensor:
        load_adv_lib()  # This makes adv-lib importable without visdom.
        attack = importlib.import_module("adv_lib.attacks.segmentation").alma_prox
        masks = task.labels >= 0
        images = attack(task.model.module, task.images, task.labels, masks, num_steps=self.steps)
        return task.threat.project(images.detach(), task.images, eps)


class _DetrWithLosses(nn.Module):
    """DETR in torchvision's convention, in which training mode returns the losses, as ART needs."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = importlib.import_module("transformers").DetrForObjectDetection.from_pretrained(
            DETR
        )
        self.detr.requires_grad_(False)

    def forward(self, images: Any, targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        from torchvision.ops import box_convert
        from torchvision.transforms.functional import normalize, resize

        batch = torch.stack(list(images))
        scale = torch.tensor([batch.shape[3], batch.shape[2]] * 2)
        labels = [
            {
                "class_labels": t["labels"],
                "boxes": box_convert(t["boxes"] / scale, "xyxy", "cxcywh"),
            }
            for t in targets
        ]
        resized = resize(batch, DETR_SIDE, max_size=round(DETR_SIDE * 1333 / 800))
        pixels = normalize(resized, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return {"loss": self.detr.eval()(pixels, labels=labels).loss}


class ArtPGD(harness.Attack):
    """ART's PGD on DETR's own training loss, given the true boxes."""

    traits = _TRAITS

    def __init__(self, steps: int, step_share: float) -> None:
        self.steps, self.step_share, self.network = steps, step_share, _DetrWithLosses()

    def perturb(self, task: harness.AttackTask, eps: float) -> Tensor:
        from art.attacks.evasion import ProjectedGradientDescent
        from art.estimators.object_detection import PyTorchObjectDetector

        detector = PyTorchObjectDetector(
            self.network,
            tuple(task.images.shape[1:]),
            clip_values=(0, 1),
            attack_losses=("loss",),
            device_type="cpu",
        )
        attack = ProjectedGradientDescent(
            detector, np.inf, eps, self.step_share * eps, max_iter=self.steps, verbose=False
        )
        truth = [rows[rows[:, 4] >= 0].numpy() for rows in task.labels]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].astype(np.int64)} for rows in truth]
        return torch.from_numpy(attack.generate(task.images.numpy(), targets))


def register() -> None:
    for name, attack in {"segpgd": SegPGD, "alma-prox": AlmaProx, "art-pgd": ArtPGD}.items():
        harness.register_attack(name, attack)
