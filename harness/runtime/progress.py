"""Progress on standard error: bars in a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 15
Update = Callable[[float, str], None]
"""Takes the amount done so far, and a few words of status."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Messenger:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def say(self, message: str) -> None:
        self.console.print(message)

    @contextmanager
    def muted(self) -> Iterator[None]:
        was_quiet, self.console.quiet = self.console.quiet, True
        try:
            yield
        finally:
            self.console.quiet = was_quiet

    @contextmanager
    def progress(self, title: str, total: float) -> Iterator[Update]:
        if not self.console.is_terminal:
            yield self._lines(title, total)
            return
        words = TextColumn("{task.description}", markup=False)
        left = TimeRemainingColumn(elapsed_when_finished=True)
        columns = (words, BarColumn(), TaskProgressColumn(), left)
        with Progress(*columns, console=self.console, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done, status: bar.update(
                task, completed=done, description=f"{title}: {status}"
            )

    def _lines(self, title: str, total: float) -> Update:
        self.say(title)
        first: tuple[float, float] | None = None
        last_line = time.monotonic()

        def update(done: float, status: str) -> None:
            nonlocal first, last_line
            now = time.monotonic()
            first = first or (now, done)  # a resumed job does not start from 0
            if now - last_line >= _SECONDS_BETWEEN_LINES and done > first[1]:
                left = (now - first[0]) * (total - done) / (done - first[1])
                self.say(f"{title}: {done / total:.0%}, {status}, about {duration(left)} left")
                last_line = now

        return update
