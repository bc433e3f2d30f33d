"""Collects a run's notes and failures, which are printed at once and stored for the report."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.core.errors import AttackError, InputError, describe
from harness.runtime.crashes import catch_crash
from harness.runtime.progress import Messenger


@dataclass
class Journal:
    messenger: Messenger
    debug: bool = False
    """If true, a model's error is raised and not recorded."""
    names_threats: bool = False
    """True if the run has several threat models, so that a failure must name its own."""
    started: float = field(default_factory=time.time)
    """The time from which `--time-limit` counts."""
    notes: list[str] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)

    def note(self, *messages: str) -> None:
        for message in messages:
            if message not in self.notes:
                self.notes.append(message)
                self.messenger.say(message)

    def fail(
        self, model: str, dataset: str, error: BaseException, attack: str = "", threat: str = ""
    ) -> None:
        if self.debug:
            raise error
        in_threat = f" ({threat})" if threat and self.names_threats else ""
        if attack and isinstance(error, AttackError):
            message = f"The attack {attack}{in_threat} failed on {model}: {describe(error)}"
        else:
            under = f" under {attack}" if attack else ""
            message = f"{model} failed{under}{in_threat}: {describe(error)}"
        where = {"model": model, "dataset": dataset, "attack": attack, "threat": threat}
        self.failures.append(where | {"message": message})
        self.messenger.say(message)

    def attempt(self, model: str, dataset: str, action: Callable[[], object]) -> bool:
        """Run one step of a model, record any failure, and return whether the step succeeded.

        Bad input and disk errors are not the model's fault, so they stop the whole run.
        """
        try:
            catch_crash((model, dataset), action)
        except InputError:
            raise
        except Exception as error:
            if _is_disk_error(error):
                raise
            self.fail(model, dataset, error)
            return False
        return True


def _is_disk_error(error: Exception) -> bool:
    if isinstance(error, FileNotFoundError | ConnectionError | TimeoutError):
        return False
    # Libraries raise an OSError without an errno for a model that they cannot find or read.
    return isinstance(error, OSError) and error.errno is not None
