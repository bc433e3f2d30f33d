"""Where work items run: in this process, or on a Dask cluster."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from harness.config.settings import Settings
from harness.core.extras import import_extra
from harness.engine.performing import perform
from harness.engine.work import SharedObjects, Work, WorkResult
from harness.runtime.crashes import watched

Tag = TypeVar("Tag")


class Executor(Protocol):
    def map(self, jobs: Iterable[tuple[Tag, Work]]) -> Iterator[tuple[Tag, WorkResult | Exception]]:
        """Each job's tag with its outcome or its error, in any order."""


@dataclass
class InProcess:
    shared: SharedObjects
    device: torch.device
    scratch: Path

    def map(self, jobs: Iterable[tuple[Tag, Work]]) -> Iterator[tuple[Tag, WorkResult | Exception]]:
        for tag, work in jobs:
            step = (work.model, work.dataset.name, work.threat, work.attack)
            try:
                yield (
                    tag,
                    watched(step, partial(perform, work, self.shared, self.device, self.scratch)),
                )
            except Exception as error:
                yield tag, error


def open_executor(
    settings: Settings, shared: SharedObjects, device: torch.device, scratch: Path
) -> AbstractContextManager[Executor]:
    if not (settings.workers or settings.scheduler):
        return nullcontext(InProcess(shared, device, scratch))
    import_extra("distributed", "dask")
    from harness.engine.cluster import Cluster

    return closing(Cluster(settings, shared, device))
