"""Auto-PGD (APGD), as AutoAttack runs it: APGD-CE, and then targeted APGD on the DLR loss.

Croce and Hein (2020), "Reliable evaluation of adversarial robustness with an ensemble of diverse
parameter-free attacks": https://arxiv.org/abs/2003.01690. `APGDRun` is its Algorithm 1.

Croce and Hein (2021), "Mind the box: ℓ1-APGD for sparse adversarial attacks on image classifiers":
https://arxiv.org/abs/2103.01208. `L1APGDRun` is its Algorithm 1, in the multi-ε form.

`APGD.search` decides which runs are made. `Best.pursue`, in the toolkit, is the loop over the
iterations: it calls a run's `advance` for k = 0, …, N_iter. "The reference" below is the authors'
code, as pyautoattack packages it. Under ℓ∞ and ℓ2, tests/attacks/test_references.py compares the
iterates of the two. Under ℓ1 they differ, as the lists below say.

`task.past_boundary` asks an attack to go on raising the loss of an image that it has broken. It is
set if a detector's signals are scored, if the model is random, or by `--full-budget`.

Departures from both the papers and the reference:

- Cross-entropy is replaced by the log-odds log((1 − p_y) / p_y), whose gradient cannot round to
  zero on a confident image. The log-odds rank iterates as cross-entropy does, and have the same
  gradient direction, so a deterministic model gets the same iterates. A random model may not,
  because the two losses weight its draws differently.
- There is no untargeted DLR loss, which AutoAttack uses only for random models, in place of the
  costlier targeted runs. Here a random model gets the same runs as any other, with losses and
  gradients averaged over its draws.
- An image leaves its runs once it is misclassified, which saves passes. The reference finishes the
  run. Under `task.past_boundary`, the first run takes every image and all runs are finished.
- The result is the iterate with the highest margin in any run, not x_max, because the audit reads
  the margins of unbroken images. x_max serves only as the point to restart from.
- With fewer than four classes the denominator of the DLR loss is undefined, and is left out.
- Under `--target`, the first run maximises the log-odds of the target. The one targeted run then
  maximises z_t − max_{i≠t} z_i, because the DLR loss asks only that the target beat the label.
- Under ℓ1, `targets` is 9 by default, as under the other norms. AutoAttack takes 5 there.
- Under ℓ1, `L1.project` approximates the exact projection by bisection, which is faster than the
  paper's sort.

Departures from the papers that follow the reference, because published figures come from it:

- Condition 1 has ≤ where the 2020 paper has <.
- Condition 2 is not applied at the first checkpoint.
- A checkpoint w_j replaces x^(w_j) by x_max, before the step from it. The 2020 paper takes that
  step first, and replaces x^(w_j + 1).
- Under ℓ2, P_S scales onto the ball and then clips to [0, 1], which is not the exact projection.
- Under ℓ1, the first sparsity k of a phase comes from its starting point. The 2021 paper's
  single-ε algorithm starts from k = 0.2.

Departures from the reference:

- The targeted runs of an image share a batch, where the reference makes them in turn, so that a
  few remaining images still fill a batch.
- Random starts are seeded by image, so that no result depends on the batch.
- The ℓ∞ start is uniform in the ball, as for every attack here. The reference also scales it until
  one pixel reaches ε, which changes little, because among so many pixels one is always close to ε.
- Under ℓ∞ and ℓ2, the checkpoints follow the paper's formula. The reference rounds 0.22 N_iter,
  0.03 N_iter and 0.06 N_iter down separately, and builds its intervals from those. The two agree
  for N_iter = 100, but not for every other length.
- Condition 1 compares f(x^(1)) with f(x^(0)), as in the paper. The reference compares it with 0.
- Under ℓ1, the checkpoints are 4% of the whole run apart, which is 4 steps of 100, because we take
  N_iter to be the whole run. The reference takes 4% of the current phase, which is every step, so
  its step size and sparsity adapt faster. We have not measured this difference alone, but
  docs/performance.md compares our worst case under ℓ1 with AutoAttack's.
- Under ℓ1, evaluating the start of a phase counts as a step, so that a run makes as many passes
  as under the other norms. The first two phases therefore each make one update fewer than the
  reference's. Their lengths are rounded down, where the reference rounds up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor

from harness import AttackTask, Ball, Traits
from harness.threats.l1 import L1
from harness.toolkit import (
    Best,
    SearchAttack,
    Walk,
    aimed_lead,
    aimed_odds,
    per_image,
    pick,
    require_counts,
    side_by_side,
    targeted_dlr,
)

# These two values come from section 3.1 of the 2020 paper.
_ALPHA = 0.75  # α weighs the gradient step against the momentum.
_RHO = 0.75  # ρ is the share of steps that must raise the loss between two checkpoints.

# These values are all those of the reference, which implements the 2021 paper.
_L1_RESTARTS = 5  # ℓ1-AutoAttack makes this many runs on cross-entropy.
# Each phase has a radius, as a multiple of ε, and a share of the steps.
_L1_PHASES = ((3, 0.3), (2, 0.3), (1, 0.4))
_L1_CHECKPOINT_SHARE = 0.04  # The checkpoints are this share of the steps apart.
_L1_SPARSITY_DIVISOR = 1.5  # A step moves ‖x_max − x‖₀ / 1.5 values.
_L1_SPARSITY_RATIO = 0.95  # The step size is reset if k falls below this share of its last value.
_L1_STEP_DIVISOR = 1.5  # Otherwise the step size is divided by this number.
_L1_MIN_STEP = 0.1  # η_min is this share of the radius.


class APGD(SearchAttack):
    """One run on cross-entropy (five under ℓ1), and then one run for each target class.

    Args:
        steps: The number of iterations in each run, N_iter. The default is AutoAttack's.
        targets: The number of wrong classes that get a targeted run, in the order of their clean
            logits. The default is AutoAttack's under ℓ∞ and ℓ2.
    """

    traits = Traits({"gradients"}, (Ball,), iterative=True, may_stop_early=True)
    # By default a run makes 101 forward and 101 backward passes. The 1 + 9 runs under ℓ∞ and ℓ2
    # then cost 2,020 passes, and the 5 + 9 under ℓ1 cost 2,828. This rough figure serves for both.
    passes = 2200
    _is_by_image = True

    def __init__(self, steps: int = 100, targets: int = 9) -> None:
        super().__init__()
        require_counts(steps=steps, targets=targets)
        self.steps, self.targets = steps, targets

    def search(self, task: AttackTask, eps: float, best: Best) -> None:
        is_l1 = isinstance(task.threat, L1)
        run_class = L1APGDRun if is_l1 else APGDRun
        restarts = _L1_RESTARTS if is_l1 else 1

        def random_start(rows: Tensor, stream: int) -> Tensor:
            if is_l1:  # This is standard Gaussian noise, which the run projects onto its ball.
                return task.images[rows] + math.sqrt(2) * task.uniform(stream, rows).erfinv()
            return task.random_start(eps, stream, rows)

        def run(rows: Tensor, start: Tensor, loss: Callable[..., Tensor], targets: Tensor) -> None:
            walk = run_class.for_rows(
                task, rows, eps, self.steps, start, loss=loss, targets=targets
            )
            best.pursue(walk, rows, stop_early=not task.past_boundary)

        # APGD-CE runs first. `goal.aim` holds the labels, or under --target the targets.
        for restart in range(restarts):
            rows = best.every_row() if task.past_boundary and restart == 0 else best.standing()
            run(rows, random_start(rows, restart), aimed_odds, task.goal.aim[rows])

        # Targeted APGD runs on the images that are still unbroken.
        loss = targeted_dlr if task.targets is None else partial(aimed_lead, must_win=True)
        targets = task.goal.aims(task.model.logits(task.images), self.targets)
        for group in side_by_side(task, best.standing(), len(targets)):
            starts = [random_start(rows, stream) for stream, rows in enumerate(group, restarts)]
            run(group.flatten(), torch.cat(starts), loss, targets[:, group[0]].flatten())


@cache
def checkpoints(steps: int) -> dict[int, int]:
    """Map each checkpoint w_j to its interval w_j − w_{j−1} (section 3.1 of the 2020 paper).

    The checkpoints are w_j = ⌈p_j N_iter⌉, where p_0 = 0, p_1 = 0.22 and
    p_{j+1} = p_j + max(p_j − p_{j−1} − 0.03, 0.06). The code holds p in per cent, which is exact.
    """
    intervals = {}
    previous_checkpoint = 0
    percent = increase = 22
    while percent < 100:
        checkpoint = math.ceil(percent * steps / 100)
        if checkpoint > previous_checkpoint:
            intervals[checkpoint] = checkpoint - previous_checkpoint
            previous_checkpoint = checkpoint
        increase = max(increase - 3, 6)
        percent += increase
    return intervals


@dataclass
class _Run(Walk[float]):
    """The state that both algorithms share. `clean` is x, and `current` is the iterate x^(k)."""

    loss: Callable[..., Tensor]
    """The objective f, which takes logits, labels and targets."""
    targets: Tensor
    step_size: Tensor = field(init=False)
    """The step size η of each image."""
    x_max: Tensor = field(init=False)
    """The iterate with the highest loss so far."""
    f_max: Tensor = field(init=False)
    gradient_at_max: Tensor = field(init=False)

    def evaluate(self, *, is_first: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the margin, f(x^(k)) and ∇f(x^(k)), and update x_max and f_max."""
        iterate = self.current
        logits, loss, gradient = self.task.model.differentiate(
            iterate, self.loss, self.goal.labels, self.targets
        )
        if is_first:
            self.x_max, self.f_max, self.gradient_at_max = iterate, loss, gradient
        # If f(x^(k)) > f_max, then x_max ← x^(k) and f_max ← f(x^(k)).
        higher = loss > self.f_max
        self.x_max = pick(higher, iterate, self.x_max)
        self.f_max = torch.where(higher, loss, self.f_max)
        self.gradient_at_max = pick(higher, gradient, self.gradient_at_max)
        return self.goal.margin(logits), loss, gradient


@dataclass
class APGDRun(_Run):
    """Algorithm 1 of the 2020 paper, for ℓ∞, ℓ2 and any ball that a plugin adds."""

    previous: Tensor = field(init=False)
    """The previous iterate, x^(k−1)."""
    previous_loss: Tensor = field(init=False)
    increases: Tensor = field(init=False)
    """The number of steps since the last checkpoint that raised the loss."""
    f_max_at_checkpoint: Tensor = field(init=False)
    halved_at_checkpoint: Tensor = field(init=False)

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        """Evaluate x^(k), compute x^(k+1), and return x^(k) with its margin. `step` is k."""
        x = iterate = self.current
        margin, loss, gradient = self.evaluate(is_first=step == 0)
        if step == 0:
            # The first step size is η = 2ε.
            self.step_size = torch.full_like(loss, 2 * self.eps, dtype=gradient.dtype)
            self.previous_loss = self.f_max_at_checkpoint = loss
            self.increases = torch.zeros_like(loss)
            # Counting the start as a halving turns off Condition 2 at the first checkpoint, as in
            # the reference.
            self.halved_at_checkpoint = torch.ones_like(loss, dtype=torch.bool)
        self.increases += loss > self.previous_loss
        self.previous_loss = loss

        # If k is a checkpoint and Condition 1 or 2 holds, then η ← η / 2 and x^(k) ← x_max.
        if interval := checkpoints(self.steps).get(step):
            halve = self._check_conditions(interval)
            self.step_size = torch.where(halve, self.step_size / 2, self.step_size)
            x = pick(halve, self.x_max, x)
            gradient = pick(halve, self.gradient_at_max, gradient)

        # z^(k+1) ← P_S(x^(k) + η ∇f(x^(k))). As usual in PGD, the step follows the direction of
        # steepest ascent, which is sign(∇f) under ℓ∞ and ∇f / ‖∇f‖₂ under ℓ2.
        z = self.project(x + per_image(self.step_size) * self.task.threat.steepest(gradient))
        if step == 0:
            self.current = z
        else:
            # x^(k+1) ← P_S(x^(k) + α (z^(k+1) − x^(k)) + (1 − α) (x^(k) − x^(k−1))),
            # which is rearranged here as P_S(α z^(k+1) + (1 − α) (2 x^(k) − x^(k−1))).
            self.current = self.project(z.lerp(2 * x - self.previous, 1 - _ALPHA))
        self.previous = x
        return iterate, margin

    def _check_conditions(self, interval: int) -> Tensor:
        """Return a mask of the images whose step size must halve, and start the next interval."""
        # Condition 1: at most ρ (w_j − w_{j−1}) steps since the last checkpoint raised f.
        oscillates = self.increases <= _RHO * interval
        # Condition 2: η was not halved at the last checkpoint, and f_max has not risen since.
        has_stalled = ~self.halved_at_checkpoint & (self.f_max <= self.f_max_at_checkpoint)
        self.halved_at_checkpoint = oscillates | has_stalled
        self.f_max_at_checkpoint = self.f_max
        self.increases = torch.zeros_like(self.increases)
        return self.halved_at_checkpoint

    def project(self, images: Tensor) -> Tensor:
        """Apply P_S. Under ℓ2, scale onto the ball first, because `L2.project` clips first."""
        if self.task.threat.norm == "l2":
            delta = images - self.clean
            shrink = (self.eps / self.task.threat.size(delta).clamp_min(1e-12)).clamp_max(1)
            images = self.clean + delta * per_image(shrink)
        return super().project(images)


@dataclass
class L1APGDRun(_Run):
    """Multi-ε ℓ1-APGD: Algorithm 1 of the 2021 paper at the radii 3ε, 2ε and ε in turn.

    In that paper, i counts the iterations, k is the share of the d values that a step moves, and
    x_max is called x_best. The algorithm has no momentum.
    """

    radius: float = field(init=False)
    """The radius of the current phase."""
    nonzeros: Tensor = field(init=False)
    """‖x_max − x‖₀ at the last checkpoint. The sparsity is k = `nonzeros` / (1.5 d)."""

    def advance(self, step: int) -> tuple[Tensor, Tensor]:
        phase_start, multiple = self._phase(step)
        i = step - phase_start
        if i == 0:
            # A phase starts from the projection of the last phase's x_max, with η^(0) = its radius.
            self.radius = multiple * self.eps
            self.current = self.project(self.x_max if step else self.current)
            self.step_size = self.current.new_full((len(self.current),), self.radius)
            self.nonzeros = self._count_nonzeros(self.current)
        x = iterate = self.current
        margin, _, gradient = self.evaluate(is_first=i == 0)

        if i > 0 and i % max(int(_L1_CHECKPOINT_SHARE * self.steps), 1) == 0:
            # A checkpoint sets the sparsity to k ← ‖x_max − x‖₀ / (1.5 d).
            nonzeros = self._count_nonzeros(self.x_max)
            is_sparser = nonzeros < _L1_SPARSITY_RATIO * self.nonzeros
            self.nonzeros = nonzeros
            # If k_new / k_old ≥ 0.95, then η ← max(η / 1.5, η_min).
            # Otherwise η ← η^(0), and the run restarts from x_max.
            decayed = (self.step_size / _L1_STEP_DIVISOR).clamp_min(_L1_MIN_STEP * self.radius)
            self.step_size = decayed.masked_fill(is_sparser, self.radius)
            x = pick(is_sparser, self.x_max, x)
            gradient = pick(is_sparser, self.gradient_at_max, gradient)

        # The update is x^(i+1) ← P_S(x^(i) + η s(∇f(x^(i)), k d)).
        self.current = self.project(x + per_image(self.step_size) * self._sparse_sign(gradient))
        # An iterate of the first two phases may exceed the budget, so it never counts as a result.
        return iterate, margin if multiple == 1 else torch.full_like(margin, -torch.inf)

    def project(self, images: Tensor) -> Tensor:
        """Apply P_S, where S is the intersection of the current phase's ℓ1 ball with [0, 1]^d."""
        projected: Tensor = self.task.threat.project(images, self.clean, self.radius)
        return projected

    def _phase(self, step: int) -> tuple[int, int]:
        """Return the first step of this step's phase, and its radius as a multiple of ε."""
        start = 0
        for multiple, share in _L1_PHASES[:-1]:
            end = start + int(share * self.steps)
            if step < end:
                return start, multiple
            start = end
        return start, _L1_PHASES[-1][0]

    def _sparse_sign(self, gradient: Tensor) -> Tensor:
        """Return s(∇f, k d): the signs of the k d largest entries of ∇f, scaled to ℓ1 norm 1."""
        magnitudes = gradient.flatten(1).abs()
        count = (self.nonzeros / _L1_SPARSITY_DIVISOR).ceil().long().clamp_min(1)
        threshold = magnitudes.sort(descending=True).values.gather(1, count[:, None] - 1)
        signs = gradient.sign() * (magnitudes >= threshold).view_as(gradient)
        return signs / per_image(signs.abs().sum((1, 2, 3)).clamp_min(1))

    def _count_nonzeros(self, images: Tensor) -> Tensor:
        return (images != self.clean).sum((1, 2, 3))
