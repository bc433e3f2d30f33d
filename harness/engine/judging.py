"""The judge: it makes a proposal legal, and asks the model. No attack reports its own success."""

from dataclasses import replace

from torch import Tensor

from harness.core.adapter import Prediction
from harness.core.errors import ModelError
from harness.core.frozen_model import FrozenModel
from harness.core.losses import rivals
from harness.core.threat import Ball, Legal, Threat
from harness.engine.guarding import is_plugin
from harness.runtime.environment import seed_everything


def realized(threat: Threat, clean: Tensor, proposal: object, eps: float) -> Legal:
    """The threat's own code is checked too, because it may be a plugin's."""
    if not isinstance(proposal, Tensor) or proposal.shape[:1] != clean.shape[:1]:
        shape = tuple(clean.shape) if isinstance(threat, Ball) else f"({len(clean)}, …)"
        got = tuple(proposal.shape) if isinstance(proposal, Tensor) else type(proposal).__name__
        raise ModelError(
            f"the attack must return a tensor of shape {shape}, with a row for each of "
            f"task.images, not {got}."
        )
    if not is_plugin(threat):
        return threat.realize(clean, proposal.detach().to(clean.device), eps)
    # Copies, so that code that works in place cannot move the point it is measured from.
    legal = threat.realize(clean.clone(), proposal.detach().to(clean.device, copy=True), eps)
    shapes = [getattr(part, "shape", None) for part in legal] if isinstance(legal, tuple) else []
    if shapes != [clean.shape, clean.shape[:1], clean.shape[:1]]:
        raise ModelError(
            f"realize of the threat '{threat.name}' must return harness.Legal(images, size, "
            "repaired): images shaped like the clean ones, and one size and one flag for each."
        )
    images, size, repaired = (part.detach().to(clean.device) for part in legal)
    if not ((images >= 0) & (images <= 1)).all():
        raise ModelError(f"the threat '{threat.name}' gave pixels outside [0, 1]. Clamp them.")
    if not (size <= eps * (1 + 1e-4) + 1e-4).all():
        raise ModelError(
            f"the threat '{threat.name}' gave an image of size {size.max():.4g} at ε = {eps:.4g}. "
            "Its realize must bring every proposal within the budget."
        )
    return Legal(images.to(clean), size.to(clean), repaired.bool())


def judge(
    model: FrozenModel, images: Tensor, seed: int, with_signals: bool, rows: Tensor | None = None
) -> Prediction:
    """The verdict on these images, or on some rows of them.

    A random model gets the same draws for an image each time, or the worst case would collect its
    bad luck. They depend on the image's place, so such a model always sees all rows.
    """
    if votes := model.adapter._votes:
        model, with_signals = replace(model, draws=max(votes, model.draws)), True
    if model.draws > 1:
        seed_everything(seed)
    elif rows is not None:
        images, rows = images[rows], None
    prediction = model.predict(images) if with_signals else Prediction(model.logits(images))
    if model.draws > 1 and model.detectors and with_signals:
        # Their passes use up draws, which must not change the verdict.
        plain = replace(model, detectors={}, signals=None)
        prediction = Prediction(judge(plain, images, seed, True).logits, prediction.signals)
    if rows is None:
        return prediction
    signals = {name: values[rows] for name, values in prediction.signals.items()}
    return Prediction(prediction.logits[rows], signals)


def doubt(logits: Tensor) -> Tensor:
    """One minus the top probability, summed from the others so that it does not round to zero."""
    logits = logits.cpu().double()
    others = rivals(logits, logits.argmax(1)).logsumexp(1)
    return (others - logits.logsumexp(1)).exp()
