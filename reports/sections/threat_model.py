"""Describes in words what the attacker may do and what it knows."""

from collections.abc import Iterator

from harness.analysis.units import format_eps
from harness.config.settings import RANDOM_TARGET
from harness.core.traits import WHITE_BOX, Kind
from harness.reports.document import Block, Table, Text
from harness.reports.view import View

_KNOWLEDGE = {
    **dict.fromkeys(WHITE_BOX, "the weights and gradients (white-box)"),
    Kind.ADAPTIVE: "the model, the detector and its threshold",
    Kind.TRANSFER: "only a surrogate, which is another model for the same task",
    Kind.QUERY: "only the model's outputs",
    Kind.NOISE: "nothing",
    Kind.UNDECLARED: "perhaps the weights and gradients",
}


def describe_allowed(view: View, eps: float) -> str:
    """Return the words that complete "The attacker may …" at this budget."""
    units, description = view.units, view.models[0].threat.description.rstrip(".")
    amount = format_eps(eps)
    if units.normalized:
        amount = "–".join(dict.fromkeys(f"{eps * s:.2g}" for s in (min(units.std), max(units.std))))
    elif units.unit not in description and units.unit != "pixel units":
        amount = units.short(eps)
    return description.replace("ε", amount)


def describe_budget(view: View, eps: float) -> str:
    scale = ", where black is 0 and white is 1" if view.units.unit == "pixel units" else ""
    sigma = ", in standard deviations of the data" if view.units.normalized else ""
    return (
        f"On each of {view.dataset.evaluated:,} images, the attacker may "
        f"{describe_allowed(view, eps)}{scale}. "
        f"That limit is the budget, ε = {view.units.short(eps)}{sigma}."
    )


def describe_attack(view: View, attack: str) -> str:
    """Return the attack's name, with its summary in brackets if it has one."""
    entries = (model.entry.attacks[attack] for model in view.models if attack in model.attacks)
    summary = next((entry.summary for entry in entries), "").partition(" (")[0]
    # An ordinary first word loses its capital, and a name such as PGD or DeepFool keeps it.
    first_word = summary.partition(" ")[0].rstrip(",")
    if first_word.isalpha() and first_word.istitle():
        summary = summary[0].lower() + summary[1:]
    return f"{attack} ({summary})" if summary else attack


def describe_target(view: View) -> str:
    target = view.results.manifest.target
    if target == RANDOM_TARGET:
        return "a random wrong class"
    name = view.models[0].target_name
    is_named = str(target).isdecimal() and name != target
    return f"the class {target} ({name})" if is_named else f"the class {target}"


def blocks(view: View) -> Iterator[Block]:
    if not view.attacks:
        yield Text(f"On {view.name} no attack was run.")
        return
    units, largest = view.units, view.units.long(view.budgets[-1])
    description = view.models[0].threat.description.rstrip(".")
    goal = f"predict {describe_target(view)}" if view.is_targeted else view.scoring.goal
    budgets = f"The budget ε is {largest}."
    if len(view.budgets) > 1:
        smallest = units.long(view.budgets[0])
        budgets = f"The budget ε takes {len(view.budgets)} values from {smallest} to {largest}."
    sigma = ", and σ is the data's standard deviation" if units.normalized else ""
    scale = f" In pixel units an image spans 0 to 1{sigma}." if units.unit == "pixel units" else ""
    yield Text(
        f"On {view.dataset.name} the attacker may {description} ({units.label}), within the valid "
        f"range, to make the model {goal}. {budgets}{scale}"
    )
    entries = {name: m.entry.attacks[name] for m in view.models for name in m.attacks}
    rows = [[name, entry.summary, _KNOWLEDGE[entry.traits.kind]] for name, entry in entries.items()]
    header = ["Attack", "What it does", "What it knows"]
    yield Table(view.file("attackers"), f"The attacks on {view.name}.", header, rows, 3)
