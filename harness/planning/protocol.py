"""What the settings and a preset mean for one data set: attacks, budgets and images."""

import math
from dataclasses import dataclass

from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.threat import Threat
from harness.data.limits import MAX_IMAGE_SIDE
from harness.data.splits import Dataset, Indices, hold_out, shuffled

PAPER_SWEEP = tuple(step / 30 for step in range(31))
_QUICK_SAMPLES = {"paper": 1000, "standard": 100}
_CALIBRATION_IMAGES = 2000
_ENOUGH_SPARE_IMAGES = 500


@dataclass(frozen=True)
class Protocol:
    budgets: tuple[float, ...]
    units: str
    threat: Threat
    indices: Indices
    """The evaluated test images, in a seeded random order."""
    calibration_split: str
    calibration_indices: Indices


def requested_attacks(settings: Settings) -> tuple[str, ...]:
    if settings.attacks:
        return settings.attacks
    if settings.preset == "paper":
        return ("fgsm", "fgsm-transfer")
    # A model trained against ℓ∞ is flat near the images, and only FAB gets across that in ℓ2.
    boundary = ("fab",) if settings.norm == "l2" else ()
    return ("noise", "fgsm", "fgsm-transfer", "pgd", "apgd", *boundary, "square", "adaptive")


def protocol_for(settings: Settings, data: Dataset) -> Protocol:
    sweep = settings.preset == "paper" and settings.norm == "linf" and not settings.eps
    units = settings.eps_units or ("normalized" if sweep else "pixel")
    if not (settings.eps or sweep) and units == "normalized":
        raise InputError("This preset's budgets are in pixel units. Give --eps with --eps-units.")
    budgets = settings.eps or (PAPER_SWEEP if sweep else _usual_budgets(data.info, settings.norm))
    scale = data.info.std if units == "normalized" else (1.0,)
    _refuse_absurd_budget(budgets[-1], min(scale), settings.norm, data.info)
    samples = settings.samples or (_QUICK_SAMPLES[settings.preset] if settings.quick else None)
    order = shuffled(len(data.test), settings.seed)
    indices = order[:samples]
    calibration = _calibration(data, indices, spare=order[len(indices) :])
    return Protocol(budgets, units, Threat(settings.norm, scale), indices, *calibration)


def _refuse_absurd_budget(eps: float, scale: float, norm: str, info: DatasetInfo) -> None:
    if norm == "linf" and eps * scale > 1:
        advice = f"For {eps:g} grey levels, write --eps {eps:g}/255 in pixel units."
        raise InputError(
            f"--eps {eps:g} is more than the whole range of a pixel, which is 0 to 1. "
            + (advice if eps <= 255 else "Give a budget such as 0.1 or 8/255.")
        )
    # A model may enlarge the images, so only a budget that fits no size of image is refused.
    values = math.prod(info.shape)
    if norm == "l2" and eps * scale > math.sqrt(max(values, 3 * MAX_IMAGE_SIDE**2)):
        raise InputError(
            f"--eps {eps:g} is far more than the ℓ2 distance from a black image to a white one, "
            f"which is {math.sqrt(values) / scale:.3g} for {info.name}. Give a budget below that."
        )


def _usual_budgets(info: DatasetInfo, norm: str) -> tuple[float, ...]:
    small = max(info.shape[1:]) <= 64
    if info.shape[0] == 1 and small:
        return (0.1, 0.3) if norm == "linf" else (1.0, 2.0)
    if norm == "linf":
        return (2 / 255, 4 / 255, 8 / 255)
    return (0.25, 0.5, 1.0) if small else (0.5, 1.0, 3.0)


def _calibration(data: Dataset, evaluated: Indices, spare: Indices) -> tuple[str, Indices]:
    """Clean images to set detector thresholds on. Rates are never scored on these."""
    validation = hold_out(data.train)[1] if data.train else spare[:0]
    # Spare test images are best: a pretrained model may have seen the validation images.
    if len(spare) >= min(_ENOUGH_SPARE_IMAGES, max(len(validation), len(evaluated) // 2, 1)):
        return "test", spare[:_CALIBRATION_IMAGES]
    if len(validation):
        return "train", validation[:_CALIBRATION_IMAGES]
    return "test", evaluated[: min(len(evaluated) // 2, _CALIBRATION_IMAGES)]
