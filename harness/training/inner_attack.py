"""The inner maximisation of adversarial training, for each kind of threat model.

Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant to Adversarial
Attacks", ICLR 2018. https://arxiv.org/abs/1706.06083

The attacks of an evaluation stop once an image is misclassified, and are seeded by image. Training
needs the highest loss that a few steps can reach, and a new random start in every epoch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.core.tensors import pick
from harness.core.threat import Ball, Threat
from harness.toolkit import Enumerable, PixelSet

Objective = Callable[[Tensor], Tensor]
"""A function from a batch of images to the loss of each."""
SEARCHABLE = (Ball, PixelSet, Enumerable)
"""The kinds of threat model that `maximise` can search."""
_CANDIDATES_PER_STEP = 3
"""A step with a gradient costs about as much as trying this many candidates without one."""


def maximise(
    objective: Objective, threat: Threat, images: Tensor, eps: float, step_sizes: Sequence[float]
) -> Tensor:
    """Return a version of each image that is within the budget and has a high loss.

    Args:
        objective: The loss to raise.
        threat: A threat model of one of the `SEARCHABLE` kinds.
        images: The clean images.
        eps: The budget.
        step_sizes: The length of each step, as a multiple of the largest change that is allowed.
    """
    if isinstance(threat, Ball):
        return _pgd(objective, threat, images, eps, step_sizes)
    if isinstance(threat, PixelSet):
        return _sparse_pgd(objective, threat, images, eps, step_sizes)
    assert isinstance(threat, Enumerable)
    return _worst_of_k(objective, threat, images, eps, _CANDIDATES_PER_STEP * len(step_sizes) + 1)


def across_the_ball(steps: int) -> list[float]:
    """Return equal step sizes that can just cross the ball, from any random start."""
    return [2 / steps] * steps


def _pgd(
    objective: Objective, ball: Ball, images: Tensor, eps: float, step_sizes: Sequence[float]
) -> Tensor:
    start = ball.random_step(2 * torch.rand_like(images) - 1)
    iterate = ball.project(images + eps * start, images, eps)
    for size in step_sizes:
        _, gradient = _loss_and_gradient(objective, iterate)
        iterate = ball.project(iterate + size * eps * ball.steepest(gradient, iterate), images, eps)
    return iterate


def _sparse_pgd(
    objective: Objective, threat: PixelSet, images: Tensor, eps: float, step_sizes: Sequence[float]
) -> Tensor:
    """Optimise a colour for every pixel, and apply it where the gradients so far promise the most.

    The split into colours and a mask is that of Zhong et al. (2024),
    https://arxiv.org/abs/2405.05075. A new mask may lower the loss, so the best iterate is kept.
    """
    if eps < 1:
        return images
    colours, promise = torch.rand_like(images), torch.zeros_like(images[:, :1])
    iterate = torch.where(threat.choose(torch.rand_like(promise), eps), colours, images)
    iterates, losses = [], []
    for size in step_sizes:
        loss, gradient = _loss_and_gradient(objective, iterate)
        iterates.append(iterate)
        losses.append(loss)
        colours = (colours + size * gradient.sign()).clamp(0, 1)
        promise = promise + (gradient * (colours - images)).sum(1, keepdim=True)
        iterate = torch.where(threat.choose(promise, eps), colours, images)
    with torch.no_grad():
        best = torch.stack([*losses, objective(iterate)]).argmax(0)
    return torch.stack([*iterates, iterate])[best, torch.arange(len(images), device=best.device)]


@torch.no_grad()
def _worst_of_k(
    objective: Objective, threat: Enumerable, images: Tensor, eps: float, k: int
) -> Tensor:
    """Take the worst of k random candidates, as Engstrom et al. (2019) do for rotations."""
    candidates = threat.candidates(eps).to(images.device)
    worst, highest = images, images.new_full((len(images),), -torch.inf)
    for _ in range(k):
        drawn = torch.randint(len(candidates), (len(images),), device=images.device)
        changed = threat.realize(images, candidates[drawn], eps).images
        loss = objective(changed)
        worst, highest = pick(loss > highest, changed, worst), highest.maximum(loss)
    return worst


def _loss_and_gradient(objective: Objective, images: Tensor) -> tuple[Tensor, Tensor]:
    images = images.detach().requires_grad_()
    loss = objective(images)
    (gradient,) = torch.autograd.grad(loss.sum(), images)
    return loss.detach(), gradient
