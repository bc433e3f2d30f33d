"""The file of figures and the log, which are written again whenever a step ends."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks.device.schedule import Outcome, Process
from harness.core.storage import write_bytes

FIGURES, LOG = "figures.md", "log.txt"


def write(folder: Path, heading: str, outcomes: Sequence[Outcome]) -> None:
    parts = [heading, summary(outcomes)]
    for outcome in outcomes:
        if outcome.on_device:
            parts += _section(outcome, outcome.on_device)
    write_bytes(folder / FIGURES, ("\n\n".join(parts) + "\n").encode())
    write_bytes(folder / LOG, "\n".join(_log(outcomes)).encode())


def summary(outcomes: Sequence[Outcome]) -> str:
    def seconds(process: Process | None) -> str:
        return f"{process.seconds:.0f}" if process else ""

    rows = [
        [each.step.name, each.verdict, seconds(each.on_device), seconds(each.on_cpu), each.reason]
        for each in outcomes
    ]
    header = ["Step", "Verdict", "Seconds", "Seconds of the CPU's evaluation", "Reason"]
    return tabulate(rows, header, "github", disable_numparse=True)


def _section(outcome: Outcome, process: Process) -> Iterator[str]:
    yield f"## {outcome.step.name}: {outcome.verdict}"
    if rows := [[c.subject, c.figures, "yes" if c.holds else "NO"] for c in outcome.checks]:
        yield tabulate(rows, ["Check", "Figures", "Holds"], "github", disable_numparse=True)
    yield f"```\n{_as_typed(outcome.step.command)}\n{process.output.rstrip()}\n```"


def _log(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        step = outcome.step
        for command, process in (step.command, outcome.on_device), (step.reference, outcome.on_cpu):
            if command and process:
                yield from (_as_typed(command), process.errors, process.output)


def _as_typed(command: list[str]) -> str:
    return f"$ python -m {shlex.join(command)}"
