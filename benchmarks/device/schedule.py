"""Running the steps in turn within one deadline, each in a process of its own."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from benchmarks.device.checks import Check
from benchmarks.device.steps import ROOT, Step
from harness.core.errors import describe

_RESERVED_SHARE = 0.7
"""A step may overrun until the later ones have only this part of their shares left (our choice)."""


class Process(NamedTuple):
    status: int | None
    """The exit status, or None if the process was cut off."""
    seconds: float
    output: str
    errors: str


@dataclass
class Outcome:
    step: Step
    verdict: Literal["unfinished", "passed", "failed", "cut", "skipped"] = "unfinished"
    reason: str = ""
    on_device: Process | None = None
    on_cpu: Process | None = None
    checks: list[Check] = field(default_factory=list)


@dataclass
class Schedule:
    """The device runs one step at a time, so that no step spoils the timing of another."""

    seconds: float
    environment: Mapping[str, str]
    on_change: Callable[[Sequence[Outcome]], None]
    has_spare_cores: bool
    """Whether the CPU's runs go on beside the later steps."""
    _stopped: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, steps: Sequence[Step]) -> list[Outcome]:
        self._outcomes = [Outcome(step) for step in steps]
        self._publish()
        end, total = time.monotonic() + self.seconds, sum(step.share for step in steps)
        with ThreadPoolExecutor(len(steps)) as pool:
            try:
                judgements = []
                for number, outcome in enumerate(self._outcomes):
                    later = sum(step.share for step in steps[number + 1 :]) / total
                    deadline = end - _RESERVED_SHARE * later * self.seconds
                    is_done = self._run_on_device(outcome, deadline)
                    self._publish()
                    if is_done and self.has_spare_cores:
                        judgements.append(pool.submit(self._judge, outcome, end))
                    elif is_done:
                        self._judge(outcome, deadline)
                for judgement in judgements:
                    judgement.result()
            finally:
                self._stopped.set()
        return self._outcomes

    def _run_on_device(self, outcome: Outcome, deadline: float) -> bool:
        step = outcome.step
        if step.why_skipped or (step.needs and not step.needs.exists()):
            outcome.verdict = "skipped"
            outcome.reason = step.why_skipped or "an earlier step did not write its weights"
            return False
        outcome.on_device = self._execute(step.command, deadline)
        return _has_succeeded(outcome, outcome.on_device, "the device")

    def _judge(self, outcome: Outcome, deadline: float) -> None:
        if reference := outcome.step.reference:
            outcome.on_cpu = self._execute(reference, deadline, CUDA_VISIBLE_DEVICES="")
        if not outcome.on_cpu or _has_succeeded(outcome, outcome.on_cpu, "the CPU"):
            try:
                outcome.checks = outcome.step.check()
                failed = [check.subject for check in outcome.checks if not check.holds]
            except Exception as error:  # The other steps must still get their turn.
                failed = [f"the results could not be compared ({describe(error)})"]
            outcome.verdict, outcome.reason = "failed" if failed else "passed", "; ".join(failed)
        self._publish()

    def _execute(self, arguments: list[str], deadline: float, **variables: str) -> Process:
        started = time.monotonic()
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                process_group=0,
            )
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    if self._stopped.wait(0.05):
                        break
                status = process.poll()
            finally:
                # The command's own workers would otherwise keep the device busy.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            texts = []
            for file in (output, errors):
                file.seek(0)
                texts.append(file.read().decode(errors="replace"))
        return Process(status, time.monotonic() - started, *texts)

    def _publish(self) -> None:
        with self._lock:
            self.on_change(self._outcomes)


def _has_succeeded(outcome: Outcome, process: Process, where: str) -> bool:
    """Return whether the process has succeeded, and if not, note that in the outcome."""
    if process.status is None:
        outcome.verdict, outcome.reason = "cut", f"its time ran out on {where}"
    elif process.status:
        outcome.verdict, outcome.reason = "failed", f"exit status {process.status} on {where}"
    return process.status == 0
