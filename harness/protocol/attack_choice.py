"""Chooses the attacks of each threat model, from the preset and from `--attacks`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.config.settings import Settings
from harness.core.errors import InputError, short_list
from harness.core.registry import ATTACKS, THREATS, canonical_name
from harness.core.threat import Ball, Threat
from harness.protocol.attacks import NamedAttack, make_attack
from harness.protocol.presets import (
    LONGER_SEARCH_ATTACK,
    STAGES_FOR_SEVERAL_UNITS,
    UNIVERSAL_ATTACK,
    Stage,
    preset_stages,
    stages_with_fallbacks,
)
from harness.runtime.journal import Journal
from harness.toolkit import PixelSet
from harness.training.universal import Universal

NO_ATTACK = "none"


def choose_attacks(
    settings: Settings, threats: Sequence[Threat], journal: Journal
) -> tuple[dict[str, tuple[Stage, ...]], dict[str, NamedAttack]]:
    """Return each threat's stages, with only the attacks that fit it, and those attacks by text."""
    named = _named_attacks(settings)
    wanted = {threat.name: _stages(settings, named, threat) for threat in threats}
    texts = [text for stages in wanted.values() for stage in stages for text in stage.attacks]
    attacks = {text: _make(text, named) for text in dict.fromkeys([*named, *texts])}
    _require_fit_to_the_run(settings, named, attacks, threats)
    for text in named:
        if not any(map(attacks[text].fits, threats)):
            raise InputError(_refusal(attacks[text], threats))
        attacks[text].attack.check_goal(settings.target is not None)

    fitting = {}
    for threat in threats:
        _require_attacks(
            settings, unconditional_attacks(wanted[threat.name]), attacks, threat, journal
        )
        fits = {text for text, attack in attacks.items() if attack.fits(threat)}
        fitting[threat.name] = tuple(
            replace(stage, attacks=tuple(text for text in stage.attacks if text in fits))
            for stage in wanted[threat.name]
        )
    used = (text for stages in fitting.values() for stage in stages for text in stage.attacks)
    return fitting, {text: attacks[text] for text in used}


def _make(text: str, named: Sequence[str]) -> NamedAttack:
    if text in (LONGER_SEARCH_ATTACK, UNIVERSAL_ATTACK) and text not in named:
        with ATTACKS.unshadowed():  # A plugin of the same name would not take these options.
            return make_attack(text)
    return make_attack(text)


def unconditional_attacks(stages: Sequence[Stage]) -> list[str]:
    """Return the attacks of the stages that run whatever the results are."""
    return [*dict.fromkeys(text for stage in stages if not stage.when for text in stage.attacks)]


def _named_attacks(settings: Settings) -> tuple[str, ...]:
    if NO_ATTACK not in map(canonical_name, settings.attacks) or ATTACKS.knows(NO_ATTACK):
        return settings.attacks
    if len(settings.attacks) > 1:
        raise InputError("--attacks has 'none' beside other attacks. Give one or the other.")
    return ()


def _stages(settings: Settings, named: Sequence[str], threat: Threat) -> list[Stage]:
    if not threat.adversarial and threat.attacks:  # `--attacks` does not apply to corruptions.
        return [Stage(tuple(threat.attacks))]
    if settings.universal:
        return [Stage(tuple(named) or (UNIVERSAL_ATTACK,))]
    if not settings.scoring.has_one_class:
        runs_preset = not settings.attacks or (named and settings.runs_preset)
        return [*(STAGES_FOR_SEVERAL_UNITS if runs_preset else ()), Stage(tuple(named))]
    if settings.attacks and not (named and settings.runs_preset):
        return stages_with_fallbacks(named, threat)
    # Named attacks come last, so that their hits cannot switch off a stage of the preset.
    return [*preset_stages(settings.preset, threat), Stage(tuple(named))]


def _require_fit_to_the_run(
    settings: Settings,
    named: Sequence[str],
    attacks: Mapping[str, NamedAttack],
    threats: Sequence[Threat],
) -> None:
    """Refuse the attacks and threats that the task, or `--universal`, has no use for."""
    universal = [text for text in named if isinstance(attacks[text].attack, Universal)]
    if universal and not settings.universal:
        raise InputError(f"The attack {UNIVERSAL_ATTACK} needs --universal. Add that.")
    if settings.universal and len(settings.attacks) > min(len(universal), 1):
        raise InputError(
            "--universal has its own attack, and others would perturb each image alone. Remove "
            f"--attacks, or give only its length, as in --attacks {UNIVERSAL_ATTACK}:steps=500."
        )
    if settings.scoring.has_one_class and not settings.universal:
        return
    purpose = "--universal" if settings.universal else f"{settings.task}"
    for threat in (threat for threat in threats if threat.adversarial):
        fitting = [attack for attack in attacks.values() if attack.fits(threat)]
        has_search = any(attack.traits.uses("gradients") for attack in fitting)
        # Any other threat may move the image, and would leave its masks and boxes behind.
        stays_in_place = isinstance(threat, Ball | PixelSet)
        if not stays_in_place or ((settings.universal or settings.runs_preset) and not has_search):
            others = "l2 or patch" if settings.universal else "l2, patch or a corruption"
            raise InputError(
                f"The threat '{threat.name}' does not work for {purpose}. Give linf, {others}."
            )
    for attack in (attack for attack in attacks.values() if not attack.traits.any_task):
        fix = "Give multi-loss or pgd."
        if not attack.is_built_in:
            fix = "If it does work there, set any_task=True in its harness.Traits."
        raise InputError(
            f"The attack '{attack.name}' works only for classification, not {purpose}. {fix}"
        )


def _require_attacks(
    settings: Settings,
    texts: Sequence[str],
    attacks: Mapping[str, NamedAttack],
    threat: Threat,
    journal: Journal,
) -> None:
    """Refuse a threat under which none of these attacks works, or one of its own does not."""
    misfits = [text for text in texts if not attacks[text].fits(threat)]
    for text in (text for text in misfits if text not in settings.attacks):
        if text in threat.attacks:
            raise InputError(_refusal(attacks[text], [threat]))
        if not attacks[text].is_built_in:  # A plugin has shadowed one of the preset's attacks.
            misfit = _describe_misfit(attacks[text], [threat])
            advice = _traits_advice(attacks[text], threat)
            journal.note(f"{misfit} The preset leaves it out. {advice}")
    if texts and len(misfits) == len(texts):
        if not settings.runs_preset:
            example = f", such as {threat.attacks[0]}" if threat.attacks else ""
            raise InputError(
                f"None of --attacks works under the threat '{threat.name}'. Add one that does"
                f"{example}, or leave that threat out."
            )
        raise InputError(
            f"No attack of the preset '{settings.preset or 'standard'}' works under the threat "
            f"'{threat.name}'. Name one with --attacks, or in the threat's own `attacks`."
        )


def _refusal(attack: NamedAttack, threats: Sequence[Threat]) -> str:
    fix = "Choose another." if attack.is_built_in else _traits_advice(attack, threats[0])
    return f"{_describe_misfit(attack, threats)} {fix}"


def _describe_misfit(attack: NamedAttack, threats: Sequence[Threat]) -> str:
    works = dict.fromkeys(name for kind in attack.traits.threats for name in _threat_names(kind))
    noun = "threats" if len(threats) > 1 else "threat"
    names = short_list(f"'{threat.name}'" for threat in threats)
    return (
        f"The attack '{attack.name}' does not work under the {noun} {names}, only under "
        f"{short_list(works, 8)}."
    )


def _threat_names(threat: str | type) -> list[str]:
    """Return a name as it is, and for a class the names of its built-in threat models."""
    if isinstance(threat, str):
        return [threat]
    kinds = {entry.name: entry.load() for entry in THREATS.entries.values() if entry.is_built_in}
    names = [
        name for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, threat)
    ]
    return names or [threat.__name__]


def _traits_advice(attack: NamedAttack, threat: Threat) -> str:
    kinds = (*attack.traits.threats, threat.name)
    listed = ", ".join(repr(kind) if isinstance(kind, str) else kind.__name__ for kind in kinds)
    return f"If it does, set threats=[{listed}] in its harness.Traits, and keep its other traits."
