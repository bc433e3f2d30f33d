"""The description of a model before it is built, and how a name or a path is resolved to one."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.config.saved_folders import add_hub_prefix, hub_folder
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.input_spec import InputSpec
from harness.core.registry import MODELS, require_options
from harness.core.task_names import task_part
from harness.loading.checkpoints.files import is_torchscript
from harness.loading.checkpoints.series import Series
from harness.records.hardening import hardened_name


@dataclass(frozen=True)
class TrialReport:
    """The input trial's sentences for the report. Each is empty if there is nothing to say."""

    choice: str = ""
    """The preprocessing that the trial chose where none was stated, with the evidence."""
    fits_better: str = ""
    """A warning that other preprocessing fits clearly better than the stated one."""


@dataclass(frozen=True)
class ModelSource:
    """All that is needed to build a model for any data set."""

    name: str
    factory: Callable[..., Any]
    """The function that makes the model from a `DatasetInfo`, and for a hub also a `Tuning`."""
    defined_by: object = None
    """The registered class or function, whose code is hashed."""
    file: Path | None = None
    """The file that holds the whole model, such as an ONNX file."""
    weights: Path | None = None
    weights_key: str | None = None
    logits_place: str | None = None
    """The value of `--logits`, which selects the logits among several outputs."""
    input_spec: InputSpec = field(default_factory=InputSpec)
    """The preprocessing that the user has stated or the input trial has found."""
    class_names: tuple[str, ...] | None = None
    """The value of `--classes`."""
    prompts: tuple[str, ...] = ()
    """The values of `--prompt`, which only a zero-shot model reads."""
    trial: TrialReport | None = None
    """The report of the input trial, or None until the trial has run."""
    checks_stated_input: bool = True
    """False if nobody will read the trial's warning that other preprocessing fits better."""
    hub: bool = False
    """True for an architecture of timm, torchvision or transformers."""
    folder: Path | None = None
    """The local folder in which a hub's library saved the model."""
    series: Series | None = None
    """The checkpoints, if `--weights` gives several. `weights` is then one of them."""
    hardened: Path | None = None
    """The file from `harden` whose weights replace those of the model `hardened_from`."""
    hardened_from: str = ""

    @property
    def given_name(self) -> str:
        """The name by which options know the model. Its checkpoints and hardened form share it."""
        return self.series.model if self.series else self.hardened_from or self.name

    @property
    def is_earlier_checkpoint(self) -> bool:
        return self.series is not None and self.weights != self.series.last

    def with_weights(self, weights: Path | Series | None) -> "ModelSource":
        if isinstance(weights, Series):
            return replace(self, weights=weights.last, series=weights)
        return replace(self, weights=weights)

    def hardened_by(self, file: Path) -> "ModelSource":
        """Return this model with other weights. It keeps its preprocessing, with no new trial."""
        name = hardened_name(self.name)
        return replace(self, name=name, hardened=file, hardened_from=self.name, trial=TrialReport())

    def each_checkpoint(self) -> list["ModelSource"]:
        """Return a source for each checkpoint of a series, or else only this source."""
        if self.series is None:
            return [self]
        return [replace(self, name=name, weights=file) for name, file in self.series.files.items()]

    @property
    def is_built_in(self) -> bool:
        """True if the package version decides what the model computes, so no replay is needed."""
        return getattr(self.defined_by, "__module__", "").startswith("harness.models.")


def named_source(text: str, offline: bool) -> ModelSource:
    """Resolve one value of `--models`: a registered name, a hub's identifier, or a path."""
    path = Path(text).expanduser()
    full_text = add_hub_prefix(text)
    if path.is_file() and not MODELS.knows(full_text):
        raise InputError(_explain_unusable_file(path, full_text))
    choice = MODELS.choose(full_text)
    factory = choice.entry.load()
    if choice.matched is None:
        require_options(choice, factory, "dataset")
        return ModelSource(choice.name, partial(factory, **choice.options), defined_by=factory)
    # The text has matched a pattern, such as `timm:*` or `*.onnx`.
    file = path if choice.entry.is_file_format else None
    require_options(choice, _with_offline(factory, offline), "dataset", "identifier")

    def load(dataset: DatasetInfo, *tuning: object) -> Any:
        loaders = task_part(dataset.task, "inputs").loaders if choice.entry.is_built_in else {}
        chosen = _with_offline(loaders.get(choice.entry.name, factory), offline)
        return chosen(dataset, file or choice.matched, *tuning, **choice.options)

    # What a built-in loader loads is not built in, so it must pass a replay like any user's model.
    defined_by = None if choice.entry.is_built_in else choice.entry.load()
    hub = choice.entry.is_built_in and not file
    name = file.stem if file else choice.name
    if full_text != text:  # A folder gives the model its name, however the path is written.
        name = Path(os.path.abspath(path)).name  # noqa: PTH100
    folder = hub_folder(full_text) if hub else None
    return ModelSource(name, load, defined_by, file, hub=hub, folder=folder)


def _with_offline(factory: Callable[..., Any], offline: bool) -> Callable[..., Any]:
    takes_it = "offline" in inspect.signature(factory).parameters
    return partial(factory, offline=offline) if takes_it else factory


def _explain_unusable_file(path: Path, text: str) -> str:
    if path.suffix.lower() in (".joblib", ".pickle", ".pkl"):
        kind, loader = "a pickle", "joblib.load"
    elif is_torchscript(path):
        kind, loader = "TorchScript", "torch.jit.load"
    else:
        return (
            f"{text} is neither a torch.export program (.pt2) nor ONNX, so it lacks its "
            f"architecture. Name that, as in --models timm:resnet18 --weights {text}, or register "
            "it with --plugin."
        )
    return (
        f"{text} is {kind}, which runs code as it loads. If you trust it, register a function "
        f"that returns {loader}({text!r}) with --plugin."
    )
