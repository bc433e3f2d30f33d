"""Parses the command line, and turns any error into one message and an exit status."""

import argparse
import ctypes
import faulthandler
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from harness import __version__
from harness.cli.evaluate import note_refusal
from harness.core.errors import InputError, ModelError, describe, suggest
from harness.runtime.crashes import supervise

_COMMANDS = (
    "evaluate",
    "harden",
    "train",
    "report",
    "reproduce",
    "list",
    "check",
    "compare",
    "gate",
    "verify",
)
_RESUME = "Finished epochs and records are kept; the same command with the run's --out resumes."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        """Show a list as `NAME...`, where argparse would write `NAME [NAME ...]`."""
        if action.nargs == "+" and action.metavar:
            return f"{action.metavar}..."
        return super()._format_args(action, default_metavar)


def _make_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, because a new option could break the scripts that used them.
    parser = _Parser(
        prog="advharness",
        description="Evaluate the adversarial robustness of image classifiers.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"advharness {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"harness.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=_HelpFormatter,
            allow_abbrev=False,
            add_help=False,
        )
        module.add_arguments(command)
        last_group = command.add_argument_group("help")
        last_group.add_argument("-h", "--help", action="help", help="show this help")
        last_group.add_argument("--debug", action="store_true", help="show tracebacks")
        command.set_defaults(run=module.run, parser=command)
    return parser


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        raise InputError(f"Unknown command '{arguments[0]}'. {suggest(arguments[0], _COMMANDS)}")
    for before, word in zip(["the command", *arguments], arguments, strict=False):
        if not word.strip() or (word.startswith("--") and word.find("=") == len(word) - 1):
            raise InputError(
                f"The value after {word.strip() or before} is empty, as from a variable that is "
                "not set. Give a value, or leave the option out."
            )
    parsed, unknown = _make_parser().parse_known_args(arguments)
    if unknown:
        nearest = suggest(unknown[0], parsed.parser._option_string_actions)
        raise InputError(f"Unknown option '{unknown[0]}'. {nearest}")
    return parsed


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status.

    The status is 1 if a model, a check or a gate failed, and 2 for any other error. Like a shell,
    this function reports a signal as 128 plus its number.
    """
    try:
        try:
            parsed = parse_arguments(arguments)
            return int(parsed.run(parsed))
        except InputError:
            note_refusal(arguments)
            raise
    except BrokenPipeError:  # The reader of the output, such as `head`, has closed it.
        return 128 + 13  # Windows has no signal.SIGPIPE.
    except KeyboardInterrupt:
        print(f"Interrupted. {_RESUME}", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if "--debug" in arguments:
            raise
        message = f"error: {describe(error)}"
        if isinstance(error, OSError):
            message += f". Free some space, or fix the path. {_RESUME}"
        elif not isinstance(error, InputError | ModelError):
            message += ". This was not foreseen; --debug shows the traceback."
        print(message, file=sys.stderr)
        return 1 if isinstance(error, ModelError) else 2


def run() -> None:
    """Set up the process and run `sys.argv`, for `python -m harness` and `advharness`."""
    if "--debug" in sys.argv:
        faulthandler.enable()
    else:
        supervise()
    keep_freed_memory()
    _limit_thread_spinning()
    for stream in (sys.stdout, sys.stderr):  # A pipe on Windows cannot encode ε.
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which costs page faults later."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # The two parameters are from glibc's malloc.h. We chose sizes above a usual batch's.
        m_trim_threshold, m_mmap_threshold = -1, -3
        libc.mallopt(m_trim_threshold, 2**30)
        libc.mallopt(m_mmap_threshold, 2**28)


def _limit_thread_spinning() -> None:
    """Make torch's idle threads sleep sooner, so that they do not starve other jobs.

    OpenMP reads this variable once, so it must be set before torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # libgomp's default is 300,000.
