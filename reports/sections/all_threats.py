"""The joint verdict, tables and figure of a run with several threats."""

from collections.abc import Iterator
from typing import NamedTuple

from harness.analysis.tables.across_threats import group_correct, most_harmful, union_members
from harness.analysis.units import Units
from harness.core.errors import short_list
from harness.records.model_records import ModelRecords
from harness.records.schema import UNION, WORST_CASE
from harness.reports.document import Chart, Figure, Panel, Series, Table, Text
from harness.reports.figures.plotting import (
    add_legend,
    dot_offset,
    dot_plot,
    export_figure,
    model_keys,
    model_style,
    shorten,
)
from harness.reports.render.formatting import listing, percent
from harness.reports.sections import certificates
from harness.reports.sections.bold import bold_note, rows_with_best
from harness.reports.sections.model_tables import clean_column
from harness.reports.sections.tables import goal_cell, uncertainty_note
from harness.reports.sections.threat_model import describe_allowed, describe_target
from harness.reports.sections.trust import trust
from harness.reports.sections.verdict import clean_only, most_robust, unranked, winner
from harness.reports.view import Row, View, has_target, ranked

# These limits are our choice. They keep the table and the verdict on the page's first screen.
_MOST_BUDGETS = 5
_MOST_MODELS_IN_WORDS = 2
_UNION_BUDGET = "the largest of each"


class _Setting(NamedTuple):
    """A threat and a budget, with each model's row of the results there."""

    threat: str
    budget: str
    rows: dict[str, Row]

    @property
    def title(self) -> str:
        return (
            self.threat if self.budget in ("", _UNION_BUDGET) else f"{self.threat}, {self.budget}"
        )

    @property
    def is_targeted(self) -> bool:
        return any(map(has_target, self.rows.values()))


def verdict(view: View) -> list[Text]:
    if not (sentences := [*_outcome(view)]):
        return [Text(clean_only(view), "verdict")]
    parts = _adversarial_views(view)
    attacked = [part for part in parts if part.attacks]
    bounds: list[str] = []
    for part in parts:
        opening = f"Under {_largest_budget(view, part.models[0])}, the"
        bounds += certificates.sentences(part, part.budgets[-1], opening)
    paragraphs = {
        "How far to trust it.": trust(view) if attacked else "No attack was run.",
        "What is certified.": " ".join(bounds),
        "The attack.": _describe_threats(attacked) if attacked else "",
    }
    further = [Text(text, lead=lead) for lead, text in paragraphs.items() if text]
    return [Text(" ".join(sentences), "verdict"), *further]


def table(view: View) -> Table:
    """Return the table with a row for each threat and budget, and a column for each model."""
    settings = [_Setting("none", "", clean_column(view)), *_settings(view, every_budget=True)]
    rows = [[s.threat, s.budget, *map(goal_cell, s.rows.values())] for s in settings]
    labels, caption = ["Threat", "ε"], f"Worst-case {view.measure} on {view.images}."
    if view.is_targeted:
        labels.append("Measure")
        for row, setting in zip(rows, settings, strict=True):
            row.insert(2, "target reached" if setting.is_targeted else "accuracy")
        caption = (
            f"Targeted success rate on {view.images}, not counting images of the target class. "
            "Lower is better for the model. Rows with no attacker give the accuracy on all images."
        )
    if any(setting.threat == UNION for setting in settings):
        counts = "any of them succeeds" if view.is_targeted else "it is robust to all of them"
        rule = f"an image counts if {counts}"
        if not view.scoring.has_one_class:
            rule = "it takes the worst case over all of them"
        caption += f" The union joins the adversarial threats: {rule}."
    ungrouped = (model for model in view.under_each_threat[0] if not model.threat.group)
    if any(sum(map(bool, model.budgets)) > _MOST_BUDGETS for model in ungrouped):
        caption += " A threat with many budgets is shown only at its largest."
    caption += f" {uncertainty_note(view)}"
    return Table(view.file("threats"), caption, [*labels, *view.names], rows, len(labels))


def by_threat(view: View) -> Iterator[Table]:
    """Yield the table as papers print it, with a row for each model."""
    if not (settings := _settings(view, every_budget=False)):
        return
    columns = [clean_column(view), *(setting.rows for setting in settings)]
    caption = f"Worst-case {view.measure} on {view.images}."
    if view.is_targeted:
        caption += " Under an attacker, the figure is the targeted success rate."
    caption += f"{bold_note(view)} {uncertainty_note(view)}"
    titles = (f"Reached under {s.title}" if s.is_targeted else s.title for s in settings)
    rows = rows_with_best(view, columns)
    yield Table(view.file("by-threat"), caption, ["Model", "Clean", *titles], rows)


def metrics_table(view: View) -> Iterator[Table]:
    """Yield the task's own metrics, such as mAP, under each threat and budget."""
    titles = view.scoring.metric_names
    settings = [_Setting("none", "", clean_column(view)), *_settings(view, every_budget=True)]
    rows = [
        [name, setting.threat, setting.budget, *(percent(row[column]) for column in titles)]
        for name in view.names
        for setting in settings
        if (row := setting.rows[name])
    ]
    if titles:
        caption = f"The worst case on {view.images}. {view.scoring.method}"
        header = ["Model", "Threat", "ε", *titles.values()]
        yield Table(view.file("threat-metrics"), caption, header, rows, 3)


def figures(view: View) -> Iterator[Figure | Chart]:
    settings = _settings(view, every_budget=False)
    measure, columns = view.measure.capitalize(), ("accuracy", "low", "high")
    if view.is_targeted:
        settings = [setting for setting in settings if setting.is_targeted]
        measure, columns = "Target reached", ("reached_rate", "reached_low", "reached_high")
    else:
        settings.insert(0, _Setting("clean", "", clean_column(view)))
    if len(settings) < 3:
        return
    titles, count = [setting.title for setting in settings], len(view.names)
    row_height = min(0.2 + 0.08 * count, 0.7)
    canvas, axes = dot_plot([shorten(title, 40) for title in titles], row_height, measure)
    for position in range(1, len(settings)):
        axes.axhline(position - 0.5, color="black", alpha=0.08, linewidth=0.8)
    series = []
    for i, name in enumerate(view.names):
        present = [position for position, setting in enumerate(settings) if setting.rows[name]]
        values, low, high = ([settings[p].rows[name][c] for p in present] for c in columns)
        heights = [position + dot_offset(i, count) for position in present]
        axes.hlines(heights, low, high, view.colours[name], alpha=0.5)
        axes.plot(values, heights, linestyle="", **model_style(name, view.colours))
        series.append(Series(name, values, [titles[p] for p in present], low, high))
    add_legend(canvas, model_keys(view.names, view.colours))
    caption = f"Each threat at its largest budget on {view.name}. Lines are 95% intervals."
    yield export_figure(canvas, view.file("threats"), caption)
    yield Chart(caption, "dots", [Panel(series)], measure)


def _adversarial_views(view: View) -> list[View]:
    threats = {m.entry.threat for m in view.under_each_threat[0] if m.threat.adversarial}
    return [part for part in view.parts if part.dataset.threat in threats]


def _outcome(view: View) -> Iterator[str]:
    by_model = {m[0].entry.model: [*_model_outcome(view, m)] for m in view.under_each_threat}
    if not any(by_model.values()):
        return
    ranking = joint_ranking(view)
    rows = ranked(ranking)
    if len(rows) < 2:
        yield f"On {view.name},"
    elif rows[0]["standing"]:
        # Corruptions count towards this ranking only in a run that has no attacker.
        is_mixed = len({model.threat.adversarial for model in view.under_each_threat[0]}) > 1
        scope = "under attack" if is_mixed else "over all threats"
        yield from winner(view, rows, f"On {view.name}, {scope}, ")
    else:
        subject = "no model" if len(rows) == len(ranking) else "no ranked model"
        unit = "an image" if view.scoring.has_one_class else f"any {view.scoring.unit}"
        yield f"On {view.name}, {subject} has {unit} that is robust to all threats."
        yield from _each_threat_alone(view)
    is_long = rows and len(by_model) > _MOST_MODELS_IN_WORDS
    for name in [rows[0]["model"]] if is_long else by_model:
        yield from by_model.get(name, [])
    yield from unranked(view, ranking)


def _each_threat_alone(view: View) -> Iterator[str]:
    """Give each threat's ranking at its headline budget, where the models most likely differ."""
    for part in _adversarial_views(view):
        if rows := ranked(part.ranking(part.eps)):
            where = f"Under {part.units.label} alone, at ε = {part.units.short(part.eps)},"
            if rows[0]["standing"]:
                yield f"{where} {most_robust(rows)}."
            else:
                unit = view.scoring.unit
                yield f"{where} no {unit} is robust either, so try smaller budgets."


def _describe_threats(parts: list[View]) -> str:
    ways = (f"{describe_allowed(part, part.budgets[-1])} ({part.units.label})" for part in parts)
    in_pixel_units = any(part.units.unit == "pixel units" for part in parts)
    scale = " Black is 0 and white is 1." if in_pixel_units else ""
    return (
        "A threat model says what an attacker may do to an image, up to a budget ε. On each of "
        f"{parts[0].dataset.evaluated:,} images, this attacker may {'; or '.join(ways)}.{scale}"
    )


def joint_ranking(view: View) -> list[Row]:
    """Return the ranking under the union, the only adversarial threat, or the corruptions' mean."""
    records = view.under_each_threat[0]
    attacked = [model for model in records if model.threat.adversarial]
    if len(attacked) > 1:
        return view.ranking(None, UNION)
    if not attacked and records[0].threat.group:
        return view.ranking(None, records[0].threat.group)
    model = (attacked or records)[0]
    return view.ranking(model.budgets[-1], model.entry.threat)


def _model_outcome(view: View, models: list[ModelRecords]) -> Iterator[str]:
    """Describe one model, given its records under every threat."""
    name = models[0].entry.model
    attacked = [m for m in models if m.threat.adversarial and (m.attacks or m.gaps)]
    clean = percent(view.clean(name)["accuracy"])
    column = "reached_rate" if view.is_targeted else "accuracy"

    def at_largest_budget(model: ModelRecords) -> str:
        return percent(view.worst_case(name, model.budgets[-1], model.entry.threat)[column])

    def opening(figure: str) -> str:
        if view.is_targeted:
            return f"{name} predicts the target, {describe_target(view)}, on {figure} of images"
        return f"{name} has a {view.robust_measure} of {figure} (clean {view.measure} {clean})"

    if lacking := [model.threat.label for model in models if model.gaps]:
        yield f"{name} has no worst case under {short_list(lacking)}."
    if worst := union_members(models) and most_harmful(models):
        union = percent(view.worst_case(name, None, UNION)[column])
        harm = f"{_largest_budget(view, worst[0])} is the most harmful, and alone"
        if len(worst) > 1:
            harm = (
                f"{listing((m.threat.label for m in worst), None)} are the most harmful, and each"
            )
        yield (
            f"{opening(union)} under the {len(attacked)} threats together; {harm} gives "
            f"{at_largest_budget(worst[0])}."
        )
    elif len(attacked) == 1 and attacked[0].has_worst_case:
        (model,) = attacked
        yield f"{opening(at_largest_budget(model))} under {_largest_budget(view, model)}."
    if corrupted := [m for m in models if not m.threat.adversarial and m.has_worst_case]:
        yield _corruptions_outcome(view, corrupted, clean)


def _corruptions_outcome(view: View, models: list[ModelRecords], clean: str) -> str:
    name = models[0].entry.model
    for group in dict.fromkeys(model.threat.group for model in models if model.threat.group):
        if row := view.worst_case(name, None, group):
            members = [model for model in models if model.threat.group == group]
            counts = group_correct(members).sum((0, 2))
            worst = [
                m.entry.threat for m, n in zip(members, counts, strict=True) if n == min(counts)
            ]
            lowest = min(counts) * len(members) / row["n"]
            return (
                f"{name} has a mean {view.measure} of {percent(row['accuracy'])} under the "
                f"{group}, and does worst under {short_list(worst, 3)} ({lowest:.1%})."
            )
    means = (
        f"{m.accuracy(m.correct(WORST_CASE)).mean():.1%} under {m.entry.threat}" for m in models
    )
    measure = view.measure
    return f"{name} has a mean {measure} of {short_list(means)} (clean {measure} {clean})."


def _largest_budget(view: View, model: ModelRecords) -> str:
    units = Units.from_run(view.results.manifest, model.dataset)
    return f"{units.label} at ε = {units.short(model.budgets[-1])}"


def _settings(view: View, *, every_budget: bool) -> list[_Setting]:
    """Return the adversarial threats, then their union, then the threats with no attacker."""

    def setting(label: str, budget: str, threat: str, eps: float | None) -> _Setting:
        return _Setting(label, budget, {n: view.worst_case(n, eps, threat) for n in view.names})

    manifest = view.results.manifest
    attacked, others = list[_Setting](), list[_Setting]()
    for model in (model for model in view.under_each_threat[0] if not model.threat.group):
        units, budgets = Units.from_run(manifest, model.dataset), [e for e in model.budgets if e]
        if not every_budget or len(budgets) > _MOST_BUDGETS:
            budgets = budgets[-1:]
        kind = attacked if model.threat.adversarial else others
        kind += (setting(units.label, units.short(eps), model.entry.threat, eps) for eps in budgets)
    for group in dict.fromkeys(
        threat.group for threat in manifest.threats.values() if threat.group
    ):
        others.append(setting(group, "mean", group, None))
    union = setting(UNION, _UNION_BUDGET, UNION, None)
    return [s for s in (*attacked, union, *others) if any(s.rows.values())]
