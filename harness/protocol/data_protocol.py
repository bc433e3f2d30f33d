"""The protocol for one data set: its threat models, their budgets, and the images to use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from harness.config.budgets import parse_budgets
from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.threat import Threat
from harness.data.splits import Dataset, Indices, Split, hold_out, shuffled
from harness.protocol.attacks import identity
from harness.protocol.presets import PAPER_SWEEP, QUICK_SAMPLES, has_paper_sweep
from harness.protocol.threats import AskedThreat, in_units_of
from harness.records.schema import CALIBRATION, CLEAN, OOD

_CALIBRATION_IMAGES = 2000
"""At most this many clean images set a detector's threshold. We chose it so that the standard
error of a 5% false-alarm rate is half a point; more images would only cost time."""
_ENOUGH_SPARE_IMAGES = 500
"""This many unevaluated test images are enough to set a threshold on. We chose it so that the
standard error of a 5% false-alarm rate is one point."""


@dataclass(frozen=True)
class Selection:
    """A selection is some images of one split."""

    split_name: str
    split: Split
    indices: Indices
    cuts: tuple[int, ...] = ()
    """The positions in `indices` at which a work item's slice must end."""


@dataclass(frozen=True, eq=False)
class Sweep:
    """A sweep is one threat model with its budgets for one data set."""

    threat: Threat
    threat_identity: str
    budgets: tuple[float, ...]
    may_add_budgets: bool = False
    """True if the user gave no budgets, so the budget search may add some."""
    found: tuple[float, ...] = ()
    """The budgets that the budget search has added."""

    def with_budgets(self, found: Iterable[float]) -> "Sweep":
        added = tuple(sorted({*self.found, *(set(found) - set(self.budgets))}))
        return replace(self, budgets=tuple(sorted({*self.budgets, *added})), found=added)

    def check_budgets(self, data: DatasetInfo) -> None:
        for eps in reversed(self.budgets):
            self.threat.check_budget(eps, data)


@dataclass(frozen=True)
class Protocol:
    data: Dataset
    sweeps: tuple[Sweep, ...]
    units: str
    unattacked: dict[str, Selection]
    """The clean images, and any calibration and out-of-distribution images, by record name."""
    validation: Selection | None = None
    """If set, a model that the harness trains is calibrated on these held-out training images."""
    ood: Dataset | None = None
    seeds: int = 1
    """The number of times that each model is trained."""
    fitting: Selection | None = None
    """Under `--universal`, the images on which the perturbation is fitted. None is evaluated."""

    @property
    def name(self) -> str:
        return self.data.info.name

    @property
    def threats(self) -> list[Threat]:
        return [sweep.threat for sweep in self.sweeps]

    @property
    def indices(self) -> Indices:
        """The evaluated test images, in a seeded random order."""
        return self.unattacked[CLEAN].indices

    @property
    def cuts(self) -> tuple[int, ...]:
        return self.unattacked[CLEAN].cuts

    def unattacked_for(self, *, is_trained_here: bool) -> dict[str, Selection]:
        """Return the unattacked images for a model.

        Only a model that the harness trains is calibrated on the validation images. Any other may
        have been trained on them, which would bias its thresholds.
        """
        if is_trained_here and self.validation:
            return self.unattacked | {CALIBRATION: self.validation}
        return self.unattacked

    def first(self, count: int, cuts: Sequence[int] = ()) -> "Protocol":
        """Return the protocol for the first `count` images, with the same calibration images."""
        shortened = {
            name: replace(selection, indices=selection.indices[:count], cuts=tuple(cuts))
            for name, selection in self.unattacked.items()
            if name != CALIBRATION
        }
        return replace(self, unattacked=self.unattacked | shortened)


def make_protocol(
    settings: Settings, asked: Sequence[AskedThreat], data: Dataset, ood: Dataset | None
) -> Protocol:
    # A run has one unit, so the paper's normalised budgets apply only if ℓ∞ is the only threat.
    is_alone = len(asked) == 1 and not asked[0].budgets
    as_in_paper = is_alone and not settings.runs_standard and has_paper_sweep(asked[0].threat)
    units = settings.eps_units or ("normalized" if as_in_paper else "pixel")
    sweeps = tuple(
        _make_sweep(settings, threat, data, units, as_in_paper=as_in_paper) for threat in asked
    )

    order = shuffled(len(data.test), settings.seed)
    fitting = None
    if settings.universal:
        order, fitting = _set_aside_fitting_images(data, order)
    indices = order[: sample_size(settings)]
    unattacked = {CLEAN: Selection("test", data.test, indices)}
    validation = None
    if settings.scores_signals:
        # The last images set the thresholds, so a run that is cut short has some left to score.
        evaluated = indices[::-1].copy()
        spare = order[len(indices) :]
        unattacked[CALIBRATION] = _choose_calibration(data, evaluated, spare)
        validation = _choose_validation(data, evaluated, spare)
    if ood:
        chosen = shuffled(len(ood.test), settings.seed)[: len(indices)]
        unattacked[OOD] = Selection(OOD, ood.test, chosen)
    return Protocol(data, sweeps, units, unattacked, validation, ood, fitting=fitting)


def _set_aside_fitting_images(data: Dataset, order: Indices) -> tuple[Indices, Selection]:
    """Return the test images that remain, and the training images or else half of the others."""
    if data.train:
        return order, Selection("train", data.train, shuffled(len(data.train), 0))
    if not (half := len(order) // 2):
        raise InputError(
            f"--universal needs images to fit on, and {data.info.name} has one image and no "
            "training split. Add one."
        )
    return order[:-half], Selection("test", data.test, order[-half:])


def sample_size(settings: Settings) -> int | None:
    quick = QUICK_SAMPLES[settings.preset or "paper"]
    return settings.samples or (quick if settings.quick else None)


def _make_sweep(
    settings: Settings, asked: AskedThreat, data: Dataset, units: str, *, as_in_paper: bool
) -> Sweep:
    threat, budgets = asked.threat, asked.budgets
    if units == "normalized":
        threat = in_units_of(threat, data.info.std)
        if asked.wants_defaults and not as_in_paper:
            raise InputError(
                "This preset's budgets are in pixel units. Give --eps with --eps-units."
            )
    if as_in_paper:
        budgets = PAPER_SWEEP
    elif asked.wants_defaults:
        budgets = parse_budgets([*budgets, *threat.default_budgets(data.info)])
    may_add_budgets = settings.runs_standard and not asked.budgets
    sweep = Sweep(threat, identity(threat), budgets, may_add_budgets)
    # Image files get their size from each model, so those budgets are checked once it is built.
    if not (threat.depends_on_size and data.test.can_be_framed):
        sweep.check_budgets(data.info)
    return sweep


def _choose_calibration(data: Dataset, evaluated: Indices, spare: Indices) -> Selection:
    """Choose the clean test images that set detector thresholds. No rate is scored on them."""
    half = len(evaluated) // 2
    chosen = spare if len(spare) >= min(_ENOUGH_SPARE_IMAGES, max(half, 1)) else evaluated[:half]
    return Selection("test", data.test, chosen[:_CALIBRATION_IMAGES])


def _choose_validation(data: Dataset, evaluated: Indices, spare: Indices) -> Selection | None:
    """Choose the images that training holds out, unless there are enough spare test images."""
    if not data.train:
        return None
    held_out = hold_out(data.train)[1]
    if len(spare) >= min(_ENOUGH_SPARE_IMAGES, max(len(held_out), len(evaluated) // 2)):
        return None
    return Selection("train", data.train, held_out[:_CALIBRATION_IMAGES])
