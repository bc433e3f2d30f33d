"""Where KCN's advantage comes from: the published experiment, with one thing changed at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from harness.papers.kcn_experiments import WHITE_BOX, Experiment
from harness.papers.study import Study, with_spread
from harness.reports.document import ABSENT, Table, Text

_NOTHING = "Nothing"
_RETRAINED_ON = "mnist"  # three more trainings a seed, which take an hour on colour images


@dataclass(frozen=True)
class Variant:
    """Accuracies are under white-box FGSM, averaged over the sweep, with one for each seed."""

    dataset: str
    changed: str
    instead: str
    accuracy: tuple[float, ...]
    effect: tuple[float, ...]
    """The accuracy, less that of KCN as published."""
    lead: tuple[float, ...]
    """The accuracy, less CapsNet's under the same attack and recipe."""
    l2_auc: tuple[float, ...]


def variants(study: Study, published: Experiment, cross_entropy: Experiment) -> Iterator[Variant]:
    dataset = published.dataset

    def retrained(label: str, models: dict[str, str]) -> Experiment:
        setup = replace(published.setup, models=models)
        pair = setup.settings(dataset, ("kcn", "capsnet"), (WHITE_BOX,))
        return Experiment.run(study, dataset, setup, label, **pair)

    changes = [
        (_NOTHING, "KCN as published", published, "kcn"),
        ("The attack's loss", "cross-entropy", cross_entropy, "kcn"),
        ("The decoder", "none: KCN-GP", published, "kcn-gp"),
        ("The GP", "margin loss: CapsNet", published, "capsnet"),
    ]
    if dataset == _RETRAINED_ON:
        faint = {**published.setup.models, "kcn": "kcn:error=mean,recipe=paper"}
        changes += [
            ("The decoder's weight", "100 × mean error", retrained("mean-error", faint), "kcn"),
            ("The recipe", "our tuned one", retrained("tuned-recipe", {}), "kcn"),
        ]
    before = published.accuracy("kcn", WHITE_BOX, None)
    for changed, instead, experiment, model in changes:
        accuracy = experiment.accuracy(model, WHITE_BOX, None)
        baseline = experiment.accuracy("capsnet", WHITE_BOX, None)
        areas = () if model == "kcn-gp" else experiment.detection(model, "l2", WHITE_BOX)
        effect, lead = (tuple(np.subtract(accuracy, other)) for other in (before, baseline))
        yield Variant(dataset, changed, instead, accuracy, effect, lead, areas)


def answer(of_one_dataset: Sequence[Variant]) -> Text:
    published, *changes = of_one_dataset
    effects = ", ".join(
        f"{variant.changed.removeprefix('The ')} {100 * fmean(variant.effect):+.1f}"
        for variant in sorted(changes, key=lambda variant: fmean(variant.effect))
    )
    lead = 100 * fmean(published.lead)
    return Text(
        f"As published, KCN keeps {fmean(published.accuracy):.1%} over the white-box sweep, "
        f"{abs(lead):.1f} points {'more' if lead >= 0 else 'less'} than CapsNet. Changing one "
        f"thing moves that by these points: {effects}.",
        lead=f"On {published.dataset}:",
    )


def ablation_table(every: Sequence[Variant]) -> Table:
    def points(values: Sequence[float]) -> str:
        return with_spread(values, 100, 1, "+") if any(values) else ABSENT

    rows = [
        [
            *(variant.dataset, variant.changed, variant.instead),
            with_spread(variant.accuracy, 100, 1),
            *map(points, (variant.effect, variant.lead)),
            with_spread(variant.l2_auc, 1, 3) if variant.l2_auc else ABSENT,
        ]
        for variant in every
    ]
    caption = (
        "One change at a time. Accuracy is in percent, under white-box FGSM, and averaged over 30 "
        "budgets up to 1 σ. The effect is against KCN as published, and the lead is over CapsNet "
        "under the same attack and recipe. ± is the deviation over seeds."
    )
    header = ["Data", "Changed", "Instead", "Accuracy", "Effect", "Lead", "AUC of l2"]
    return Table("ablation", caption, header, rows, 3)
