"""What the settings mean for one data set: the threat, its budgets, and which images are used."""

from dataclasses import dataclass

from harness.config.budgets import parse_budgets
from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.core.threat import Threat
from harness.data.splits import Dataset, Indices, Split, hold_out, shuffled
from harness.planning.attacks import identity
from harness.planning.presets import PAPER_SWEEP, QUICK_SAMPLES, has_paper_sweep
from harness.planning.threats import in_units_of
from harness.records.schema import CALIBRATION, CLEAN, OOD

_CALIBRATION_IMAGES = 2000
_ENOUGH_SPARE_IMAGES = 500


@dataclass(frozen=True)
class Selection:
    """Some images of one split."""

    split_name: str
    split: Split
    indices: Indices


@dataclass(frozen=True)
class Protocol:
    data: Dataset
    threat: Threat
    threat_identity: str
    budgets: tuple[float, ...]
    units: str
    unattacked: dict[str, Selection]
    """The clean images, and those for calibration and from other data if the run has them."""

    @property
    def name(self) -> str:
        return self.data.info.name

    @property
    def indices(self) -> Indices:
        """The evaluated test images, in a seeded random order."""
        return self.unattacked[CLEAN].indices


def protocol_for(
    settings: Settings, threat: Threat, data: Dataset, ood: Dataset | None
) -> Protocol:
    sweep = has_paper_sweep(settings.preset, threat) and not settings.budgets
    units = settings.eps_units or ("normalized" if sweep else "pixel")
    if units == "normalized":
        threat = in_units_of(threat, data.info.std)
        if not (settings.budgets or sweep):
            raise InputError(
                "This preset's budgets are in pixel units. Give --eps with --eps-units."
            )
    budgets = settings.budgets or (
        PAPER_SWEEP if sweep else parse_budgets(threat.default_budgets(data.info))
    )
    for eps in reversed(budgets):
        threat.check_budget(eps, data.info)

    samples = settings.samples or (QUICK_SAMPLES[settings.preset] if settings.quick else None)
    order = shuffled(len(data.test), settings.seed)
    indices = order[:samples]
    unattacked = {CLEAN: Selection("test", data.test, indices)}
    if not settings.no_detection:
        unattacked[CALIBRATION] = _calibration(data, indices, spare=order[len(indices) :])
    if ood:
        chosen = shuffled(len(ood.test), settings.seed)[: len(indices)]
        unattacked[OOD] = Selection(OOD, ood.test, chosen)
    return Protocol(data, threat, identity(threat), budgets, units, unattacked)


def _calibration(data: Dataset, evaluated: Indices, spare: Indices) -> Selection:
    """Clean images to set detector thresholds on. Rates are never scored on these."""
    validation = hold_out(data.train)[1] if data.train else spare[:0]
    # Spare test images are best: a pretrained model may have seen the validation images.
    if len(spare) >= min(_ENOUGH_SPARE_IMAGES, max(len(validation), len(evaluated) // 2, 1)):
        return Selection("test", data.test, spare[:_CALIBRATION_IMAGES])
    if data.train and len(validation):
        return Selection("train", data.train, validation[:_CALIBRATION_IMAGES])
    return Selection("test", data.test, evaluated[: min(len(evaluated) // 2, _CALIBRATION_IMAGES)])
