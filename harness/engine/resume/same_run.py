"""Checking that a folder holds the requested run, or a run that the requested one extends.

The functions here yield a clause for each difference, in which "it" is the stored run.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from harness.config.files import read_config
from harness.config.settings import Settings, flag
from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.loading.run_inputs import seed_counts
from harness.protocol.data_protocol import sample_size
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest

_MUST_MATCH = (
    *("quick", "epochs", "no_detection", "target", "full_budget", "draws", "detectors"),
    *("universal", "score_threshold"),
)


def require_same_run(folder: RunFolder, new: Manifest) -> None:
    """Refuse any change but added data sets, models, threats, attacks, budgets or certificates."""
    old = folder.earlier_manifest()
    if not folder.stems():
        return
    if old:
        differences = [
            *_setting_differences(old, new),
            *_dropped_parts(old, new),
            *_data_differences(old, new, folder),
        ]
    else:
        differences = list(_config_differences(folder, new))
    if differences:
        if old and (old.preset, new.preset) == ("paper", "standard"):
            differences.insert(0, "its --preset is paper")
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(dict.fromkeys(differences))}. "
            "Give --out another folder. To extend that run, repeat its command with more models, "
            "threats, attacks or budgets."
        )


def _setting_differences(old: Manifest, new: Manifest) -> Iterator[str]:
    if old.threats.keys() - new.threats.keys():
        names = dict.fromkeys(threat.group or name for name, threat in old.threats.items())
        yield _threats_clause(names, by_threats=bool(old.settings.get("threats")))
    if old.has_paper_run and not new.has_paper_run:
        yield "it is the main job, with FGSM on all images beside the strong attacks"
    for name in ("eps_units", "seed"):
        if getattr(old, name) != getattr(new, name):
            yield f"its {flag(name)} is {getattr(old, name)}"
    for name in _MUST_MATCH:
        if _setting_text(old, name) != _setting_text(new, name):
            yield f"its {flag(name)} is {_setting_text(old, name)}"
    for name in ("surrogate", "ood"):
        if name in old.settings and old.settings[name] != new.settings.get(name):
            yield f"its {flag(name)} is {old.settings[name]}"
    yield from _normalisation_differences(
        old.settings, new.settings, _working_models(old), old.found_by_trial
    )


def _dropped_parts(old: Manifest, new: Manifest) -> Iterator[str]:
    """Yield what the stored run has and the new one lacks. Parts that failed may be dropped."""
    failed_attacks = {failure["attack"] for failure in old.failures}
    # A shell expands a pattern to one file at first, and that model becomes a series later.
    new_models = {*new.models, *new.series, *(failure["model"] for failure in new.failures)}
    new_datasets = {data.name: data for data in new.datasets}
    dropped = {
        "models": _working_models(old) - new_models,
        "attacks": set(old.attacks) - set(new.attacks) - failed_attacks,
        "certificates of": {m for e in old.entries for m in e.certificates} - set(new.certifiers),
        "data": {data.name for data in old.datasets} - new_datasets.keys(),
    }
    for kind, names in dropped.items():
        if names:
            yield f"it also has the {kind} {short_list(sorted(names))}"
    for name, models in old.further_seeds.items():
        count = max(map(old.seed_of, models), default=old.seed) - old.seed + 1
        new_seeds = Settings.read(new.settings).seeds
        if name in new_datasets and count > seed_counts(new_seeds, new_datasets)[name]:
            yield f"it has {count} seeds on {name}"


def _data_differences(old: Manifest, new: Manifest, folder: RunFolder) -> Iterator[str]:
    by_name = {data.name: data for data in new.datasets}
    by_name_and_threat = {(data.name, data.threat): data for data in new.datasets}
    for data in old.datasets:
        if new_data := by_name.get(data.name):
            if data.hash != new_data.hash:
                yield f"its {data.name} images or labels differ"
            requested = data.evaluated
            if old.was_cut_short:
                size = sample_size(Settings.read(old.settings)) or data.test_images
                requested = min(size, data.test_images)
            # The config of a run that was cut short asks only for the images that it reached.
            may_continue = requested in folder.round_ends() and new_data.evaluated > requested
            if new_data.evaluated not in (requested, data.evaluated) and not may_continue:
                yield f"it evaluates {requested:,} images"
        new_budgets = by_name_and_threat.get((data.name, data.threat), data).budgets
        if dropped := sorted(set(data.budgets) - set(new_budgets)):
            of = f" of {data.threat}" if len(old.threats) > 1 else ""
            yield f"it also has the budgets {short_list(f'{eps:.4g}' for eps in dropped)}{of}"


def _config_differences(folder: RunFolder, manifest: Manifest) -> Iterator[str]:
    """Compare with the config of a folder that has lost its run.json."""
    try:
        old = Settings.read(read_config(folder.config_file))
    except InputError:  # Without a config either, the keys still keep different work apart.
        return
    new = Settings.read(manifest.settings)
    before, after = _budgets_by_threat(old), _budgets_by_threat(new)
    if before.keys() - after.keys():
        yield _threats_clause([name for name, _ in old.asked_threats], by_threats=bool(old.threats))
    elif budgets := sorted(eps for name in before for eps in before[name] - after[name]):
        yield f"its {'--threats' if old.threats else '--eps'} also has {short_list(budgets)}"
    for name in ("eps_units", "seed", "samples", *_MUST_MATCH):
        may_continue = name == "samples" and old.samples in folder.round_ends()
        if getattr(old, name) != getattr(new, name) and not may_continue:
            yield f"its {flag(name)} is {getattr(old, name) or 'not set'}"
    yield from _normalisation_differences(old.given(), manifest.settings, old.models, {})
    for name in ("models", "attacks"):
        if dropped := set(getattr(old, name)) - set(getattr(new, name)):
            yield f"its {flag(name)} also has {short_list(sorted(dropped))}"


def _normalisation_differences(
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    models: Collection[str],
    found_by_trial: Mapping[str, Collection[str]],
) -> Iterator[str]:
    """Compare `--mean` and `--std` model by model, so that an added model may bring its own."""
    for option in ("mean", "std"):
        before, after = _values_by_model(old, option), _values_by_model(new, option)
        for name in sorted({*before, *models}):
            will_be_found = name not in after and name in found_by_trial.get(option, ())
            if before.get(name) != after.get(name) and not will_be_found:
                yield f"its {flag(option)} for {name} is {before.get(name, 'not set')}"


def _values_by_model(settings: Mapping[str, Any], option: str) -> dict[str, str]:
    assignments = (text.rpartition("=") for text in settings.get(option, ()))
    return {model: value for model, _, value in assignments}


def _working_models(run: Manifest) -> set[str]:
    return set(run.models) - {failure["model"] for failure in run.failures if not failure["attack"]}


def _budgets_by_threat(settings: Settings) -> dict[str, set[float]]:
    budgets: dict[str, set[float]] = {}
    for name, given in settings.asked_threats:
        budgets.setdefault(canonical_name(name), set()).update(given)
    return budgets


def _threats_clause(names: Iterable[str], *, by_threats: bool) -> str:
    return f"its {'--threats' if by_threats else '--norm'} is {short_list(names, 8)}"


def _setting_text(run: Manifest, name: str) -> str:
    value = run.settings.get(name, "not set")
    return " ".join(value) if isinstance(value, list | tuple) else str(value)
