"""The judge makes a proposal legal and asks the model, so no attack reports its own success.

The judge's verdict is only the model's prediction, which goes into a record. `is_broken` in
`records/schema.py` then decides from that record whether the attack succeeded. `Goal.is_met` in
`core/goal.py` is the same rule on tensors, which attacks use while they search.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.core.adapter import Prediction
from harness.core.errors import AttackError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.losses import rivals
from harness.core.threat import Ball, Legal, Threat
from harness.data.splits import Indices
from harness.engine.worker.plugin_checks import is_plugin
from harness.runtime.environment import seed_everything

_SIZE_ROUNDING = 1e-4
"""A plugin's threat model may exceed the budget by this much. It is our allowance for float32."""


def make_legal(threat: Threat, clean: Tensor, proposal: object, eps: float) -> Legal:
    """Have the threat model make a proposal legal, and check the result if it is a plugin."""
    if not isinstance(proposal, Tensor) or proposal.shape[:1] != clean.shape[:1]:
        shape = tuple(clean.shape) if isinstance(threat, Ball) else f"({len(clean)}, …)"
        got = tuple(proposal.shape) if isinstance(proposal, Tensor) else type(proposal).__name__
        raise AttackError(
            f"the attack must return a tensor of shape {shape}, with a row for each of "
            f"task.images, not {got}."
        )
    if not is_plugin(threat):
        return threat.realize(clean, proposal.detach().to(clean.device), eps)
    # The plugin gets copies, so that it cannot change the clean images in place.
    legal = threat.realize(clean.clone(), proposal.detach().to(clean.device, copy=True), eps)
    shapes = [getattr(part, "shape", None) for part in legal] if isinstance(legal, tuple) else []
    if shapes != [clean.shape, clean.shape[:1], clean.shape[:1]]:
        raise AttackError(
            f"realize of the threat '{threat.name}' must return harness.Legal(images, size, "
            "repaired): images shaped like the clean ones, and one size and one flag for each."
        )
    images, size, repaired = (part.detach().to(clean.device) for part in legal)
    if not ((images >= 0) & (images <= 1)).all():
        raise AttackError(f"the threat '{threat.name}' gave pixels outside [0, 1]. Clamp them.")
    if not (size <= eps * (1 + _SIZE_ROUNDING) + _SIZE_ROUNDING).all():
        raise AttackError(
            f"the threat '{threat.name}' gave an image of size {size.max():.4g} at ε = {eps:.4g}. "
            "Its realize must bring every proposal within the budget."
        )
    return Legal(images.to(clean), size.to(clean), repaired.bool())


def judge(
    model: FrozenModel,
    images: Tensor,
    indices: Indices | None,
    seed: int,
    with_signals: bool,
    rows: Tensor | None = None,
) -> Prediction:
    """Return the model's verdict on the images, or on the given `rows` of them.

    A random model is judged as it is deployed, on a single pass, which is seeded by the image's
    index in the data. If `indices` is None, it is judged on the mean of its draws instead. A
    smoothed model, which is the only kind with `_votes`, is always judged on the mean.
    """
    if model.adapter._votes or (model.draws > 1 and indices is None):
        return _mean_verdict(model, images, seed, with_signals, rows)
    if rows is not None:
        images = images[rows]
        indices = None if indices is None else indices[rows.cpu().numpy()]
    if model.draws == 1 or indices is None:
        return _predict(model, images, with_signals)
    single_draw, passes = replace(model, draws=1), []
    for image, index in zip(images, indices, strict=True):
        # An image gets the same draws under every attack, and no search has seen them.
        seed_everything(int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))
        passes.append(_predict(single_draw, image[None], with_signals))
    signals = {name: torch.cat([p.signals[name] for p in passes]) for name in passes[0].signals}
    return Prediction(torch.cat([p.logits for p in passes]), signals)


def expected_logits(model: FrozenModel, images: Tensor, verdict: Tensor, seed: int) -> Tensor:
    """Return the logits from which margins are computed, given the logits of the `verdict`.

    For a random model these are the mean of fresh draws. The worst case chooses among the attacks'
    images by their margins, and that choice must be independent of the verdict's luck.
    """
    if model.draws == 1 or model.adapter._votes:
        return verdict
    seed_everything(seed)
    return model.logits(images)


def _predict(model: FrozenModel, images: Tensor, with_signals: bool) -> Prediction:
    with model.judging():
        return model.predict(images) if with_signals else Prediction(model.logits(images))


def _mean_verdict(
    model: FrozenModel, images: Tensor, seed: int, with_signals: bool, rows: Tensor | None
) -> Prediction:
    """Average over draws. Draws depend on the position in the batch, so all rows are passed."""
    if votes := model.adapter._votes:
        model = replace(model, draws=max(votes, model.draws))
        with_signals = True
    seed_everything(seed)
    prediction = _predict(model, images, with_signals)
    if model.detectors and with_signals:
        # The detectors' passes use up random draws, which must not change the verdict.
        plain = replace(model, detectors={}, signals=None)
        logits = _mean_verdict(plain, images, seed, with_signals=True, rows=None).logits
        prediction = Prediction(logits, prediction.signals)
    if rows is None:
        return prediction
    signals = {name: values[rows] for name, values in prediction.signals.items()}
    return Prediction(prediction.logits[rows], signals)


def max_softmax_score(logits: Tensor) -> Tensor:
    """Return 1 − the top probability, summed over the other classes to avoid rounding to zero."""
    logits = logits.cpu().double()
    others = rivals(logits, logits.argmax(1)).logsumexp(1)
    return (others - logits.logsumexp(1)).exp()
