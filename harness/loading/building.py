"""Building an adapter from a source, with its weights, its preprocessing and its training job."""

import inspect
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from harness.config.saved_folders import folder_digest
from harness.config.settings import Settings
from harness.core.adapter import ModelAdapter
from harness.core.code_hash import code_hash
from harness.core.errors import InputError
from harness.core.info import DatasetInfo, Framing, Recipe
from harness.core.storage import digest, file_digest
from harness.data.splits import Dataset
from harness.loading.adapters.copying import private_copy
from harness.loading.adapters.module import adapter_for
from harness.loading.checkpoints.hardened import load_hardened
from harness.loading.checkpoints.state_dicts import load_weights, nearest_weights
from harness.loading.input_spec.applying import apply_input_spec, prepare_for_data, scaled_info
from harness.loading.sources import ModelSource
from harness.models.hubs.fine_tuned import HubSettings
from harness.runtime.environment import seed_everything, use_exact_kernels
from harness.training.loop import TrainingJob

# These limits on training under `--quick` are our choice, and trade accuracy for a short wait.
_QUICK_EPOCHS = 2
_QUICK_STEPS = 300
_QUICK_IMAGES = 20_000


@dataclass(frozen=True)
class BuiltModel:
    """A model that has been built for one data set, and that may still need training."""

    name: str
    adapter: ModelAdapter
    code: str
    """A hash of the code or the file that defines the model."""
    job: TrainingJob | None
    """The training job, or None if the model came trained."""
    source: ModelSource
    notes: tuple[str, ...] = ()
    """Sentences on the choices that loading made, and on how to override each."""
    framing: Framing | None = None
    """The resizing and cropping of image files for this model."""
    bare: ModelAdapter | None = None
    """The adapter without its preprocessing, on which the input trial tries its candidates."""


def build(source: ModelSource, data: Dataset, settings: Settings) -> BuiltModel:
    """Build the model for this data set, with a training job if it has a recipe and no weights."""
    bare, code, notes = _build_bare(source, data.info, settings.seed)
    if not (settings.scoring.has_one_class or source.weights) and bare.recipe():
        raise InputError(
            f"{source.name} must be trained, and only classifiers are trained here. Give a model "
            f"that is trained for {settings.task}."
        )
    adapter, framing, input_notes = prepare_for_data(bare, source, data)
    notes += input_notes
    if source.weights and adapter.recipe() and (settings.epochs or not source.is_built_in):
        notes += (
            f"{source.name} has --weights, so its recipe is not run. harden trains it further.",
        )
    recipe = None if source.weights or source.hardened else adapter.recipe()
    if recipe is None:
        return BuiltModel(source.name, adapter, code, None, source, notes, framing, bare)
    if data.train is None or len(data.train) < 2:
        raise InputError(
            f"{source.name} must be trained, but {data.info.name} has no training split. Add one "
            f"(x_train and y_train, or a train/ folder), or pass --weights {source.name}=FILE."
        )
    train = data.train.framed(framing) if framing else data.train
    most_images = _QUICK_IMAGES if settings.quick else None
    job = TrainingJob(_adjust_recipe(recipe, settings), train, settings.seed, most_images)
    return BuiltModel(source.name, adapter, code, job, source, notes, framing)


def build_adapter(
    source: ModelSource, info: DatasetInfo, seed: int
) -> tuple[ModelAdapter, str, tuple[str, ...]]:
    """Return a private adapter, a hash of its code, and notes on the choices that loading made.

    Unlike `build`, this function needs only a description of the data.
    """
    bare, code, notes = _build_bare(source, info, seed)
    adapter, _ = apply_input_spec(bare, source, info)
    return adapter, code, notes


def _build_bare(
    source: ModelSource, info: DatasetInfo, seed: int
) -> tuple[ModelAdapter, str, tuple[str, ...]]:
    """Return what `build_adapter` does, but without the source's preprocessing."""
    seed_everything(seed)
    spec = source.input_spec
    if source.file:
        info = scaled_info(info, spec)
    module = _private_module(source, info)
    use_exact_kernels()  # A user's training code often selects fast kernels as it is imported.
    adapter = adapter_for(module, info)
    adapter._logits_path = source.logits_place
    notes: tuple[str, ...] = ()
    if source.weights:
        notes = load_weights(adapter, source.weights, source.name, source.weights_key)
    elif spec.normalises and adapter.recipe():
        raise InputError(
            f"{source.name} is trained by the harness, and --mean and --std are for trained "
            "models. Normalise the images in its forward."
        )
    if source.hardened:
        load_hardened(adapter, source.hardened)
    if source.class_names:
        adapter.class_names = source.class_names
    code = _hash_definition(source, adapter)
    # These two options change what the model computes, and leave no trace in its tensors.
    steps = [spec.channel_order, spec.head_activation]
    return adapter, digest(code, steps) if any(steps) else code, notes


def _hash_definition(source: ModelSource, adapter: ModelAdapter) -> str:
    """Hash the model's file, or else the code of its layers and its factory."""
    factories = [source.defined_by] if source.defined_by else []
    if source.file:
        return digest(file_digest(source.file), *(code_hash([loader]) for loader in factories))
    layer_types = {type(layer) for layer in adapter.modules()}
    code = code_hash([*layer_types, *factories])
    return digest(code, folder_digest(source.folder)) if source.folder else code


def _private_module(source: ModelSource, info: DatasetInfo) -> nn.Module:
    """Call the factory, and copy its module if the user may still hold any part of that module."""
    created: set[int] = set()

    def record(_module: nn.Module, _name: str, tensor: Tensor) -> None:
        created.add(id(tensor))

    with (
        register_module_parameter_registration_hook(record),
        register_module_buffer_registration_hook(record),
    ):
        module = source.factory(info, _tuning(source)) if source.hub else source.factory(info)
    if not isinstance(module, nn.Module):
        return adapter_for(module, info)
    tensors = set(map(id, [*module.parameters(), *module.buffers()]))
    is_new = inspect.isclass(source.defined_by) and tensors <= created
    return module if source.file or source.is_built_in or is_new else private_copy(module)


def _tuning(source: ModelSource) -> HubSettings:
    find = partial(nearest_weights, source.weights, source.weights_key) if source.weights else None
    side = source.input_spec.image_size
    return HubSettings(find, side, source.folder, source.prompts, source.class_names)


def _adjust_recipe(recipe: Recipe, settings: Settings) -> Recipe:
    if settings.epochs:
        return replace(recipe, epochs=settings.epochs, min_steps=0)
    if settings.quick:
        epochs = min(recipe.epochs, _QUICK_EPOCHS)
        return replace(recipe, epochs=epochs, min_steps=min(recipe.min_steps, _QUICK_STEPS))
    return recipe
