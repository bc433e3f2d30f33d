"""From a name, a file or a module to an adapter."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError, ModelError
from harness.core.info import DatasetInfo, Recipe
from harness.core.registry import MODELS, Choice
from harness.core.sources import code_hash
from harness.core.storage import digest, file_digest
from harness.data.splits import Dataset
from harness.models.exported import load_exported
from harness.models.hub import HUBS, load_pretrained
from harness.run.environment import seed_everything
from harness.run.settings import Settings
from harness.subjects.checkpoints import load_weights
from harness.training.loop import Job

_QUICK_EPOCHS = 2
_QUICK_STEPS = 300
_QUICK_IMAGES = 20_000


class Plain(ModelAdapter):
    """A module that knows nothing of the harness. It is taken as trained."""

    def __init__(self, dataset: DatasetInfo, network: nn.Module) -> None:
        super().__init__(dataset)
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return self.network(images)


@dataclass(frozen=True)
class Source:
    """A model before it is built for a data set."""

    name: str
    factory: Callable[[DatasetInfo], Any]
    defined_by: object = None
    file: Path | None = None
    weights: Path | None = None
    weights_key: str | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether the release alone decides what it computes, so that no replay is needed."""
        return getattr(self.defined_by, "__module__", "").startswith("harness.models.")


@dataclass(frozen=True)
class Built:
    name: str
    adapter: ModelAdapter
    code: str
    job: Job | None
    """The training that it still needs, if any."""
    source: Source
    notes: tuple[str, ...] = ()
    """The choices that were made in loading it, each with the way to make the other."""


def named_source(text: str, offline: bool) -> Source:
    hub, _, identifier = text.partition(":")
    if hub.lower() in HUBS and identifier:
        name = f"{hub.lower()}:{identifier}"
        return Source(name, lambda dataset: load_pretrained(name, dataset, offline))
    path = Path(text).expanduser()
    if path.suffix.lower() == ".pt2":
        return Source(path.stem, partial(load_exported, path), file=path)
    if path.is_file() and not MODELS.knows(text):
        raise InputError(
            f"{text} is not a torch.export program (.pt2), so it lacks its architecture. Register "
            f"that with --plugin, and pass --weights NAME={text}."
        )
    choice = MODELS.choose(text)
    factory = choice.entry.load()
    require_options(choice, factory, "dataset")
    return Source(choice.name, partial(factory, **choice.options), defined_by=factory)


def require_options(choice: Choice, factory: Callable[..., Any], *arguments: object) -> None:
    try:
        inspect.signature(factory).bind(*arguments, **choice.options)
    except TypeError as error:
        names = list(inspect.signature(factory).parameters)[len(arguments) :]
        fix = f"Its options are: {', '.join(names) or 'none'}."
        if arguments and not choice.options:
            fix = "A model's factory takes one argument, the DatasetInfo."
        raise InputError(f"Cannot build '{choice.name}': {error}. {fix}") from error


def build(source: Source, data: Dataset, settings: Settings) -> Built:
    adapter, code = build_adapter(source, data.info, settings.seed)
    recipe = None if source.weights else adapter.recipe()
    if recipe is None:
        return Built(source.name, adapter, code, None, source)
    if data.train is None or len(data.train) < 2:
        raise InputError(
            f"{source.name} must be trained, but {data.info.name} has no training split. Add one "
            f"(x_train and y_train, or a train/ folder), or pass --weights {source.name}=FILE."
        )
    train = data.train.framed(adapter.framing) if adapter.framing else data.train
    most_images = _QUICK_IMAGES if settings.quick else None
    job = Job(_adjusted(recipe, settings), train, settings.seed, most_images)
    return Built(source.name, adapter, code, job, source)


def build_adapter(source: Source, info: DatasetInfo, seed: int) -> tuple[ModelAdapter, str]:
    """A private adapter, and a hash of its code."""
    seed_everything(seed)
    module = source.factory(info)
    if not isinstance(module, nn.Module):
        raise ModelError(f"its factory returned {type(module).__name__}. Return a torch.nn.Module.")
    if source.file is None and not inspect.isclass(source.defined_by):
        module = _private_copy(module)
    adapter = module if isinstance(module, ModelAdapter) else Plain(info, module)
    if source.weights:
        load_weights(adapter, source.weights, source.name)
    if source.file:
        return adapter, digest(file_digest(source.file))
    parts = {type(part) for part in adapter.modules()}
    return adapter, code_hash([*parts, *filter(None, [source.defined_by])])


def _private_copy(module: nn.Module) -> nn.Module:
    """The module may be the user's own object, which must keep its mode, device and weights."""
    derived = {  # weight_norm and the like leave tensors that deepcopy refuses
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, derived)
    except Exception as error:
        raise ModelError(
            f"it cannot be copied ({error}), and your own object is never changed. Register a "
            "harness.ModelAdapter class that builds the network in its __init__."
        ) from error


def _adjusted(recipe: Recipe, settings: Settings) -> Recipe:
    if settings.epochs:
        return replace(recipe, epochs=settings.epochs, min_steps=0)
    if settings.quick:
        epochs, steps = min(recipe.epochs, _QUICK_EPOCHS), min(recipe.min_steps, _QUICK_STEPS)
        return replace(recipe, epochs=epochs, min_steps=steps)
    return recipe
