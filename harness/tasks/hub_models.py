"""The parts of loading from Hugging Face and torchvision that segmenters and detectors share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.extras import import_extra
from harness.core.info import DatasetInfo
from harness.models.declarations import parse_declaration, unsupported_task
from harness.models.hubs.fine_tuned import HubSettings
from harness.models.hubs.hugging_face import (
    has_processor,
    missing_weights,
    refuse_code,
    unused_weight_notes,
)
from harness.models.hubs.preprocessing import ASSUMED
from harness.models.hubs.pretrained import Loader, hub_loader
from harness.tasks.image_processors import restate
from harness.tasks.preprocessing import Steps
from harness.tasks.whole_images import LoadedNetwork

_CLASSIFICATION = "image classification"

TaskLoader = Callable[[DatasetInfo, str, bool, HubSettings, dict[str, Any]], LoadedNetwork]


def factory(hub: str, load: TaskLoader) -> Callable[..., ModelAdapter]:
    """Return a factory with the signature and the error messages of the classifiers'."""
    return hub_loader(hub)(cast(Loader, load))


def wrong_task(title: str, task: str | None, dataset: DatasetInfo) -> InputError:
    """Return the refusal of a model for another task. A `task` of None is classification."""
    if task:
        return unsupported_task(title, task)
    return InputError(
        f"{title} is a model for {_CLASSIFICATION}, and {dataset.name} is for {dataset.task}. "
        "Give a model for that task, or data with one class for each image."
    )


def built_for_checkpoint(
    build: Callable[[int], nn.Module], classes: int, settings: HubSettings
) -> tuple[nn.Module, int]:
    """Build the network with the checkpoint's number of classes, and return that number too.

    Heads have a different number of rows for each class, so one more class shows how many.
    """
    assert settings.tensors_for
    network = build(classes)
    saved, own = settings.tensors_for(network), network.state_dict()

    def rows_beyond(state: Mapping[str, Tensor], key: str) -> int:
        return len(state[key]) - len(own[key]) if state[key].ndim and own[key].ndim else 0

    if misfits := [key for key in own if key in saved and rows_beyond(saved, key)]:
        wider = build(classes + 1).state_dict()
        for key in misfits:
            if per_class := rows_beyond(wider, key):
                found = max(1, classes + rows_beyond(saved, key) // per_class)
                return build(found), found
    return network, classes


def load_transformers(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: Mapping[str, Any],
    auto_classes: tuple[str, ...],
) -> tuple[LoadedNetwork, Any]:
    """Return the model of the first of the `auto_classes` that has it, and any image processor."""
    transformers = import_extra("transformers", "hf")
    title, source = f"hf:{identifier}", str(settings.folder or identifier)
    if Path(source, "adapter_config.json").is_file():
        raise InputError(
            f"{title} has a LoRA adapter, which is merged only for classifiers. Save the result "
            "of merge_and_unload() in a folder of its own."
        )
    if Path(source, "config.json").is_file():
        refuse_code(transformers, Path(source))
    safely = {"local_files_only": offline or bool(settings.folder), "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, **safely, **options)
    candidates = (getattr(transformers, name) for name in auto_classes)
    auto_class = next((c for c in candidates if type(config) in c._model_mapping), None)
    # The name of a user's own class says nothing of its task.
    known = [name for name in config.architectures or () if name in dir(transformers)]
    saved_as = parse_declaration({"architectures": known})
    if not auto_class or (known and saved_as.task != dataset.task and not settings.tensors_for):
        if saved_as.task == dataset.task or not (saved_as.other_task or "Classif" in str(known)):
            raise InputError(
                f"{title} is a {config.model_type} model, which cannot be loaded for "
                f"{dataset.task}. Register a harness.ModelAdapter for it, with --plugin."
            )
        raise wrong_task(title, saved_as.other_task, dataset)

    names = parse_declaration({"id2label": config.id2label}).class_names
    notes: tuple[str, ...] = ()
    if settings.tensors_for:
        config.use_pretrained_backbone = False

        def build(classes: int) -> Any:
            if classes != config.num_labels:
                config.num_labels = classes
            return auto_class.from_config(config, trust_remote_code=False)

        own_classes = config.num_labels
        network, classes = built_for_checkpoint(build, own_classes, settings)
        config.num_labels = classes
        names = names if classes == own_classes and saved_as.task == dataset.task else None
    else:
        network, info = auto_class.from_pretrained(source, output_loading_info=True, **safely)
        if missing := missing_weights(info):
            raise InputError(
                f"{title} has no trained weights for {min(missing)}, so it would answer at "
                f"random. Choose a model that was trained for {dataset.task}."
            )
        unused = info["unexpected_keys"] if settings.folder else ()
        notes = unused_weight_notes(title, network, unused)

    processor, steps = None, Steps(channels=getattr(config, "num_channels", 3))
    if has_processor(source, config):
        processor = transformers.AutoImageProcessor.from_pretrained(source, **safely)
        steps, crop_notes = restate(processor, title)
        steps = steps.attributed_to(ASSUMED) if settings.tensors_for else steps
        notes += crop_notes
    else:
        notes += ("has no image processor in its folder. Save that too, with save_pretrained.",)
    dtype = next(network.parameters()).dtype
    loaded = LoadedNetwork(dataset, network.float().eval(), steps, names, notes)
    loaded._low_precision = str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else None
    loaded.takes_pixel_mask = "pixel_mask" in signature(network.forward).parameters
    loaded.options = str(sorted(options.items()))
    return loaded, processor


def torchvision_weights(
    dataset: DatasetInfo, identifier: str, offline: bool, settings: HubSettings
) -> tuple[str, Any]:
    """Return the name of the builder and its weights, or refuse a model for another task."""
    import torchvision

    name, _, version = identifier.lower().partition(".")
    # The subpackage of a builder, such as "detection", gives its task.
    family = torchvision.models.get_model_builder(name).__module__.split(".")[2]
    if (declared := parse_declaration({"task": family})).task != dataset.task:
        raise wrong_task(f"torchvision:{identifier}", declared.other_task, dataset)
    weights = torchvision.models.get_model_weights(name)[version.upper() or "DEFAULT"]
    file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if offline and not settings.tensors_for and not file.exists():
        raise InputError(f"Downloads are off, and {file} is missing. Fetch {weights.url} to there.")
    return name, weights


def load_torchvision(
    dataset: DatasetInfo,
    name: str,
    weights: Any,
    settings: HubSettings,
    options: Mapping[str, Any],
    steps: Steps,
) -> LoadedNetwork:
    """Load the pretrained model, or under `--weights` build its architecture with no download."""
    from torchvision.models import get_model

    names = weights.meta["categories"]
    if not settings.tensors_for:
        return LoadedNetwork(dataset, get_model(name, weights=weights).eval(), steps, names)

    def build(classes: int) -> Any:
        return get_model(name, **{"weights_backbone": None, "num_classes": classes, **options})

    network, classes = built_for_checkpoint(build, len(names), settings)
    names = names if classes == len(names) and "num_classes" not in options else None
    steps = replace(steps, origins=dict.fromkeys(steps.origins, ASSUMED))
    loaded = LoadedNetwork(dataset, network.eval(), steps, names)
    loaded.options = str(sorted(options.items()))
    return loaded
