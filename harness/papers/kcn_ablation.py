"""An ablation of the published experiment shows where KCN's advantage comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from harness.papers.kcn_experiments import AS_PUBLISHED, WHITE_BOX, Experiment, SetupDesign
from harness.papers.study import Study, mean_and_std, percent
from harness.reports.document import ABSENT, Table, Text

_RETRAINED_ON = "mnist"
"""Only this data set gets the variants that need three more trainings for each seed, because those
take an hour on colour images."""


@dataclass(frozen=True)
class Variant:
    """A variant changes one part of the published experiment. Each tuple has a value per seed."""

    dataset: str
    changed: str
    instead: str
    accuracy: tuple[float, ...]
    """This accuracy is under white-box FGSM, and is averaged over the budgets."""
    effect: tuple[float, ...]
    """The effect is the accuracy minus that of KCN as published."""
    lead: tuple[float, ...]
    """This advantage is the accuracy minus that of CapsNet under the same attack and recipe."""
    l2_auc: tuple[float, ...]


def retrained_designs(dataset: str) -> dict[tuple[str, str], SetupDesign]:
    """Return the variants that train models of their own, by what they change and to what."""
    if dataset != _RETRAINED_ON:
        return {}

    def design(label: str, models: dict[str, str]) -> SetupDesign:
        setup = replace(AS_PUBLISHED, models=models)
        settings = setup.settings(dataset, ("kcn", "capsnet"), (WHITE_BOX,))
        return setup.design(dataset, label, **settings)

    mean_error = {**AS_PUBLISHED.models, "kcn": "kcn:error=mean,recipe=paper"}
    return {
        ("The decoder's weight", "100 × mean error"): design("mean-error", mean_error),
        ("The recipe", "our tuned one"): design("tuned-recipe", {}),
    }


def run_ablation(study: Study, published: Experiment, cross_entropy: Experiment) -> list[Variant]:
    """Return the variants for one data set, starting with the unchanged experiment."""
    dataset = published.dataset
    changes = [
        ("Nothing", "KCN as published", published, "kcn"),
        ("The attack's loss", "cross-entropy", cross_entropy, "kcn"),
        ("The decoder", "none: KCN-GP", published, "kcn-gp"),
        ("The GP", "margin loss: CapsNet", published, "capsnet"),
    ]
    for (changed, instead), design in retrained_designs(dataset).items():
        changes.append((changed, instead, Experiment.run(study, design), "kcn"))
    variants = []
    for changed, instead, experiment, model in changes:
        accuracy = experiment.accuracy(model, WHITE_BOX)
        effect = tuple(np.subtract(accuracy, published.accuracy("kcn", WHITE_BOX)))
        advantage = tuple(np.subtract(accuracy, experiment.accuracy("capsnet", WHITE_BOX)))
        auc = () if model == "kcn-gp" else experiment.detection(model, "l2", WHITE_BOX)
        variants.append(Variant(dataset, changed, instead, accuracy, effect, advantage, auc))
    return variants


def ablation_summary(variants: Sequence[Variant]) -> Text:
    """Summarise the variants of one data set in two sentences."""
    published, *changes = variants
    effects = ", ".join(
        f"{variant.changed.removeprefix('The ')} {100 * fmean(variant.effect):+.1f}"
        for variant in sorted(changes, key=lambda variant: fmean(variant.effect))
    )
    points = 100 * fmean(published.lead)
    return Text(
        f"As published, KCN's mean accuracy under white-box FGSM is {fmean(published.accuracy):.1%}"
        f", which is {abs(points):.1f} points {'more' if points >= 0 else 'less'} than CapsNet's. "
        f"Changing one thing moves that accuracy by these points: {effects}.",
        lead=f"On {published.dataset}:",
    )


def ablation_table(variants: Sequence[Variant]) -> Table:
    rows = []
    for variant in variants:
        row = [variant.dataset, variant.changed, variant.instead, percent(variant.accuracy)]
        for differences in (variant.effect, variant.lead):
            row.append(percent(differences, sign="+") if any(differences) else ABSENT)
        rows.append([*row, mean_and_std(variant.l2_auc, 3) if variant.l2_auc else ABSENT])
    caption = (
        "Each row changes one thing. Accuracy is in percent, under white-box FGSM, and averaged "
        "over 30 budgets up to 1 σ. The effect is relative to KCN as published, and the advantage "
        "is over CapsNet under the same attack and recipe. ± is the standard deviation over seeds."
    )
    header = ["Data", "Changed", "Instead", "Accuracy", "Effect", "Advantage", "AUC of l2"]
    return Table("ablation", caption, header, rows, 3)
