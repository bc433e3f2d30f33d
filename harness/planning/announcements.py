"""Tells the user how long the training and the attacks of `standard` will take."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from harness.loading.groups import Groups
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import RunInputs
from harness.planning.estimate import Estimate, attack_times, training_time
from harness.planning.plan import Plan
from harness.runtime.crashes import catch_crash
from harness.runtime.progress import Messenger, duration

_SUGGESTED_LIMIT_SECONDS = 600


def announce_training(inputs: RunInputs, groups: Groups, messenger: Messenger) -> None:
    if not inputs.settings.runs_standard:
        return
    seconds = sum(
        step.seconds
        for group in groups
        for loaded in group.all_models
        for step in _try_estimates(loaded, training_time(loaded, group.protocol))
    )
    if seconds and inputs.settings.hardened:  # There, --epochs would mean the hardening's.
        messenger.say(f"Training for the evaluation will take about {duration(seconds)}.")
    elif seconds:
        shorter = "--epochs N" if inputs.settings.quick else "--quick or --epochs N"
        messenger.say(
            f"Training will take about {duration(seconds)}, and {shorter} shortens it. The time "
            "of the attacks is estimated after it."
        )


def announce_attacks(plan: Plan, messenger: Messenger) -> None:
    settings = plan.inputs.settings
    if not settings.runs_standard or settings.time_limit:
        return
    limit = f"--time-limit {_SUGGESTED_LIMIT_SECONDS // 60}m"
    shorter = f"To shorten that, give {limit}, --samples N, or one budget with --eps."
    if any(model.loaded.may_be_a_service for model in plan.models):
        # Timing a service would cost queries.
        if settings.max_queries:
            messenger.say(f"The attacks will send at most {settings.max_queries:,} queries.")
        else:
            messenger.say(f"The attacks will send thousands of queries for each image. {shorter}")
        return
    steps = [
        step for model in plan.models for step in _try_estimates(model.loaded, attack_times(model))
    ]
    least = sum(step.seconds for step in steps if step.certain)
    most = sum(step.seconds for step in steps)
    time = duration(least)
    if most > 1.5 * least:  # A smaller difference would be lost in the error of the estimate.
        time += f", or up to {duration(most)} if every survivor needs the full attack"
    advice = f" {shorter}" if most > _SUGGESTED_LIMIT_SECONDS else ""
    messenger.say(f"The attacks will take about {time}, less any work that is stored.{advice}")


def _try_estimates(loaded: LoadedModel, estimates: Iterator[Estimate]) -> list[Estimate]:
    with suppress(Exception):  # The work itself will meet the same error, and report it.
        return catch_crash((loaded.name, loaded.data.info.name), partial(list, estimates))
    return []
