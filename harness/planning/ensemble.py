"""Which attacks a model faces: those asked for, and those that its behaviour makes necessary."""

from collections.abc import Mapping

from harness.core.attack import Attack
from harness.planning.setup import DatasetModels, Setup, make_attack
from harness.records.model_records import TELLING_SHARE, ModelRecords
from harness.subjects.subject import Subject

_GRADIENT_FREE = ("square", "finite-difference")
# On larger images, querying those that PGD breaks anyway would take most of a run's time.
_LARGEST_SIDE_FOR_PLAIN_SQUARE = 32
_LONGER_SQUARE = "queries=5000"


def attacks_on(setup: Setup, arena: DatasetModels, subject: Subject) -> dict[str, Attack]:
    """What is known to be needed before any attack has run."""
    chosen = {}
    for name, attack in setup.attacks.items():
        if attack.family == "transfer" and arena.surrogate is None:
            continue
        if attack.family == "adaptive" and not subject.signals:
            if setup.settings.attacks:
                setup.note(f"{name} was not run on {subject.name}, which has no signals in use.")
            continue
        if name == "square" and not setup.settings.attacks:
            name, attack = _square_for(subject)
        chosen[name] = attack
        if attack.family == "adaptive" and getattr(attack, "signal", "") is None:
            chosen |= _one_for_each_signal(name, subject.signals)
    if subject.diagnosis.lacks_gradients and setup.attacks:
        chosen |= gradient_free(chosen)
    return chosen


def attacks_in_reserve(setup: Setup, subject: Subject) -> dict[str, Attack]:
    """What `standard` adds if the first records show that a model's gradients mislead."""
    settings, reserve = setup.settings, []
    if settings.preset == "standard" and not settings.attacks:
        if not subject.diagnosis.gradients_mislead:  # or else its Square is that long already
            reserve.append(_square_for(subject, _LONGER_SQUARE))
        if settings.norm == "l2":
            reserve.append(make_attack("min-norm"))
    return dict(reserve)


def called_up(reserve: Mapping[str, Attack], outcomes: ModelRecords) -> dict[str, Attack]:
    """More queries if queries beat all other attacks; the rest if queries and FAB together did."""
    queries = outcomes.of_family("query")
    roaming = [*queries, *outcomes.named("fab")]
    return {
        name: attack
        for name, attack in reserve.items()
        if outcomes.broken_only_by(queries if attack.family == "query" else roaming).mean(1).max()
        > TELLING_SHARE
    }


def gradient_free(planned: Mapping[str, Attack]) -> dict[str, Attack]:
    """The attacks that decide where gradients are missing, but for those that run already."""
    running = {name.partition(":")[0] for name in planned}
    return dict(make_attack(name) for name in _GRADIENT_FREE if name not in running)


def _square_for(subject: Subject, *options: str) -> tuple[str, Attack]:
    if max(subject.view(subject.data.test).shape[1:]) > _LARGEST_SIDE_FOR_PLAIN_SQUARE:
        options = ("after_pgd=True", *options)
    return make_attack(f"square:{','.join(options)}" if options else "square")


def _one_for_each_signal(name: str, signals: tuple[str, ...]) -> dict[str, Attack]:
    """Evading all signals at once is harder than evading one, so each is also attacked alone."""
    variants = {}
    for signal in signals if len(signals) > 1 else ():
        variant = make_attack(name)[1]
        variant.signal = signal  # type: ignore[attr-defined]
        variants[f"{name}{',' if ':' in name else ':'}signal={signal}"] = variant
    return variants
