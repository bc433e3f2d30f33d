"""The verdict's paragraph on detection, which names the best detector at one budget."""

from collections.abc import Iterator

from harness.analysis.findings.detection import EVADED_SHARE
from harness.core.traits import Kind
from harness.records.model_records import ModelRecords
from harness.records.schema import BASELINES, WORST_CASE
from harness.reports.render.formatting import listing, percent
from harness.reports.view import Row, View, ranked


def best_detector(view: View, eps: float) -> Iterator[str]:
    """Compare the signals, with the baselines, of the ranked models that have a detector."""
    names = [row["model"] for row in ranked(view.ranking(eps))]
    models = {m.entry.model: m for m in view.models if m.entry.signals and m.entry.model in names}
    rows = view.lookup("detection", attack=WORST_CASE, eps=eps)
    rows = [row for row in rows if row["model"] in models and row["n_scored"]]
    if not rows:
        return
    rows.sort(key=lambda row: (row["wrong_and_unflagged"], row["signal"] in BASELINES))
    best, model = rows[0], models[rows[0]["model"]]
    yield (
        "The attacker wins on an image that is wrong and that the detector does not flag, so a "
        "robust model helps its detector."
    )
    if best["wrong_and_unflagged"] > EVADED_SHARE:
        yield f"Here every detector is evaded. Even the best, {_name(best)}, {_figures(best)}."
    else:
        limit = best["wrong_and_unflagged_high"]
        if tied := [row for row in rows[1:] if row["wrong_and_unflagged_low"] <= limit]:
            others = (f"{row['signal']} of {row['model']}" for row in tied)
            yield "No detector is clearly the best."
            yield f"For example, {_name(best)} {_figures(best)}."
            yield f"It ties with {listing(others, 3)}."
        else:
            yield f"The best detector is {_name(best)}. It {_figures(best)}."
        yield from _on_the_attacker(rows, models)
    yield from _image_counts(best, model)


def _name(row: Row) -> str:
    kind = "baseline" if row["signal"] in BASELINES else "signal"
    return f"the {row['signal']} {kind} of {row['model']}"


def _figures(row: Row) -> str:
    return (
        f"lets the attacker win on {percent(row['wrong_and_unflagged'])} of {row['n_scored']:,.0f} "
        f"images, with {percent(row['false_alarm_rate'])} false alarms"
    )


def _on_the_attacker(rows: list[Row], models: dict[str, ModelRecords]) -> Iterator[str]:
    """Say whether the best signal met an adaptive attack, as one that did not looks too good."""
    challenged = [row for row in rows if _was_challenged(row["signal"], models[row["model"]])]
    if challenged and challenged[0] is rows[0]:
        yield "The attacker knew this signal, and tried to evade it."
        return
    yield f"No attack tried to evade {rows[0]['signal']}, so that figure is optimistic."
    if challenged:
        best = challenged[0]
        yield f"The best under an adaptive attack is {_name(best)}. It {_figures(best)}."


def _was_challenged(signal: str, model: ModelRecords) -> bool:
    """An adaptive attack aims at all of the model's own signals, unless its options name one."""
    attacks = (model.entry.attacks[name] for name in model.attacks_of_kind(Kind.ADAPTIVE))
    is_aimed_at = any(attack.options.get("signal") in (None, signal) for attack in attacks)
    return is_aimed_at and signal not in BASELINES


def _image_counts(row: Row, model: ModelRecords) -> Iterator[str]:
    """Explain why the evasion rate is of fewer images than the accuracy, if it is."""
    scored, evaluated = round(row["n_scored"]), len(model.clean)
    if scored < evaluated:
        causes = {
            "set the threshold": ~model.scored,
            "are of the target's class": ~model.attackable,
        }
        cause = " or ".join(text for text, applies in causes.items() if applies.any())
        left_out = evaluated - scored
        yield f"The accuracy is of all {evaluated:,} images, of which {left_out:,} {cause}."
