"""Choosing a run's task: from `--task`, or else from the data, or else from the models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from harness.config.saved_folders import add_hub_prefix
from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.core.registry import MODELS
from harness.core.task_names import TASKS, task_part
from harness.data.loader import Loader
from harness.models.declarations import module_declaration
from harness.models.declared_tasks import DECLARED_TASKS
from harness.tasks.inputs import Claim


def with_task(
    settings: Settings, data: Sequence[Any], loader: Loader, modules: Mapping[str, Any]
) -> Settings:
    """Return the settings with their task, which stays unset for classification."""
    if settings.task:
        return settings
    claims = {
        task: min(task_part(task, "inputs").claim(source, loader) for source in data)
        for task in TASKS
    }
    certain = [task for task, claim in claims.items() if claim is Claim.YES]
    if len(certain) == 1:
        return replace(settings, task=certain[0])
    possible = certain or [task for task, claim in claims.items() if claim is Claim.MAYBE]
    if not possible:
        return settings
    declared = {_declared_task(text, modules, settings) for text in settings.models} - {None}
    if len(declared) == 1 and (task := declared.pop()) in possible:
        return replace(settings, task=task)
    if certain:
        raise InputError(
            f"The data could be for {' or '.join(certain)}, and the models do not settle which. "
            f"Give --task, as in --task {certain[0]}."
        )
    return settings


def _declared_task(text: str, modules: Mapping[str, Any], settings: Settings) -> str | None:
    """Return the task that a model declares, without loading its weights."""
    if isinstance(module := modules.get(text), nn.Module):
        return module_declaration(module).task
    with suppress(Exception):  # Loading the model will meet the same error, and report it.
        choice = MODELS.choose(add_hub_prefix(text))
        if declaration := DECLARED_TASKS.get(choice.entry.name):
            identifier = text if choice.entry.is_file_format else str(choice.matched)
            return declaration(identifier, settings.downloads_off).task
    return None
