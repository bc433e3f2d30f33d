"""Work items on Dask. Models, plugin code and images travel with the work, and records come back,
so the machines share no folder."""

import logging
import os
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import cloudpickle
import distributed
import torch

from harness.core.errors import InputError, describe
from harness.core.sources import IMPORTED_WITH, is_users, modules_behind
from harness.run.environment import choose_device, isolated
from harness.run.executors import Tag
from harness.run.settings import Settings
from harness.run.work import Cast, Outcome, Work, perform

_WAIT_SECONDS = 60
_LOOPBACK = "127.0.0.1"
_ONE_AT_A_TIME = threading.Lock()  # seeds and precision are global to a worker's process


class _Stage(distributed.WorkerPlugin):
    """Holds the models on a worker. Dask gives it to restarted and late workers too."""

    def __init__(self, payload: bytes, device: str | None) -> None:
        self.payload, self.device_name = payload, device
        self.loaded: tuple[Cast, torch.device] | None = None

    def load(self) -> tuple[Cast, torch.device]:
        if self.loaded is None:
            cast, device = cloudpickle.loads(self.payload), choose_device(self.device_name)
            for target in cast.targets.values():
                target.adapter.to(device)
            self.loaded = cast, device
        return self.loaded


def _perform_remotely(stage: str, packed: bytes) -> Outcome:
    plugin: Any = distributed.get_worker().plugins[stage]
    with _ONE_AT_A_TIME, isolated():
        return perform(cloudpickle.loads(packed), *plugin.load())


class Cluster:
    def __init__(self, settings: Settings, cast: Cast, device: torch.device) -> None:
        self.settings, self.cast, self.device = settings, cast, device
        self.stage = f"advharness-{uuid.uuid4().hex}"
        self._resources = ExitStack()
        self._client: Any = None

    def map(self, jobs: Iterable[tuple[Tag, Work]]) -> Iterator[tuple[Tag, Outcome | Exception]]:
        client = self._client = self._client or self._connect()
        waiting = iter(jobs)
        running: dict[Any, Tag] = {}
        finished = distributed.as_completed(loop=client.loop)

        def top_up() -> None:
            # Only a few items are in flight, so memory does not grow with the data.
            room = 2 * max(len(client.nthreads()), 1) - len(running)
            for tag, work in islice(waiting, max(room, 0)):
                future = client.submit(
                    _perform_remotely, self.stage, cloudpickle.dumps(work), pure=False
                )
                running[future] = tag
                finished.add(future)

        top_up()
        for future in finished:
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
                if future.status == "cancelled":
                    outcome = InputError("The cluster was lost. The same command resumes the run.")
            tag = running.pop(future)
            top_up()
            yield tag, outcome

    def close(self) -> None:
        self._resources.close()
        # The models left the GPU to the workers. `reproduce` goes on to draw figures with them.
        for target in self.cast.targets.values():
            target.adapter.to(self.device)

    def _connect(self) -> Any:
        address = self.settings.scheduler or self._resources.enter_context(self._local_cluster())
        try:
            client = self._resources.enter_context(
                distributed.Client(address, timeout=10, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask workers answer at {address} ({describe(error)[:120]}). Start a scheduler "
                "and its workers, or use --workers N."
            ) from error
        device = self.settings.device and self.device.type
        client.register_plugin(_Stage(self._pack(), device), name=self.stage)
        self._resources.callback(_dismiss, client, self.stage)
        return client

    def _local_cluster(self) -> Any:
        count = self.settings.workers or 1
        threads = str(max(1, torch.get_num_threads() // count))
        workers = {}
        for number in range(count):
            environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
            if self.device.type == "cuda":
                environment["CUDA_VISIBLE_DEVICES"] = gpu_for(number, self.device)
            options = {"nthreads": 1, "host": _LOOPBACK, "memory_limit": 0, "env": environment}
            options |= {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
            workers[number] = {
                "cls": distributed.Nanny,
                "options": options | {"silence_logs": logging.ERROR},
            }
        scheduler = {"host": _LOOPBACK, "port": 0, "dashboard": False}
        scheduler["dashboard_address"] = f"{_LOOPBACK}:0"
        return distributed.SpecCluster(
            workers,
            {"cls": distributed.Scheduler, "options": scheduler},
            silence_logs=logging.ERROR,
        )

    def _pack(self) -> bytes:
        """The cast on the CPU, with the user's code by value, which workers could not import."""
        adapters = [target.adapter for target in self.cast.targets.values()]
        classes = {type(part) for adapter in adapters for part in adapter.modules()}
        classes |= set(map(type, self.cast.attacks.values()))
        plugins = [sys.modules[name] for name in IMPORTED_WITH if name in sys.modules]
        modules = {module for module in modules_behind([*classes, *plugins]) if is_users(module)}
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            for adapter in adapters:
                adapter.cpu()
            return bytes(cloudpickle.dumps(self.cast))
        except Exception as error:
            raise InputError(
                f"The models cannot be sent to workers ({describe(error)[:200]}). Remove open "
                "files and locks from them, or run without --workers and --scheduler."
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def gpu_for(worker: int, device: torch.device) -> str:
    """The worker's GPU, among those that this process may see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [*map(str, range(torch.cuda.device_count()))]
    return gpus[worker % len(gpus) if device.index is None else device.index]


def _dismiss(client: Any, stage: str) -> None:
    if client.status == "running":
        client.unregister_worker_plugin(stage)
