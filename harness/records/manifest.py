"""The manifest, `run.json`: what a run was, and which record files hold its results.

The fields of these dataclasses are the stored format. They may be added to, but never renamed or
removed. `migration.py` brings the files of earlier formats to this form.
"""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import ConfigDict, PlainValidator, SkipValidation, TypeAdapter, with_config

from harness.core.scoring import Scoring
from harness.core.task_names import scoring_of
from harness.core.traits import Traits
from harness.records.hardening import Hardening

FORMAT = 8
_SEED_SEPARATOR = ", seed "
AUDIT_SIZE = 40
"""The number of survivors that the audit samples at each budget. It is our choice: the chance of
missing an image at a stage is at most 1 / (AUDIT_SIZE + 1), and the cost grows with the sample."""


@dataclass
class Diagnosis:
    """What the probe of a model found. Counts are out of `probed` images.

    The shares in the properties are our choice. Lower ones would give more models the costly
    attacks that need no gradients.
    """

    probed: int
    output: str
    logit_spread: float
    random: bool
    batch_dependent: bool
    predict_differs: bool
    zero_gradients: int
    nan_gradients: int
    unbounded_survivors: int
    """The images that a gradient attack failed to break with an unlimited budget."""
    flat_signals: list[str]
    no_derivative: str = ""
    """The message from torch about an operation that it cannot differentiate."""
    gradient_error: str = ""
    """Any other error that a backward pass raised."""
    saturated: bool = False
    """True if the scores sit at a ceiling, as they do behind a sigmoid for each class."""
    coarse: bool = False
    """True if the scores take few values or move in steps, as votes and decision trees do."""
    offers: str = "gradients"
    """The access that the model declares in its `ModelTraits`."""
    stand_in: bool = False
    """True if the model declares that its gradients come from another model."""
    inner_views: int = 0
    """The number of gradients found inside the model that differ from its own gradient."""
    uses_bpda: bool = False
    """True if the model's own code uses `harness.bpda`."""
    jump: float = 0
    """The largest margin, in logits, that was found right beside the decision boundary."""

    @property
    def is_black_box(self) -> bool:
        return self.offers != "gradients"

    @property
    def lacks_gradients(self) -> bool:
        lacking = self.zero_gradients + self.nan_gradients > 0.05 * self.probed
        return lacking or self.saturated or bool(self.gradient_error) or self.is_black_box

    @property
    def has_sound_gradients(self) -> bool:
        """Whether the gradients are the model's own and the probe found no fault in them."""
        is_indirect = self.is_black_box or self.stand_in or self.random or self.coarse
        return not (is_indirect or self.gradient_error or self.gradients_mislead)

    @property
    def gradients_mislead(self) -> bool:
        """Whether slow progress on an image says nothing about its robustness."""
        return self.lacks_gradients or self.unbounded_survivors > 0.1 * self.probed


@dataclass
class ThreatEntry:
    """A threat model's description of itself, stored so that a report needs none of its code."""

    label: str
    unit: str
    description: str
    nested: bool
    depends_on_size: bool
    adversarial: bool = True
    discrete: bool = False
    group: str | None = None
    """The name, such as "corruptions", that stood for several threat models including this one."""
    has_own_preset: bool = True
    """True for a built-in threat model, for which the preset `standard` has chosen attacks."""
    universal: bool = False
    """True if all images get one perturbation, which was fitted on other images."""


@dataclass
class DatasetEntry:
    """One data set under one threat model."""

    name: str
    shape: list[int]
    mean: list[float]
    std: list[float]
    class_names: list[str]
    hash: str
    test_images: int
    train_images: int
    evaluated: int
    budgets: list[float]
    threat: str
    found_budgets: list[float] = field(default_factory=list)
    """The members of `budgets` that the budget search added to the default ones."""


@dataclass
class Observed:
    """How the model behaved during some work items, which the probe's few images may not show.

    The shares in the methods are our choice, as in `Diagnosis`.
    """

    gradients: int = 0
    nan_gradients: int = 0
    zero_gradients: int = 0
    """The number of images whose first gradient was zero."""
    random: bool = False
    batch_dependent: bool = False
    forward: int = 0
    """The number of forward passes, counted in images. `backward` is counted in the same way."""
    backward: int = 0
    stalled_gradients: int = 0
    """The number of zero gradients, at any step, on images that were still classified correctly."""
    in_bfloat16: int = 0
    """The forward passes that a bfloat16 copy of the model made. `forward` includes them."""

    def __add__(self, other: "Observed") -> "Observed":
        return Observed(
            gradients=self.gradients + other.gradients,
            nan_gradients=self.nan_gradients + other.nan_gradients,
            zero_gradients=self.zero_gradients + other.zero_gradients,
            random=self.random or other.random,
            batch_dependent=self.batch_dependent or other.batch_dependent,
            forward=self.forward + other.forward,
            backward=self.backward + other.backward,
            stalled_gradients=self.stalled_gradients + other.stalled_gradients,
            in_bfloat16=self.in_bfloat16 + other.in_bfloat16,
        )

    def has_zero_gradients(self, images: int) -> bool:
        return self.zero_gradients > max(0.01 * images, 1)

    @property
    def has_stalls(self) -> bool:
        return self.stalled_gradients > max(0.05 * self.gradients, 1)

    def lacks_gradients(self, images: int) -> bool:
        """Return whether gradients were zero or NaN on enough images to change a figure."""
        has_nan = self.nan_gradients > 0.01 * self.gradients
        return self.has_zero_gradients(images) or self.has_stalls or has_nan


@dataclass
class AttackEntry:
    """One attack on one model, or one pass over unattacked images."""

    # `Traits` checks itself, and its fields have types that pydantic does not support.
    traits: Annotated[Traits, PlainValidator(lambda values: Traits(**values))]
    feeds_auc: bool
    after: list[str] | None = None
    """The attacks whose survivors a cumulative attack saw, or None if the attack saw all images."""
    files: list[str] = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)
    summary: str = ""
    """A one-line description of the attack."""
    options: dict[str, Any] = field(default_factory=dict)
    """The attack's arguments, including the defaults."""
    is_built_in: bool = True
    audit_stage: int = 0
    """The attack's stage in the full attack, counted from 1, or 0 if it is not part of it. The
    files of an audited attack need not hold every image."""


@dataclass
class SmoothingEntry:
    of: str
    """The name of the base classifier, to which the noisy images are given."""
    sigma: float
    draws: int
    alpha: float
    clip: bool


@dataclass
class UniversalEntry:
    """The one perturbation that all images got at one budget."""

    eps: float
    picture: str
    """The path of its PNG in the run folder. The .npz beside that has its exact values."""
    images: int
    """The number of images on which it was fitted."""
    steps: int
    place: tuple[float, float] | None
    """How far down and to the right a patch lies, from 0 to 1."""


@dataclass
class ModelEntry:
    """One model from one seed, on one data set under one threat model.

    `attacks` also lists the clean, calibration and out-of-distribution passes, whose files are
    shared by all threat models.
    """

    model: str
    dataset: str
    threat: str
    seed: int
    weights_hash: str
    code_hash: str
    weights_file: str | None
    parameters: int
    class_names: list[str]
    class_outputs: list[int]
    signals: list[str]
    diagnosis: Diagnosis
    history: SkipValidation[list[dict[str, float]]]  # Validation would turn epochs into floats.
    attacks: dict[str, AttackEntry] = field(default_factory=dict)
    not_applied: list[str] = field(default_factory=list)
    """The run's attacks that do not apply to this model."""
    shape: list[int] | None = None
    """The shape of the images as this model receives them, if it was recorded."""
    logits_place: str | None = None
    """The output that was read as the logits, if the model has several."""
    probe: Observed | None = None
    """The passes that the probe took, if the run counted passes."""
    preprocessing: str = ""
    most_queries: int | None = None
    """Under `--max-queries`, the queries that each attack had for one image at one budget."""
    finished: int | None = None
    """The number of images that were finished, if a time limit cut the run short."""
    certificates: dict[str, list[str]] = field(default_factory=dict)
    """The record files of each `--certify` method, in the order in which the methods ran."""
    uncertified: dict[str, str] = field(default_factory=dict)
    """The reason, for each requested `--certify` method that cannot handle this model."""
    smoothing: SmoothingEntry | None = None
    """The parameters of the noise, if this is a smoothed model that `--certify smoothing` made."""
    draws: int | None = None
    """The number of passes that each step of an attack averaged, if it was recorded."""
    adversarial_eps: float = 0
    """The ℓ∞ budget of adversarial training, if the harness trained the model in that way."""
    audit_size: int | None = None
    """The audit's sample size, or None if every survivor got the full attack."""
    audit_was_cut_short: bool = False
    """True if the time limit made the audit's sample smaller than usual."""
    audit_took_nearest: bool = False
    """True if the audit also attacked the survivors with the most progress."""
    audit_shares_budgets: bool = False
    """True if the audit at each budget left out the images that withstood the next larger one."""
    trial: str = ""
    """The preprocessing that the input trial chose, if the user stated none."""
    fits_better: str = ""
    """A preprocessing that fits the model clearly better than the stated one."""
    score_threshold: float | None = None
    """The lowest score at which an object detector's boxes count as reported."""
    universal: list[UniversalEntry] = field(default_factory=list)

    @property
    def is_one_draw(self) -> bool:
        """Whether each verdict is one draw of a random model. A smoothed model votes instead."""
        return (self.draws or 1) > 1 and not self.smoothing

    @property
    def files(self) -> list[str]:
        lists = [*(attack.files for attack in self.attacks.values()), *self.certificates.values()]
        return [stem for stems in lists for stem in stems]

    @property
    def observed(self) -> Observed:
        """The model's behaviour, summed over all attacks so far."""
        return sum((attack.observed for attack in self.attacks.values()), Observed())


@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
@dataclass
class Manifest:
    settings: dict[str, Any]
    command: str
    models: list[str]
    attacks: list[str]
    norm: str | None
    """The name of the threat model, if there is only one."""
    eps_units: str
    seed: int
    device: str
    versions: dict[str, str]
    threats: dict[str, ThreatEntry]
    datasets: list[DatasetEntry]
    entries: list[ModelEntry] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    adversarial: dict[str, str] = field(default_factory=dict)
    """The checksum of each file of saved adversarial images."""
    target: str | None = None
    """The target class, or "random", or None for an untargeted run."""
    further_seeds: dict[str, list[str]] = field(default_factory=dict)
    """Under `--seeds`, the names of the models of the second and later seeds, by data set."""
    certifiers: list[str] = field(default_factory=list)
    found_by_trial: dict[str, list[str]] = field(default_factory=dict)
    """For each option in `settings`, the models whose value came from the input trial."""
    has_paper_run: bool = False
    """True for the main job, which has a run of the preset `paper` in a subfolder."""
    series: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each model with a series, the names of its checkpoints in order, each with its file."""
    hardening: Hardening | None = None
    """How one model of the run was made from another by `harden`, if one was."""
    complete: bool = False
    format: int = FORMAT
    solver_engine: str = "branch-and-bound"
    """How `--certify solver` works. Up to format 6 it was "milp"."""

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Manifest":
        return _VALIDATOR.validate_python(values)

    def as_json(self) -> dict[str, Any]:
        def sets_to_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: sorted(v) if isinstance(v, frozenset) else v for key, v in items}

        return asdict(self, dict_factory=sets_to_lists)

    def without_seed(self, name: str) -> str:
        """Return a model's name without the suffix that `seeded_name` adds."""
        return name if name in self.models else name.rpartition(_SEED_SEPARATOR)[0] or name

    def series_of(self, name: str) -> str | None:
        """Return the model of which `name` is a checkpoint, if it is one."""
        return next((model for model, files in self.series.items() if name in files), None)

    def seed_of(self, name: str) -> int:
        is_first = self.without_seed(name) == name
        return self.seed if is_first else int(name.rpartition(_SEED_SEPARATOR)[2])

    @property
    def preset(self) -> str | None:
        """The preset that ran. Stored settings with neither a preset nor attacks mean `paper`."""
        if self.has_paper_run:
            return "standard"
        preset: str | None = self.settings.get("preset")
        return preset or (None if self.settings.get("attacks") else "paper")

    @property
    def scoring(self) -> Scoring:
        """The figures and the words of the run's task."""
        return scoring_of(self.settings.get("task"))

    @property
    def scores_signals(self) -> bool:
        return self.scoring.has_one_class and not self.settings.get("no_detection")

    @property
    def was_cut_short(self) -> bool:
        return any(e.finished is not None or e.audit_was_cut_short for e in self.entries)

    def dataset(self, name: str, threat: str) -> DatasetEntry:
        return next(data for data in self.datasets if (data.name, data.threat) == (name, threat))

    @property
    def distinct_datasets(self) -> list[DatasetEntry]:
        """One entry for each data set, namely that under the first threat model."""
        return [data for data in self.datasets if data.threat == self.datasets[0].threat]

    @property
    def distinct_models(self) -> list[ModelEntry]:
        """One entry for each model and data set, namely that under the first threat model."""
        return [entry for entry in self.entries if entry.threat == self.datasets[0].threat]


_VALIDATOR = TypeAdapter(Manifest)


def checkpoint_name(model: str, label: str) -> str:
    return f"{model}@{label}"


def checkpoint_label(model: str, name: str) -> str:
    return name.removeprefix(checkpoint_name(model, ""))


def seeded_name(model: str, first_seed: int, repeat: int) -> str:
    """Name a model under `--seeds`. The first keeps its plain name, so a run can gain seeds."""
    return f"{model}{_SEED_SEPARATOR}{first_seed + repeat}" if repeat else model
