"""Turns the fields of `Settings` into command-line flags, and the parsed flags into `Settings`."""

import argparse
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from typing_extensions import TypeVar

from harness.config.settings import Settings, flag
from harness.core.errors import InputError

Kind = TypeVar("Kind", bound=Settings, default=Settings)
_COMMON = "models dataset weights eps threats attacks certify samples time_limit quick out"
_MODELS = "task plugin weights_key head_activation logits classes prompt score_threshold"
_PREPROCESSING = "mean std image_size resize channel_order transparency"
_DATA = "label_column split_column ignore_value class_order layout channels white_level"
_GROUPS = {
    "common options": _COMMON,
    "attacks": "preset norm eps_units target universal full_budget surrogate draws max_queries",
    "detection": "detectors ood no_detection",
    "loading a model": f"{_MODELS} hardened",
    "preprocessing (a value is for all models, and NAME=VALUE for one)": _PREPROCESSING,
    "reading the data": _DATA,
    "training": "method epochs max_clean_loss seeds",
    "running": "seed device batch_size workers scheduler fresh save_adversarial offline",
}
"""The sections of `--help`, in order, each with its fields of `Settings`."""

MODEL_OPTIONS = f"models dataset weights {_MODELS} {_PREPROCESSING} {_DATA}".split()
RUN_OPTIONS = ("quick", "seed", "epochs", "batch_size", "device", "offline")
_ALL_OPTIONS = [option.name for option in fields(Settings)]


def add_settings(
    parser: argparse._ActionsContainer, names: Iterable[str], kind: type[Settings] = Settings
) -> None:
    declared = {option.name: option.metadata for option in fields(kind)}
    for name in names:
        metavar = declared[name]["metavar"]
        form: dict[str, Any] = {"metavar": metavar}
        if metavar.endswith("..."):
            form = {"metavar": metavar.removesuffix("..."), "nargs": "+", "action": "extend"}
        elif metavar.endswith("...]"):
            form = {"metavar": metavar.strip("[.]"), "nargs": "*", "action": "extend"}
        elif not metavar:
            form = {"action": "store_const", "const": True}
        parser.add_argument(flag(name), help=declared[name]["help"], **form)


def add_grouped_settings(
    parser: argparse.ArgumentParser,
    names: Collection[str] = _ALL_OPTIONS,
    kind: type[Settings] = Settings,
) -> argparse._ActionsContainer:
    """Add these settings and `--config` in named groups, and return the group of common options."""
    parser.usage = "%(prog)s [--models NAME...] [--dataset NAME_OR_PATH...] [options]"
    groups = [parser.add_argument_group(title) for title in _GROUPS]
    for group, members in zip(groups, _GROUPS.values(), strict=True):
        add_settings(group, [name for name in members.split() if name in names], kind)
    groups[0].add_argument(
        "--config", metavar="FILE", help="read options from this TOML file; flags override it"
    )
    return groups[0]


def read_settings(arguments: argparse.Namespace, kind: type[Kind] = Settings) -> Kind:  # type: ignore[assignment]
    """Return the settings of the flags, with those of `--config` where no flag is given."""
    from harness.config.files import read_config

    config_file = getattr(arguments, "config", None)
    config = read_config(Path(config_file).expanduser(), kind) if config_file else {}
    flags = {option.name: getattr(arguments, option.name, None) for option in fields(kind)}
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("certify") == []:  # The flag was given with no method after it.
        flags["certify"] = True
    if "threats" in flags:
        config = {name: value for name, value in config.items() if name not in ("norm", "eps")}
    elif "threats" in config and flags.keys() & {"norm", "eps"}:
        raise InputError(
            "The config file sets threats, which stands for --norm and --eps together. To "
            "override it, give --threats, as in --threats linf:0.1,0.3."
        )
    return kind.read(config | flags)
