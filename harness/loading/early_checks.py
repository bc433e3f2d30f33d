"""Checks that need the built models, and that refuse a run before any time goes on training."""

from dataclasses import replace
from itertools import product

from harness.config.settings import RANDOM_TARGET
from harness.core.errors import InputError, short_list
from harness.data.splits import array_hash, shuffled
from harness.loading.access import require_access, supports_attack
from harness.loading.groups import DatasetModels, Groups
from harness.loading.run_inputs import RunInputs
from harness.loading.slicing import require_one_slice
from harness.loading.targets import target_class_name
from harness.records.hardening import Hardening


def check_group(inputs: RunInputs, group: DatasetModels) -> None:
    """Refuse budgets, a target or attacks that do not fit the models of one data set."""
    for loaded, sweep in product(group.loaded_models, group.protocol.sweeps):
        sweep.check_budgets(replace(loaded.data.info, shape=loaded.image_shape))
    _check_target(inputs.settings.target, group)
    require_access(inputs, group.loaded_models)
    for attack, loaded in product(inputs.requested_attacks, group.loaded_models):
        if supports_attack(loaded, attack):
            require_one_slice(attack, loaded, group.protocol)


def _check_target(target: str | None, group: DatasetModels) -> None:
    if target is None or target == RANDOM_TARGET or not group.loaded_models:
        return
    class_names = {
        loaded.name: target_class_name(target, loaded.data.info, loaded.classes)
        for loaded in group.loaded_models
    }
    if len(set(class_names.values())) > 1:
        listed = short_list(f"{name} for {model}" for model, name in class_names.items())
        raise InputError(
            f"--target {target} is another class for each model: {listed}. Give a name."
        )
    first = group.loaded_models[0]
    test, indices = group.protocol.data.test, group.protocol.indices
    if (first.labels(test, indices).numpy() == first.targets(test, indices)).all():
        raise InputError(
            f"Every evaluated image of {group.protocol.name} is of the class {target} already. "
            "Give --target another class."
        )


def check_before_training(inputs: RunInputs, groups: Groups) -> None:
    """Refuse unreadable images, and attacks on a signal that no model has."""
    checked = set()
    for group in groups:
        for loaded in group.all_models:
            job = loaded.built.job
            unattacked = group.protocol.unattacked_for(is_trained_here=job is not None)
            # Under a time limit, reading every evaluated image could take longer than the run.
            selections = () if inputs.settings.time_limit else unattacked.values()
            needed = [(loaded.view(images.split), images.indices) for images in selections]
            if job and not loaded.weights.load_cached():
                needed.append((job.split, shuffled(len(job.split), 0)))
            if batches := loaded.fitting_batches():
                needed.append((batches.split, batches.indices))
            for split, indices in needed:
                if (key := (split.fingerprint, array_hash(indices))) not in checked:
                    checked.add(key)
                    split.check(indices)
    if not any(loaded.awaits_fitting for group in groups for loaded in group.loaded_models):
        require_known_signals(inputs, groups)


def require_known_signals(inputs: RunInputs, groups: Groups) -> None:
    """Refuse an attack on a signal that no model has. All detectors must have been fitted."""
    models = [loaded for group in groups for loaded in group.loaded_models]
    signals = {name for loaded in models for name in loaded.signals}
    for attack in inputs.requested_attacks:
        if attack.signal not in {None, *signals}:
            raise InputError(
                f"'{attack.name}' names no model's signal. Choose from: {sorted(signals)}."
            )


def require_original_of_hardened(hardening: Hardening | None, groups: Groups) -> None:
    """Refuse a before and after whose "before" is not what was hardened. It needs the probe."""
    if hardening is None:
        return
    for loaded in (loaded for group in groups for loaded in group.loaded_models):
        if loaded.name == hardening.model and loaded.weights_hash != hardening.request["weights"]:
            raise InputError(
                f"--hardened was made from other weights or preprocessing than {loaded.name} has "
                "here. Give those that harden was given, or evaluate the file alone with --weights."
            )
