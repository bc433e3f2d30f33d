"""Makes the import of torch, pandas and matplotlib cheaper for a command."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected_imports() -> Iterator[None]:
    """Hide the objects that the block makes from the garbage collector, now and at the exit.

    The libraries define several hundred thousand objects that live as long as the process does.
    A process that has imported torch already is a caller's, and its collector is left alone.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
