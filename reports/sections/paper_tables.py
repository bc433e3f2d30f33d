"""Sets a run of the KCN paper's models beside that paper: its ranking, and Tables 1 and 2."""

from collections.abc import Iterator, Sequence

from harness.analysis import published
from harness.core.code_hash import BUILT_IN
from harness.core.registry import canonical_name, without_options
from harness.core.traits import Kind
from harness.records.manifest import Manifest
from harness.records.model_records import ModelRecords
from harness.reports.document import ABSENT, Block, Table, Text
from harness.reports.render.formatting import percent
from harness.reports.view import View, detection_attacks, ranked

_MODELS = {"capsnet": "CapsNet", "kcn-gp": "KCN-GP", "kcn": "KCN"}
_MODELS |= {f"{name}:recipe=paper": f"{label}, paper's recipe" for name, label in _MODELS.items()}
_DATASETS = {
    "mnist": "MNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR-10",
    "cifar10-kcn": "CIFAR-10 (paper's constants)",
}
_MEASURES = {"accuracy": "accuracy", "entropy": "mean entropy", "l2": "mean l2"}
_SOURCE = f"Square brackets give the figures of {published.KCN_CITATION}."
_DIFFERENCE = (
    "The paper's white-box attack maximises each network's own training loss, whereas plain fgsm "
    "maximises cross-entropy. To run the paper's attack, give --attacks fgsm:loss=training "
    "fgsm-transfer. To follow its training too, run reproduce kcn --as-published."
)
_WHY_THE_RANKINGS_DIFFER = (
    "The paper's attack raises each model's training loss, which includes the decoder's "
    "reconstruction error. So it spends much of its budget on the reconstruction and not on the "
    "label, and KCN looks more robust than it is. CapsNet has a decoder too, and ours gains as "
    "much from that attack: we could not reproduce the paper's weak CapsNet, even with its recipe. "
    "The command reproduce kcn --as-published measures both."
)


def beside_the_paper(views: Sequence[View], ranked_views: Sequence[View]) -> Iterator[Block]:
    """Take the tables' figures from `views`, and the verdict's ranking from `ranked_views`."""
    by_name = {view.name: view for view in views if _has_the_papers_data(view)}
    shown = [by_name[name] for name in _DATASETS if name in by_name]
    if not any(_built_in_model(view, name) for view in shown for name in _MODELS):
        return
    yield from _rankings(ranked_views)
    yield _clean_table(shown)
    if _has_the_papers_budgets(shown[0].results.manifest):
        yield from _auc_table(shown)


def _rankings(views: Sequence[View]) -> Iterator[Text]:
    """Say whether KCN ranks above CapsNet, as it does in the paper, and explain if it does not."""
    agreements = []
    for view in views:
        rows = {row["model"]: row for row in ranked(view.ranking(view.eps))}
        if not (_is_the_papers_setting(view) and rows.keys() >= {"kcn", "capsnet"}):
            continue
        kcn, capsnet = rows["kcn"], rows["capsnet"]
        agreements.append(kcn["rank"] < capsnet["rank"])
        lead = "Our ranking agrees with the authors'."
        if kcn["rank"] > capsnet["rank"]:
            lead = "Our ranking is the reverse of the authors'."
        elif kcn["rank"] == capsnet["rank"]:
            lead = "This run does not confirm the authors' ranking."
        text = (
            f"They report that KCN is more robust than CapsNet. Here, on "
            f"{_DATASETS[view.dataset.name]} at ε = {view.units.short(view.eps)}, the robust "
            f"accuracy is {percent(kcn['standing'])} for KCN and {percent(capsnet['standing'])} "
            f"for CapsNet{', which is a tie' if kcn['rank'] == capsnet['rank'] else ''}."
        )
        yield Text(text, lead=lead)
    if not all(agreements):
        yield Text(_WHY_THE_RANKINGS_DIFFER, lead="Why.")


def _is_the_papers_setting(view: View) -> bool:
    has_models = all(_built_in_model(view, name) for name in ("kcn", "capsnet"))
    has_threat = view.dataset.threat == published.KCN_THREAT and not view.is_targeted
    return has_models and has_threat and _has_the_papers_data(view)


def _has_the_papers_data(view: View) -> bool:
    """Tell a named data set from a user's own mnist.npz, which was given as a path."""
    name, given = view.dataset.name, view.results.manifest.settings.get("dataset", ())
    return name in _DATASETS and canonical_name(name) in map(canonical_name, given)


def _published_column(view: View) -> int:
    return published.KCN_DATASETS.index(view.name.removesuffix("-kcn"))


def _has_the_papers_budgets(manifest: Manifest) -> bool:
    chosen = manifest.settings.keys() & {"norm", "threats", "eps", "target"}
    return manifest.eps_units == "normalized" and manifest.preset != "standard" and not chosen


def _built_in_model(view: View, name: str) -> ModelRecords | None:
    built_in = (model for model in view.models if model.entry.code_hash == BUILT_IN)
    return next((model for model in built_in if model.entry.model == name), None)


def _clean_table(views: Sequence[View]) -> Table:
    def cell(view: View, name: str, measure: str) -> str:
        figures = published.KCN_CLEAN.get((without_options(name), measure))
        if figures is None or _built_in_model(view, name) is None:
            return ABSENT
        row = view.clean(name)
        reported = figures[_published_column(view)]
        if measure == "accuracy":
            return f"{100 * row['accuracy']:.2f} [{100 * reported:.1f}]"
        ours = row["signals"].get(measure)
        return ABSENT if ours is None else f"{ours:.3g} [{reported:g}]"

    rows = [
        [label, *(cell(view, name, measure) for view in views for measure in _MEASURES)]
        for name, label in _MODELS.items()
    ]
    header = [f"{_DATASETS[v.name]} {words}" for v in views for words in _MEASURES.values()]
    caption = f"The paper's Table 1: clean images, with accuracy in percent. {_SOURCE}"
    return Table("paper-table1", caption, ["Model", *header], _without_empty_rows(rows))


def _auc_table(views: Sequence[View]) -> Iterator[Block]:
    used: dict[str, None] = {}

    def cell(view: View, name: str, signal: str, side: str) -> str:
        model = _built_in_model(view, name)
        attack = model and _fgsm_attacks(model)[side]
        row = view.row("detection", model=name, attack=attack, signal=signal, eps=None)
        if not (attack and row):
            return ABSENT
        used[attack] = None
        reported = published.KCN_AUC[without_options(name), signal, side][_published_column(view)]
        return f"{row['auc']:.4f} [{reported:.4f}]"

    rows = [
        [
            f"{_MODELS[name]} ({signal})",
            *(cell(v, name, signal, s) for v in views for s in published.KCN_SIDES),
        ]
        for paper_model, signal in dict.fromkeys(key[:2] for key in published.KCN_AUC)
        for name in _MODELS
        if without_options(name) == paper_model
    ]
    if used:
        sides = published.KCN_SIDES.values()
        header = [f"{_DATASETS[view.name]} {side}" for view in views for side in sides]
        caption = (
            f"The paper's Table 2: detection AUC under {' and '.join(used)}, pooled over 30 "
            f"budgets up to 1 σ. {_SOURCE}"
        )
        yield Table("paper-table2", caption, ["Model (signal)", *header], _without_empty_rows(rows))
        if not any("loss=training" in attack for attack in used):
            yield Text(_DIFFERENCE)


def _fgsm_attacks(model: ModelRecords) -> dict[str, str | None]:
    """Map the paper's white-box and black-box FGSM to the attacks of this run."""
    white_box = next(iter(model.attacks_of_kind(Kind.ONE_STEP)), None)
    return dict(zip(published.KCN_SIDES, (white_box, detection_attacks(model)[1]), strict=True))


def _without_empty_rows(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if set(row[1:]) != {ABSENT}]
