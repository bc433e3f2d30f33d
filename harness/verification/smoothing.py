"""`--certify smoothing`: randomised smoothing, which certifies a smoothed version of the model.

Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized Smoothing", ICML 2019.
https://arxiv.org/abs/1902.02918

The smoothed classifier g returns the class that the base classifier f gives most often under noise:

    g(x) = argmax_c P(f(x + δ) = c),    δ ~ N(0, σ²I)

If that class has a probability of at least p_A > 1/2, then g is constant within the ℓ2 radius
R = σ·Φ⁻¹(p_A). That is the paper's Theorem 1 with p_B = 1 − p_A. `Smoothing.certify` is its
procedure CERTIFY, and `Smoothing._sample_under_noise` is its SAMPLEUNDERNOISE.

Departures from the paper:

- The default is 1,000 draws and not 100,000, for speed. That limits R to 2.46σ at α = 0.001.
- Attacks on g are judged by a plain majority of votes, and not by the paper's PREDICT. PREDICT may
  abstain, and the engine needs a class for every image.
- The votes are checked for independence, which the confidence bound needs and the paper assumes.
- `clip` can bring the noisy images back into [0, 1]. The clipping is then a part of f, so the
  theorem still holds.
- The model is used as it is given. The paper trains f under the same noise.
"""

from dataclasses import replace

import numpy as np
import scipy
import torch
from torch import Tensor

from harness.core.adapter import ModelAdapter, Prediction
from harness.core.errors import InputError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.pass_counts import Tally
from harness.core.losses import predicted
from harness.runtime.environment import seed_everything
from harness.threats.l2 import L2
from harness.verification.contract import Certifier, VerificationQuery, VerificationResult
from harness.verification.independence import independent_logits, require_independence

_SELECTION_DRAWS = 100
"""The paper's n₀: the draws that select the class to certify."""
_MAX_DRAWS = 10**7
"""More draws are taken to be a mistake. We chose a hundred times the paper's n."""
_DRAWS_PER_BATCH = 100
"""The noisy copies that are made at once. This is our bound on their memory."""
_INDEPENDENCE_DRAWS = 32
"""The noisy copies with which independence is checked at each image. We chose few, for speed."""
_NO_VOTE_LOGIT = -50.0
"""The logit of a class without the vote. Any finite value with a negligible exponential serves."""


class Smoothing(Certifier):
    """Probabilistic ℓ2 certificates for the smoothed version of any model.

    Args:
        sigma: The standard deviation σ of the noise, in pixel units.
        draws: The paper's n: the noisy copies that estimate p_A for each image.
        alpha: The paper's α: the most that the chance of a wrong certificate can be, per image.
        clip: Whether to clip the noisy images to [0, 1], for a model that takes no others.
    """

    threats = (L2,)
    wraps_model = True

    def __init__(
        self, sigma: float = 0.25, draws: int = 1000, alpha: float = 0.001, clip: bool = False
    ) -> None:
        if not (0 < sigma < np.inf and draws > 0 and 0 < alpha < 0.5):
            raise InputError("smoothing needs sigma and draws above 0, and alpha from 0 to 0.5.")
        if draws > _MAX_DRAWS:
            raise InputError(
                f"smoothing:draws={draws} is too many, since each draw is a pass for every image. "
                f"Give at most {_MAX_DRAWS:,}. Cohen et al. take 100,000."
            )
        self.sigma, self.draws, self.alpha, self.clip = sigma, draws, alpha, clip

    def certify(self, query: VerificationQuery) -> VerificationResult:
        result = VerificationResult.all_unknown(query)
        base = _base_model(query.model)
        sizes = np.array([query.threat._largest_legal_size(eps) for eps in query.budgets])
        needed_radii = sizes * max(query.threat.scale)
        for row, (image, index) in enumerate(zip(query.images, query.indices, strict=True)):
            seeds = np.random.SeedSequence([query.seed, int(index)]).generate_state(3)
            noise_seed, check_seed, model_seed = map(int, seeds)
            # A model may depend on its batch only near some images, so each image is checked.
            self.check_model(query.model, image[None], _INDEPENDENCE_DRAWS, check_seed)
            seed_everything(model_seed)  # A random model draws from the global generators.
            generator = torch.Generator(image.device).manual_seed(noise_seed)
            # The class is selected on separate draws, or the bound on p_A would not hold.
            selection_votes = self._sample_under_noise(base, image, _SELECTION_DRAWS, generator)
            top_class = int(selection_votes.mode().values)
            votes = self._sample_under_noise(base, image, self.draws, generator)
            radius = self.radius(int((votes == top_class).sum()))
            result.abstained[row] = radius <= 0
            result.verified[:, row] = (needed_radii < radius) & (top_class == query.labels[row])
        return result

    def radius(self, votes: int) -> float:
        """Return R = σ·Φ⁻¹(p_A) in pixel units, for a class that has won so many of the draws.

        p_A is the one-sided Clopper–Pearson lower bound at the confidence 1 − α. The radius is 0 or
        less if p_A ≤ 1/2, which is where CERTIFY abstains.
        """
        p_a = scipy.stats.beta.ppf(self.alpha, votes, self.draws - votes + 1) if votes else 0.0
        return float(self.sigma * scipy.stats.norm.ppf(p_a))

    def wrap(self, model: FrozenModel) -> ModelAdapter:
        return Smoothed(model, self)

    def wrapped_name(self, model: str) -> str:
        return f"{model}-smoothed-{self.sigma:g}"

    def check_model(
        self, wrapped: FrozenModel, images: Tensor, count: int = _DRAWS_PER_BATCH, seed: int = 0
    ) -> None:
        """Raise `NotCovered` unless the votes on `count` noisy copies are independent."""
        copies = images[torch.arange(count, device=images.device) % len(images)]
        generator = torch.Generator(images.device).manual_seed(seed)
        noise = torch.randn(copies.shape, generator=generator, device=images.device)
        require_independence(_base_model(wrapped), self.add_noise(copies, noise.to(copies)), images)

    def add_noise(self, images: Tensor, standard_normal: Tensor) -> Tensor:
        images = images + self.sigma * standard_normal
        return images.clamp(0, 1) if self.clip else images

    def _sample_under_noise(
        self, base: FrozenModel, image: Tensor, count: int, generator: torch.Generator
    ) -> Tensor:
        """Return the base classifier's class for each of `count` noisy copies of the image."""
        votes = []
        for start in range(0, count, _DRAWS_PER_BATCH):
            size = (min(_DRAWS_PER_BATCH, count - start), *image.shape)
            noise = torch.randn(size, generator=generator, device=image.device).to(image)
            votes.append(predicted(independent_logits(base, self.add_noise(image, noise))))
        return torch.cat(votes)


class Smoothed(ModelAdapter):
    """The smoothed classifier as a random model, of which each pass is one draw of the noise.

    Attacks average a few passes, as on any random model. The judge takes the majority of `_votes`.
    """

    _votes = 256  # This is our choice. The share of a class then has a standard error under 0.032.

    def __init__(self, model: FrozenModel, method: Smoothing) -> None:
        super().__init__(model.adapter.dataset)
        self.network, self.method = model.adapter, method
        self.base = replace(model, draws=1, tally=Tally(), detectors={}, signals=None)
        self.class_names, self.framing = model.adapter.class_names, model.adapter.framing
        base_traits = model.adapter.model_traits
        preprocessing = f"Gaussian noise of {method.sigma:g}"
        if method.clip:
            preprocessing += ", clipped"
        if base_traits.preprocessing:
            preprocessing += f"; then {base_traits.preprocessing}"
        self.model_traits = replace(base_traits, preprocessing=preprocessing, notes=())
        # A model is identified by the hash of its state, so the state must include the noise.
        self.register_buffer("noise", torch.tensor([method.sigma, method.clip]))

    def forward(self, images: Tensor) -> Tensor:
        noisy = self.method.add_noise(images, torch.randn_like(images))
        return self.base._batched(lambda batch: [self.base._logits(batch)], [noisy])[0]

    def predict(self, images: Tensor) -> Prediction:
        """Return one vote as logits, whose mean softmax over many passes is the share of votes."""
        logits = self(images)
        classes = torch.arange(logits.shape[1], device=logits.device)
        return Prediction(_NO_VOTE_LOGIT * (classes != predicted(logits)[:, None]).float())


def _base_model(smoothed: FrozenModel) -> FrozenModel:
    assert isinstance(smoothed.adapter, Smoothed)
    return replace(smoothed.adapter.base, _deadline=smoothed._deadline)
