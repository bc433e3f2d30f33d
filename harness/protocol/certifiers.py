"""Builds the certifiers that `--certify` names."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from harness.config.settings import Settings
from harness.core.errors import InputError, short_list
from harness.core.registry import CERTIFIERS, require_options
from harness.core.threat import Threat
from harness.protocol.attacks import identity
from harness.verification.contract import Certifier


@dataclass(frozen=True)
class NamedCertifier:
    name: str
    """The certifier's name, without its options."""
    certifier: Certifier
    is_optional: bool
    """True if the user did not name the certifier, so a model that it cannot cover is no fault."""

    @property
    def identity(self) -> str:
        """A hash that leaves out a solver's time, so that a run with more finds its records."""
        untimed = copy.copy(self.certifier)
        untimed.seconds = None
        return identity(untimed)

    @property
    def smoothing(self) -> Certifier | None:
        return self.certifier if self.certifier.wraps_model else None


def choose_certifiers(settings: Settings, threats: Sequence[Threat]) -> tuple[NamedCertifier, ...]:
    """Return the certifiers, with any that they build on, in the order in which they run."""
    if settings.certify is True:
        chosen = [_make_certifier("linear"), _make_certifier("solver", is_optional=True)]
    else:
        chosen = [_make_certifier(text) for text in settings.certify or ()]
    bases = {method.certifier.builds_on for method in chosen} - {method.name for method in chosen}
    chosen += [_make_certifier(name) for name in bases if name]
    # Smoothing may be given once for each noise level.
    keys = [
        (method.name, method.smoothing and method.smoothing.wrapped_name("")) for method in chosen
    ]
    for method, key in zip(chosen, keys, strict=True):
        if keys.count(key) > 1:
            raise InputError(
                f"--certify has {method.name} twice. Give it once, with all its options."
            )
        if not (method.is_optional or any(map(method.certifier.covers, threats))):
            raise InputError(_describe_misfit(method, threats))
        if method.smoothing and settings.max_queries:
            raise InputError("Smoothing takes thousands of queries. Remove it, or --max-queries.")
    order = [entry.name for entry in CERTIFIERS.entries.values()]
    return tuple(sorted(chosen, key=lambda method: order.index(method.name)))


def _make_certifier(text: str, *, is_optional: bool = False) -> NamedCertifier:
    choice = CERTIFIERS.choose(text)
    factory = choice.entry.load()
    require_options(choice, factory)
    return NamedCertifier(choice.entry.name, factory(**choice.options), is_optional)


def _describe_misfit(method: NamedCertifier, threats: Sequence[Threat]) -> str:
    covered = [kind.name for kind in method.certifier.threats]
    return (
        f"--certify {method.name} works under {' and '.join(covered)}, and this run has only "
        f"{short_list(threat.name for threat in threats)}. Add --threats {covered[0]}."
    )
