"""The published models face stronger attacks than the paper's, at the same budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.analysis import published
from harness.papers.kcn_experiments import AS_PUBLISHED, WHITE_BOX, Experiment, SetupDesign
from harness.papers.study import Study, percent
from harness.protocol.presets import PAPER_SWEEP
from harness.records.schema import WORST_CASE
from harness.reports.document import ABSENT, Table

_BUDGETS = {"mnist": 0.3, "svhn": PAPER_SWEEP[1], "cifar10": PAPER_SWEEP[1]}
"""The budgets are in standard deviations, and 0.3 is the paper's example (figure 2). That budget
breaks nearly every colour image, so those data sets get the sweep's smallest budget."""

# The standard attacks are slow, so we run them on this many images, or fewer under --quick.
_SAMPLES = 500
_QUICK_SAMPLES = 20


@dataclass(frozen=True)
class StrongerAttacks:
    """Both experiments keep the published experiment's weights and replace its white-box attack."""

    cross_entropy: Experiment
    standard: Experiment

    @classmethod
    def run(cls, study: Study, dataset: str) -> "StrongerAttacks":
        return cls(*(Experiment.run(study, design) for design in stronger_designs(study, dataset)))


def stronger_designs(study: Study, dataset: str) -> tuple[SetupDesign, SetupDesign]:
    """Return the designs of cross-entropy FGSM and of the standard attacks."""
    plain_fgsm = replace(AS_PUBLISHED, attacks={})
    worst_case = replace(AS_PUBLISHED, attacks={WHITE_BOX: WORST_CASE})
    limit = _QUICK_SAMPLES if study.settings.quick else _SAMPLES
    standard = {
        "preset": "standard",
        "attacks": (),
        "eps": (_BUDGETS[dataset],),
        "eps_units": "normalized",
        "samples": min(study.settings.samples or limit, limit),
    }
    return (
        plain_fgsm.design(dataset, "cross-entropy", attacks=(WHITE_BOX,)),
        worst_case.design(dataset, "standard", **standard),
    )


@dataclass(frozen=True)
class Comparison:
    """A comparison gives one measure under three attacks. Each tuple has a value per seed."""

    dataset: str
    eps: float
    model: str
    signal: str | None
    """With a signal, the measure is the share of images that are misclassified and not flagged.
    Without one, the measure is the accuracy."""
    published: float | None
    as_published: tuple[float, ...]
    cross_entropy: tuple[float, ...]
    standard: tuple[float, ...]
    standard_images: int


def comparisons(paper: Experiment, stronger: StrongerAttacks) -> Iterator[Comparison]:
    dataset, eps = paper.dataset, _BUDGETS[paper.dataset]
    images = len(stronger.standard.records("kcn")[0].clean)
    measures: list[tuple[str, str | None]] = [(model, None) for model in published.KCN_MODELS]
    measures += dict.fromkeys(key[:2] for key in published.KCN_AUC)
    for model, signal in measures:
        as_published, cross_entropy, standard = (
            experiment.detection(model, signal, WHITE_BOX, eps, "wrong_and_unflagged")
            if signal
            else experiment.accuracy(model, WHITE_BOX, eps)
            for experiment in (paper, stronger.cross_entropy, stronger.standard)
        )
        figure = None if signal else published.KCN_UNDER_ATTACK.get((dataset, eps, model))
        yield Comparison(
            dataset, eps, model, signal, figure, as_published, cross_entropy, standard, images
        )


def comparison_tables(rows: Sequence[Comparison]) -> Iterator[Table]:
    def cells(row: Comparison) -> list[str]:
        figure = ABSENT if row.published is None else f"{100 * row.published:.0f}"
        ours = map(percent, (row.as_published, row.cross_entropy, row.standard))
        return [row.dataset, f"{row.eps:.3g} σ", row.model, row.signal or figure, *ours]

    attacks = ["The paper's attack", "Cross-entropy FGSM", "Standard attacks"]
    sizes = " or ".join(dict.fromkeys(f"{row.standard_images:,}" for row in rows))
    yield Table(
        "sound-accuracy",
        "White-box accuracy in percent, of the same weights under three attacks. The standard "
        f"attacks are the worst case of --preset standard, on {sizes} images. Published figures "
        "are read by eye from the authors' poster.",
        ["Data", "ε", "Model", "Published", *attacks],
        [cells(row) for row in rows if not row.signal],
        3,
    )
    yield Table(
        "sound-detection",
        "Images that are misclassified and not flagged, in percent, at thresholds set for 5% false "
        "alarms. The standard attacks include an adaptive attack on the detector.",
        ["Data", "ε", "Model", "Signal", *attacks],
        [cells(row) for row in rows if row.signal],
        4,
    )
