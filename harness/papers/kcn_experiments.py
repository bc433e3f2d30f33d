"""The KCN paper's experiment (section 4) attacks three models with white-box and black-box FGSM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor

from harness.analysis import published
from harness.analysis.results import Results, select
from harness.attacks.gradient.fgsm import FGSM
from harness.core.attack import AttackTask
from harness.core.threat import Ball
from harness.loading.loaded_model import LoadedModel
from harness.papers.study import Design, Run, Study
from harness.records.model_records import ModelRecords

WHITE_BOX, BLACK_BOX = published.KCN_SIDES


@dataclass(frozen=True)
class Setup:
    """A setup maps the paper's models, attacks and data sets to the variants that a run uses.

    A name that is not in a mapping is used as it is.
    """

    models: Mapping[str, str] = field(default_factory=dict)
    attacks: Mapping[str, str] = field(default_factory=dict)
    datasets: Mapping[str, str] = field(default_factory=dict)

    def model(self, name: str) -> str:
        return self.models.get(name, name)

    def attack(self, name: str) -> str:
        return self.attacks.get(name, name)

    def settings(
        self,
        dataset: str,
        models: Sequence[str] = published.KCN_MODELS,
        attacks: Sequence[str] = (WHITE_BOX, BLACK_BOX),
    ) -> dict[str, Any]:
        attacks = tuple(dict.fromkeys(map(self.attack, attacks)))
        return {
            "dataset": (self.datasets.get(dataset, dataset),),
            "models": tuple(map(self.model, models)),
            # With no attacks named, the preset "paper" runs these same two.
            "attacks": () if attacks == (WHITE_BOX, BLACK_BOX) else attacks,
        }

    def design(self, dataset: str, label: str = "", /, **changes: Any) -> "SetupDesign":
        """Return the paper's experiment under this setup, with any `changes` to its settings."""
        return SetupDesign(dataset, label, self.settings(dataset) | changes, self)


@dataclass(frozen=True)
class SetupDesign(Design):
    """This design also keeps its setup, by which the results are looked up."""

    setup: Setup


TUNED = Setup()
AS_PUBLISHED = Setup(
    models={name: f"{name}:recipe=paper" for name in published.KCN_MODELS},
    attacks={WHITE_BOX: "fgsm:loss=training"},  # Section 2 attacks each network's own loss.
    datasets={"cifar10": "cifar10-kcn"},  # Appendix A prints CIFAR-100's mean and deviation.
)


@dataclass(frozen=True)
class Experiment:
    """An experiment holds the runs of one setup on one data set, with a run for each seed.

    Its methods take the paper's names of models and attacks, and return a value for each seed.
    """

    dataset: str
    setup: Setup
    first: Run
    seeds: Sequence[Results]

    @classmethod
    def run(cls, study: Study, design: SetupDesign) -> "Experiment":
        return cls(design.dataset, design.setup, *study.run_seeds(design))

    def records(self, model: str) -> list[ModelRecords]:
        name = self.setup.model(model)
        return [r for seed in self.seeds for r in seed.model_records if r.entry.model == name]

    def clean(self, model: str, measure: str) -> tuple[float, ...]:
        """Return the "accuracy", or the mean of the named signal, on the clean images."""
        rows = (select(seed.clean, model=self.setup.model(model)).iloc[0] for seed in self.seeds)
        return tuple(row[measure] if measure in row else row["signals"][measure] for row in rows)

    def accuracy(self, model: str, attack: str, eps: float | None = None) -> tuple[float, ...]:
        """Return the accuracy at the budget `eps`, or else its mean over all budgets above 0."""

        def for_seed(records: ModelRecords) -> float:
            wanted = [budget == eps if eps else budget > 0 for budget in records.budgets]
            return float(records.correct(self.setup.attack(attack))[wanted].mean())

        return tuple(map(for_seed, self.records(model)))

    def detection(
        self, model: str, signal: str, attack: str, eps: float | None = None, column: str = "auc"
    ) -> tuple[float, ...]:
        """Return a detection measure at the budget `eps`, or else pooled over those above 0."""
        row = {"model": self.setup.model(model), "attack": self.setup.attack(attack), "eps": eps}
        return tuple(
            select(seed.detection, signal=signal, **row)[column].item() for seed in self.seeds
        )

    def fgsm_step(self, loaded: LoadedModel, attack: str, count: int) -> tuple[Tensor, Tensor]:
        """Return the first seed's first `count` images, and FGSM's step on them for ε = 1 σ."""
        inputs = self.first.plan.inputs
        (group,) = self.first.plan.groups
        split, indices = group.protocol.data.test, group.protocol.indices[:count]
        images, labels = split.read(indices), loaded.labels(split, indices)
        threat, device = cast(Ball, group.protocol.threats[0]), inputs.device
        task = AttackTask(loaded.model, images.to(device), labels.to(device), threat, indices)
        if group.surrogate:
            task = replace(task, surrogate=replace(task, model=group.surrogate.model))
        fgsm = cast(FGSM, inputs.attacks[self.setup.attack(attack)].attack)
        return task.images, fgsm.step(task)
