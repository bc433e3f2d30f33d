"""The Square Attack: random search with square-shaped updates, on the model's scores alone.

Andriushchenko, Croce, Flammarion and Hein (2020), "Square Attack: a query-efficient black-box
adversarial attack via random search": https://arxiv.org/abs/1912.00049. Its Algorithm 1 is
`RandomSearch.advance` in random_search.py, Algorithm 2 is `_LinfSquares.sample`, and Algorithm 3 is
`_L2Squares._move_mass`. "The reference" below is AutoAttack's version, as pyautoattack packages it.

Departures from both the paper and the reference:

- A targeted attack maximises the target's margin over all other classes, so that one value both
  ranks candidates and shows success. The paper and the reference minimise its cross-entropy.
- Under ℓ∞, if an update would leave an image as it is, its signs are flipped, which saves a query.
  The authors' original code draws the signs again, and the reference spends the query.
- Under ℓ2, only odd steps follow Algorithm 3. Even steps add η to one square and empty no other.
  This is our own step, for the time when most squares hold a perturbation that is worth keeping.
- Under ℓ2, both halves of η have the same sign in half of the steps, so that a step can also
  brighten or darken a whole square.
- Under ℓ2, the norms in Algorithm 3 are taken over all channels together, so that mass can move
  between channels. The paper treats each channel separately.
- Under ℓ2, less of the budget is lost to clipping. An update leaves out the values that are already
  at 0 or 1 and that it would push further, and the perturbation is clipped both before and after
  it is scaled to norm ε. The reference clips only afterwards.

Departures from the paper that follow the reference:

- The first p is always 0.8, so that no model needs tuning. The paper chooses it for each data set.
- An image may be oblong. The paper's w² is then its area, and h is at most its shorter side.
- Under ℓ2, the schedule of p is not rescaled to the number of queries, because small squares move
  too little mass for a short run.
- Under ℓ2, the side h is odd and at least 3, so that η has a centre.

Departures from the reference:

- All images share the random numbers of a step, so that no result depends on the batch. The
  reference also shares the squares, but draws the start and the ℓ2 signs for each image.
- A square may touch the bottom and right edges, as in the paper. The reference omits those places.
- The steps are counted from 1, as in the paper, so under ℓ2 p halves one query earlier.
- Under ℓ∞, the schedule of p is rescaled to the number of queries, as in the paper, so that a
  short run still reaches the small squares.
- Under ℓ2, η is scaled only as a whole, as Algorithm 3 writes it. The reference first scales each
  of its two halves to norm 1.

Under ℓ1, `_L1Squares` is our own sampling distribution. It builds on the ℓ1 Square Attack of Croce
and Hein (2021), https://arxiv.org/abs/2103.01208, which adapts Algorithm 3 and projects exactly
onto the intersection of the ball with [0, 1]. We project onto the same set, by bisection, and
change the rest:

- The squares are flat and their size follows ε, because a good ℓ1 perturbation changes few pixels
  by a large amount. For the same reason the start is projected noise, and not a grid of patterns.
- Squares are drawn from where each image's perturbation lies. Most of an image is unchanged, and
  emptying a square there would free no budget.
"""

import math
from bisect import bisect_left
from functools import cache

import numpy as np
import torch
from torch import Tensor

from harness import AttackTask, Traits
from harness.attacks.score_based.random_search import RandomSearch, RandomSearchAttack
from harness.threats.l1 import L1
from harness.toolkit import movable, per_image, pick

# p is the share of the pixels that a square covers. The reference starts from this value, and
# halves p after each of these iterations, in a run of 10,000.
_P_INIT = 0.8
_P_HALVED_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_SCHEDULE_LENGTH = 10_000
_L2_TILES_PER_SIDE = 5  # The ℓ2 start has as many tiles as in the reference.

# The remaining values are our choices.
_L2_ADDED_NORM = 0.7  # A pattern added to an h × h square has this multiple of ε h / w as its norm.
_L1_START_NOISE = 3  # The start is the projection of uniform noise of this amplitude.
_L1_FIRST_AREA = 0.6  # The largest square has 0.6 ε pixels at first, and its side shrinks linearly.
_L1_NEARBY_CHANCE = 0.5  # With this chance, the new square lies beside a changed pixel.
_L1_NEARBY_PIXELS = 2  # Its centre is then at most this many rows and columns away.
_L1_EMPTYING_CHANCE = 0.7  # With this chance, a second square is emptied.
_L1_CHANNEL_CHANCE = 0.5  # With this chance, the new square changes a given channel.
# The amount that is added to a square comes from this range. The projection takes some of it away,
# so amounts above 1 are needed to drive a pixel to 0 or 1.
_L1_PUSH_RANGE = (0.6, 3.0)
# A step scales the perturbation up by this factor. The projection then subtracts one amount from
# every change, which zeroes the smallest changes and frees their budget.
_L1_GROWTH = 1.2


class Square(RandomSearchAttack):
    """One run of the Square Attack, which an image leaves as soon as it is broken.

    Args:
        queries: The number of candidates that are tried for each image and budget, after the
            start. The default is AutoAttack's. A random model is asked several times about each
            candidate, and each time counts as a query.
    """

    traits = Traits({"scores"}, ("linf", "l2", L1), iterative=True, stops_at_boundary=True)
    _is_by_image = True

    def run_class(self, task: AttackTask) -> type[RandomSearch]:
        return {"linf": _LinfSquares, "l1": _L1Squares}.get(task.threat.norm, _L2Squares)


class _Squares(RandomSearch):
    """The draws that the ℓ∞ and ℓ2 attacks share.

    `threat.to_pixels` is the identity unless ε is given in each channel's standard deviations.
    """

    task: AttackTask

    def side_length(self, iteration: float) -> int:
        """Return h, the positive integer nearest to √(p w²)."""
        height, width = self.clean.shape[2:]
        p = _P_INIT / 2 ** bisect_left(_P_HALVED_AFTER, iteration)
        return min(max(round(math.sqrt(p * height * width)), 1), height, width)

    def random_window(self, side: int) -> tuple[slice, slice, slice, slice]:
        """Return the index of a square whose corner (r, s) is uniform in {0, …, w − h}²."""
        top, left = (int(self.random.integers(size - side + 1)) for size in self.clean.shape[2:])
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)

    def random_signs(self, columns: int = 1) -> Tensor:
        """Return a uniform draw from {−1, 1} for each channel and column."""
        signs = 2 * self.random.integers(2, size=(self.clean.shape[1], 1, columns)) - 1
        return self.as_tensor(signs)


class _LinfSquares(_Squares):
    def initialise(self) -> Tensor:
        """Add vertical stripes of width 1, each with a random colour from {−ε, ε}^c."""
        stripes = self.task.threat.to_pixels(self.eps * self.random_signs(self.clean.shape[3]))
        return (self.clean + stripes).clamp_(0, 1)

    def sample(self, step: int) -> Tensor:
        """Apply Algorithm 2, and project the result onto the ball and [0, 1]."""
        side = self.side_length(step * _SCHEDULE_LENGTH / self.steps)
        window = self.random_window(side)
        # The paper adds ρ ∈ {−2ε, 2ε} to each channel of the square. Projecting x̂ + ρ onto the
        # ball always gives x ± ε, so the code writes that value directly.
        shift = self.task.threat.to_pixels(self.eps * self.random_signs())
        square = (self.clean[window] + shift).clamp_(0, 1)
        opposite = (self.clean[window] - shift).clamp_(0, 1)
        is_unchanged = (square == self.current[window]).flatten(1).all(1)
        candidates = self.current.clone()
        candidates[window] = pick(is_unchanged, opposite, square)
        return candidates


class _L2Squares(_Squares):
    def initialise(self) -> Tensor:
        """Tile the image with a centred grid of random patterns ρη."""
        height, width = self.clean.shape[2:]
        side = max(min(height, width) // _L2_TILES_PER_SIDE, 1)
        nu = torch.zeros_like(self.clean[:1])
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                nu[..., top : top + side, left : left + side] = self._random_pattern(side)
        return self._apply(self._scale(nu, self.eps))

    def sample(self, step: int) -> Tensor:
        side = self.side_length(step)
        odd_side = side if side % 2 else side + 1
        side = min(max(odd_side, 3), *self.clean.shape[2:])
        return self._apply(self._move_mass(side) if step % 2 else self._add_pattern(side))

    def _move_mass(self, side: int) -> Tensor:
        """Return the perturbation ν after Algorithm 3, which moves mass from W₂ to W₁."""
        nu = self.current - self.clean  # ν ← x̂ − x.
        window_1 = self.random_window(side)
        window_2 = self.random_window(side)
        # ν_temp ← ρη / ‖η‖₂ + ν_W₁ / ‖ν_W₁‖₂.
        nu_temp = self._scale(self._random_pattern(side), 1) + self._scale(nu[window_1], 1)
        # ε_avail² ← ‖ν_{W₁∪W₂}‖₂² + ε_unused², where ε_unused² = ε² − ‖ν‖₂². That sum equals
        # ε² − ‖ν‖₂² once both windows are empty.
        nu[window_1] = nu[window_2] = 0
        eps_avail = (self.eps**2 - self.task.threat.size(nu).square()).clamp_min(0).sqrt()
        # ν_W₂ ← 0, and ν_W₁ ← ε_avail ν_temp / ‖ν_temp‖₂.
        nu[window_1] = self._scale(movable(nu_temp, self.clean[window_1]), eps_avail)
        return nu

    def _add_pattern(self, side: int) -> Tensor:
        """Return the perturbation ν with a pattern added to one square. This step is our own."""
        nu = self.current - self.clean
        window = self.random_window(side)
        # If ε were spread evenly over the image, the square's part would have the norm ε h / w.
        even_share = self.eps * side / math.sqrt(math.prod(self.clean.shape[2:]))
        pattern = movable(self._random_pattern(side), self.current[window])
        nu[window] += self._scale(pattern, _L2_ADDED_NORM * even_share)
        return nu

    def _apply(self, nu: Tensor) -> Tensor:
        """Return x + ν, scaled to norm ε and clipped to [0, 1]."""
        nu = (self.clean + nu).clamp_(0, 1) - self.clean
        return (self.clean + self._scale(nu, self.eps)).clamp_(0, 1)

    def _scale(self, nu: Tensor, norm: Tensor | float) -> Tensor:
        """Scale each image's perturbation to this ℓ2 norm, taken over all channels."""
        return nu * per_image(norm / self.task.threat.size(nu).clamp_min(1e-12))

    def _random_pattern(self, side: int) -> Tensor:
        """Return ρη, with η transposed in half of the draws and a sign ρ for each channel."""
        eta = _eta(side, self.clean.device)
        is_transposed, has_one_sign = self.random.integers(2, size=2)
        if is_transposed:
            eta = eta.T
        if has_one_sign:
            eta = eta.abs()
        return self.task.threat.to_pixels(eta * self.random_signs())[None]


@cache
def _eta(side: int, device: torch.device) -> Tensor:
    """Return the paper's h × h pattern η: a positive peak above a negative one.

    Each peak falls off in concentric rectangles. With n = ⌊h / 2⌋, an entry that lies m rectangles
    from the centre of its peak has the value Σ_{k=0}^{n−m} 1 / (n + 1 − k)².
    """
    n = side // 2
    value_at_distance = np.cumsum(1 / np.arange(n + 1, 0, -1) ** 2)[::-1]

    def peak(height: int) -> np.ndarray:
        row, column = np.ogrid[:height, :side]
        distance = np.maximum(abs(row - height // 2), abs(column - n))
        return np.asarray(value_at_distance[distance])

    pattern = np.concatenate([peak(n), -peak(side - n)])
    return torch.from_numpy(pattern).to(device, torch.float32)


class _L1Squares(RandomSearch):
    """A step pushes a small square towards 0 or 1, often empties another, and projects."""

    task: AttackTask

    def initialise(self) -> Tensor:
        noise = self.random.uniform(-_L1_START_NOISE, _L1_START_NOISE, self.clean.shape[1:])
        return self.project(self.clean + self.as_tensor(noise.astype(np.float32)))

    def sample(self, step: int) -> Tensor:
        random, delta = self.random, self.current - self.clean
        largest_side = math.sqrt(_L1_FIRST_AREA * self.eps) * (1 - step / self.steps)
        side = max(math.ceil(largest_side * random.random()), 1)
        cumulative_mass = delta.abs().sum(1).flatten(1).cumsum(1)

        if random.random() < _L1_NEARBY_CHANCE:
            row, column = self._random_changed_pixel(cumulative_mass)
            down, across = map(int, random.integers(-_L1_NEARBY_PIXELS, _L1_NEARBY_PIXELS + 1, 2))
            row, column = row + down, column + across
        else:
            row, column = (delta.new_full((1, 1), int(random.integers(n))) for n in delta.shape[2:])
        square = self._square_mask(row, column, side)
        if random.random() < _L1_EMPTYING_CHANCE:
            delta *= ~self._square_mask(*self._random_changed_pixel(cumulative_mass), side)
        return self.project(self.clean + _L1_GROWTH * delta + self._random_push(square) * square)

    def _random_changed_pixel(self, cumulative_mass: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a row and a column for each image, in proportion to the perturbation there."""
        quantile = cumulative_mass[:, -1:] * self.random.random()
        index = (cumulative_mass < quantile).sum(1, keepdim=True)
        return index // self.clean.shape[3], index % self.clean.shape[3]

    def _square_mask(self, row: Tensor, column: Tensor, side: int) -> Tensor:
        """Return a mask of the square with this centre, for each image."""

        def covered(centre: Tensor, length: int) -> Tensor:
            offsets = torch.arange(length, device=centre.device) - centre.clamp(0, length - 1)
            return (offsets >= -(side // 2)) & (offsets < side - side // 2)

        height, width = self.clean.shape[2:]
        return covered(row, height)[:, None, :, None] & covered(column, width)[:, None, None, :]

    def _random_push(self, square: Tensor) -> Tensor:
        """Draw a change for some channels. The direction with more room in [0, 1] is likelier."""
        random, channels = self.random, self.clean.shape[1]
        is_pushed = random.random((channels, 1, 1)) < _L1_CHANNEL_CHANCE
        is_pushed[random.integers(channels)] = True
        sizes = self.as_tensor((is_pushed * random.uniform(*_L1_PUSH_RANGE)).astype(np.float32))
        brightness = (self.clean * square).sum((2, 3), True) / square.sum((2, 3), True)
        upwards = self.as_tensor(random.random((channels, 1, 1), np.float32)) >= brightness
        return torch.where(upwards, sizes, -sizes)
