"""The names of the tasks, and the import of a task's parts on first use."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # That module imports numpy, which `--help` must not wait for.
    from harness.core.scoring import Scoring

CLASSIFICATION = "classification"
TASKS = (CLASSIFICATION, "multi-label", "segmentation", "detection")


@cache
def task_part(task: str, part: Literal["inputs", "task", "scoring"]) -> Any:
    """Return what `harness/tasks/TASK/PART.py` exports under the part's name in capitals.

    The parts are imported apart, because a report needs the scoring and must not import torch.
    """
    module = importlib.import_module(f"harness.tasks.{task.replace('-', '_')}.{part}")
    return getattr(module, part.upper())


def scoring_of(task: str | None) -> "Scoring":
    scoring: Scoring = task_part(task or CLASSIFICATION, "scoring")
    return scoring
