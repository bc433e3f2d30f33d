"""Waiting for code that cannot be stopped, such as a call to a service."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")


def in_background(action: Callable[[], Result], seconds: float | None = None) -> Future[Result]:
    """Run `action` in a thread, and wait until it is done, the time is up or Ctrl-C is pressed.

    The thread is a daemon, since a `ThreadPoolExecutor`'s would keep the process from ending.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    wait([future], seconds)
    return future
