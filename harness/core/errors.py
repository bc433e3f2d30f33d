"""The errors that reach users, and the wording they share."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The input is bad. The message names the cause and the fix, and the exit status is 2."""


class PluginError(InputError):
    """A user's code failed before any model was built. Unlike a refusal, this is a failed run."""


class ModelError(RuntimeError):
    """One model failed. The others finish, and the command exits with status 1."""


class AttackError(ModelError):
    """An attack or its threat model is at fault, and not the model that it ran on."""


class NotCovered(ModelError):
    """A method cannot certify this model. The message is the cause, as in "it is quantised"."""


class OutOfTime(ModelError):
    """The time for a work item is up. This is not the model's fault, and is never reported."""


class Outage(ModelError):
    """A service has failed on every attempt, but may well answer again later."""


class OutOfQueries(ModelError):
    """The model has had all the queries that `--max-queries` allows."""


def is_full_disk(error: BaseException) -> bool:
    """Return whether the disk or the quota is full, which is no model's fault and stops the run."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known spelling nearest to `name`, or else all of them."""
    choices = sorted(known)
    spellings = {choice.lower(): choice for choice in choices}
    nearest = [spellings[match] for match in get_close_matches(name.lower(), spellings, n=1)]
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def describe(error: BaseException) -> str:
    """Return an error as one line. The name of its type comes first, unless it is one of ours."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | ModelError) else f"{type(error).__name__}: {text}"


def short_list(names: Iterable[object], most: int = 5) -> str:
    """Join the first `most` names with commas for a message, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
