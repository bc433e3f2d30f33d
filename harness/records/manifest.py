"""`run.json`: what a run was, and which record files hold it. Fields are only ever added."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


@dataclass
class Diagnosis:
    """What a probe of the model showed. Counts are out of `probed` images."""

    probed: int
    output: str
    logit_spread: float
    random: bool
    batch_dependent: bool
    predict_differs: bool
    zero_gradients: int
    nan_gradients: int
    unbounded_survivors: int
    flat_signals: list[str]
    no_derivative: str = ""
    """What torch said of a step that it cannot differentiate."""
    gradient_error: str = ""
    """Any other error that a backward pass raised."""
    saturated: bool = False
    """Scores sit at a ceiling, as behind a sigmoid for each class."""
    coarse: bool = False
    """Scores take only a few values, as votes and one-hot outputs do."""

    @property
    def lacks_gradients(self) -> bool:
        lacking = self.zero_gradients + self.nan_gradients > 0.05 * self.probed
        return lacking or self.saturated or bool(self.gradient_error)

    @property
    def gradients_mislead(self) -> bool:
        """Whether slow progress on an image says nothing about its robustness."""
        return self.lacks_gradients or self.unbounded_survivors > 0.1 * self.probed


@dataclass
class DatasetEntry:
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


@dataclass
class Observed:
    """What the model did during some work items, which the probe's few images may not show."""

    gradients: int = 0
    nan_gradients: int = 0
    zero_gradients: int = 0
    """Images whose first gradient was zero."""
    random: bool = False
    batch_dependent: bool = False

    def __add__(self, other: "Observed") -> "Observed":
        return Observed(
            self.gradients + other.gradients,
            self.nan_gradients + other.nan_gradients,
            self.zero_gradients + other.zero_gradients,
            self.random or other.random,
            self.batch_dependent or other.batch_dependent,
        )

    def has_zero_gradients(self, images: int) -> bool:
        return self.zero_gradients > max(0.01 * images, 1)

    def lacks_gradients(self, images: int) -> bool:
        """Whether gradient attacks were blind on enough images to move a figure."""
        return self.has_zero_gradients(images) or self.nan_gradients > 0.01 * self.gradients


@dataclass
class AttackEntry:
    family: str
    full_effort: bool
    files: list[str] = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)


@dataclass
class ModelEntry:
    """One model on one data set. `attacks` also lists the clean, calibration and ood passes."""

    model: str
    dataset: str
    weights_hash: str
    code_hash: str
    weights_file: str | None
    parameters: int
    class_names: list[str]
    class_outputs: list[int]
    signals: list[str]
    diagnosis: Diagnosis
    history: list[dict[str, float]]
    attacks: dict[str, AttackEntry] = field(default_factory=dict)
    not_applied: list[str] | None = None
    """The run's attacks that were not meant for this model. None before release 0.2.1."""
    shape: list[int] | None = None
    """That of the images as this model sees them. None before release 0.2.1."""
    logits_place: str | None = None
    """Which of its outputs was read, if it has several."""


@dataclass
class Manifest:
    settings: dict[str, Any]
    command: str
    models: list[str]
    attacks: list[str]
    norm: str
    eps_units: str
    seed: int
    device: str
    versions: dict[str, str]
    datasets: list[DatasetEntry]
    entries: list[ModelEntry] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    adversarial: dict[str, str] = field(default_factory=dict)
    """The checksum of each file of saved adversarial images."""
    complete: bool = False
    format: int = FORMAT

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Manifest":
        manifest = cls(**values)
        manifest.datasets = [DatasetEntry(**item) for item in values["datasets"]]
        manifest.entries = [ModelEntry(**item) for item in values["entries"]]
        for entry, item in zip(manifest.entries, values["entries"], strict=True):
            entry.diagnosis = Diagnosis(**item["diagnosis"])
            entry.attacks = {name: AttackEntry(**each) for name, each in item["attacks"].items()}
            for name, attack in entry.attacks.items():
                attack.observed = Observed(**item["attacks"][name].get("observed", {}))
        return manifest

    def dataset(self, name: str) -> DatasetEntry:
        return next(dataset for dataset in self.datasets if dataset.name == name)
