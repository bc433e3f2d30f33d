"""From the name of a threat model to the object."""

from typing import cast

from harness.core.errors import InputError, describe
from harness.core.registry import THREATS
from harness.core.threat import Threat
from harness.runtime.crashes import watched


def make_threat(name: str) -> Threat:
    entry = THREATS.choose(name).entry
    try:
        threat = watched((name,), lambda: entry.load()())
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the threat '{entry.name}': {describe(error)}.") from error
    if not isinstance(threat, Threat):
        raise InputError(f"The threat '{entry.name}' must be a subclass of harness.Threat.")
    if isinstance(cast(object, threat.attacks), str):  # ("name"), with no comma
        object.__setattr__(threat, "attacks", (threat.attacks,))
    return _named(threat, entry.name)


def in_units_of(threat: Threat, std: tuple[float, ...]) -> Threat:
    return _named(threat.in_units_of(std), threat.name)


def _named(threat: Threat, name: str) -> Threat:
    object.__setattr__(threat, "name", name)  # it may be a frozen dataclass
    return threat
