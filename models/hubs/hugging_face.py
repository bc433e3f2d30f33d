"""`hf:ID` loads a Hugging Face transformers model from the hub or from a folder."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from harness import DatasetInfo, Framing, InputError
from harness.models.declarations import parse_declaration, unsupported_task
from harness.models.hubs.class_texts import class_texts
from harness.models.hubs.fine_tuned import HubSettings, assumed_preprocessing
from harness.models.hubs.lora import LoraAdapter
from harness.models.hubs.new_heads import BUILT_CLASSES, fit_to_checkpoint
from harness.models.hubs.preprocessing import (
    Preprocessing,
    hugging_face_framings,
    matching_preprocessing,
)
from harness.models.hubs.pretrained import Pretrained, hub_loader
from harness.models.hubs.zero_shot import (
    ZeroShot,
    ZeroShotNetwork,
    is_clip_like,
    same_text_notes,
    tokenise,
)
from harness.toolkit import describe, import_extra

_HEAD = re.compile(r"(cls_)?classifier(\.\w+)?\.weight")
"""transformers' image classifiers give their heads such names."""

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
"""The tokenizer of a CLIP-like model is saved with at least one of these."""

_IMAGENET = Preprocessing(
    Framing((224, 224), (224, 224)), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (0, 1, 2)
)
"""The usual ImageNet size and normalisation are assumed if a folder has no processor."""


@hub_loader("hf")
def load(
    dataset: DatasetInfo,
    identifier: str,
    offline: bool,
    settings: HubSettings,
    options: dict[str, Any],
) -> Pretrained:
    transformers = import_extra("transformers", "hf")
    title = f"hf:{identifier}"
    source = str(settings.folder or identifier)  # A source is a folder or a name on the hub.
    is_local = offline or bool(settings.folder)
    lora = LoraAdapter.find(title, source, is_local)
    sources = [source, lora.base] if lora else [source]
    for folder in map(Path, sources):
        if (folder / "config.json").is_file():
            refuse_code(transformers, folder)
    load_options = {"local_files_only": offline if lora else is_local, "trust_remote_code": False}
    if lora:
        sources[0] = str(lora.folder)
        source = sources[0] if (lora.folder / "config.json").is_file() else lora.base

    gets_new_head = bool(lora or settings.tensors_for)
    try:
        entries, _ = transformers.PretrainedConfig.get_config_dict(source, **load_options)
        is_zero_shot = is_clip_like(entries) and not gets_new_head
        if not is_zero_shot:
            _require_classifier(transformers, title, entries, gets_new_head)
        config = transformers.AutoConfig.from_pretrained(source, **load_options, **options)
    except OSError as error:
        if lora:
            raise lora.base_error(describe(error)[:200]) from error
        raise
    if is_zero_shot:
        return _load_zero_shot(transformers, title, source, config, load_options, dataset, settings)
    # The config's image_size is not read, because the processor's may differ.
    declared = parse_declaration(
        {k: getattr(config, k, None) for k in ("id2label", "problem_type")}
    )
    declared_classes = config.num_labels

    auto_class = transformers.AutoModelForImageClassification
    if settings.tensors_for:
        config.num_labels = BUILT_CLASSES
        network = auto_class.from_config(config, trust_remote_code=False).float()
        changes = fit_to_checkpoint(network, settings.tensors_for(network), title)
        classes, notes = changes.classes, changes.notes
    elif lora:
        network, notes = _load_lora(auto_class, config, lora, load_options)
        classes = network.config.num_labels
    else:
        declared.require_task(title, dataset)
        network, info = auto_class.from_pretrained(source, output_loading_info=True, **load_options)
        if missing := missing_weights(info):
            raise InputError(
                f"{title} has no trained weights for {min(missing)}, so it would answer "
                "at random. Choose a model that was trained for image classification."
            )
        classes = declared_classes
        unused = info["unexpected_keys"] if settings.folder else ()
        notes = unused_weight_notes(title, network, unused)
    names = None
    if classes == declared_classes:  # The config describes only the head that it was saved with.
        declared.require_task(title, dataset)
        names = declared.class_names

    channels = getattr(network.config, "num_channels", 3)
    processor_source = next((s for s in sources if has_processor(s, network.config)), None)
    if processor_source is None:
        size = getattr(network.config, "image_size", None)
        saved_side = size if isinstance(size, int) else None
        other_channels = None if channels == 3 else channels
        preprocessing = assumed_preprocessing(_IMAGENET, settings.side, other_channels, saved_side)
        return Pretrained(dataset, network, preprocessing, names, notes)
    preprocessing, patch_size = _preprocessing(
        transformers, title, processor_source, load_options, dataset, channels
    )
    if settings.tensors_for:
        preprocessing = assumed_preprocessing(preprocessing, settings.side, changes.channels)
    return Pretrained(dataset, network, preprocessing, names, notes, patch_size)


def _require_classifier(
    transformers: Any, title: str, entries: Mapping[str, Any], gets_new_head: bool
) -> None:
    """Refuse a model for another task by its config's entries, before anything more is fetched."""
    # The name of a user's own class says nothing of its task.
    known = [name for name in entries.get("architectures") or () if name in dir(transformers)]
    task = parse_declaration({"architectures": known}).other_task
    kind = entries.get("model_type")
    classifiers = (
        transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    )
    cannot_classify = kind in transformers.CONFIG_MAPPING and kind not in classifiers
    if cannot_classify or (task and not gets_new_head):
        raise unsupported_task(title, task or f"something other than image classification ({kind})")


def _load_zero_shot(
    transformers: Any,
    title: str,
    source: str,
    config: Any,
    load_options: Mapping[str, bool],
    dataset: DatasetInfo,
    settings: HubSettings,
) -> ZeroShot:
    """Load a CLIP-like model. All that can be refused is checked before its weights are fetched."""
    if dataset.task != "classification":
        raise InputError(
            f"{title} is a zero-shot model, which picks one class for each image, so it cannot do "
            f"--task {dataset.task}. Give a model that was trained for that task."
        )
    texts = class_texts(title, dataset, settings.prompts, settings.class_names)
    # Without its files, transformers would make up a tokenizer that knows no words.
    if settings.folder and not (
        has_processor(source, config)
        and any((settings.folder / name).is_file() for name in _VOCABULARY_FILES)
    ):
        raise InputError(
            f"{title} lacks its tokenizer or its image processor. Save its processor into the same "
            "folder with save_pretrained."
        )
    if config.model_type == "siglip":
        import_extra("sentencepiece", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **load_options)
    tokens = tokenise(title, texts, tokenizer, config)
    preprocessing, patch_size = _preprocessing(
        transformers, title, source, load_options, dataset, config.vision_config.num_channels
    )
    model, info = transformers.AutoModel.from_pretrained(
        source, output_loading_info=True, **load_options
    )
    if missing := missing_weights(info):
        raise InputError(
            f"{title} has no trained weights for {min(missing)}, so it would answer at random. "
            "Save the whole model, with both its image and its text encoder."
        )
    unused = unused_weight_notes(title, model, info["unexpected_keys"] if settings.folder else ())
    notes = (*texts.notes, *same_text_notes(texts, tokens), *unused)
    network = ZeroShotNetwork(model, texts, tokens)
    return ZeroShot(dataset, network, preprocessing, texts, notes, patch_size)


def _load_lora(
    auto_class: Any, config: Any, lora: LoraAdapter, load_options: Mapping[str, bool]
) -> tuple[Any, tuple[str, ...]]:
    tensors = lora.tensors()
    heads = [value for key, value in tensors.items() if _HEAD.fullmatch(key)]
    if heads and len(heads[0]) != config.num_labels:
        config.num_labels = len(heads[0])
    with lora.isolated_base() as source:
        if Path(source, "adapter_config.json").is_file():
            raise lora.base_error(f"{source} is an adapter too")
        try:
            base, loading = auto_class.from_pretrained(
                source,
                config=config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **load_options,
            )
        except OSError as error:
            raise lora.base_error(describe(error)[:200]) from error
        network = lora.merge_into(base, tensors, missing_weights(loading))
    note = f"is a LoRA adapter, merged into {lora.base}."
    if lora.holds_base:
        note = (
            "has a LoRA adapter, which is merged into the weights beside it. If they hold it "
            "already, remove its adapter files."
        )
    return network, (note,)


def missing_weights(loading: Mapping[str, Any]) -> set[str]:
    """Return the weights that transformers initialised at random, from its loading info."""
    resized = (key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"])
    return {key for key in (*loading["missing_keys"], *resized) if "num_batches_tracked" not in key}


def unused_weight_notes(title: str, network: Any, keys: Collection[str]) -> tuple[str, ...]:
    """Return a note on the saved weights that transformers dropped.

    Further blocks of a stack that the network has are refused, as the model would be cut short.
    """

    def stack(key: str) -> str:
        return re.sub(r"\.\d+\..*", ".", key)

    stacks = {stack(key) for key in network.state_dict()}
    if further := sorted(key for key in keys if stack(key) in stacks):
        raise InputError(
            f"{title} has weights for more layers than its config.json gives, such as "
            f"{further[0]}. Save both again with save_pretrained."
        )
    if not keys:
        return ()
    return (f"has weights that its architecture does not use, such as {min(keys)}.",)


def refuse_code(transformers: Any, folder: Path) -> None:
    """Refuse a folder whose config would make transformers run code."""

    def refuse_kernels(entries: dict[str, Any]) -> dict[str, Any]:
        # transformers would fetch a kernel of this name from the hub, and import it.
        if any("_implementation" in key and "/" in str(value) for key, value in entries.items()):
            raise InputError(
                f"{folder / 'config.json'} names a kernel from the hub, which is never run. Remove "
                "its attn_implementation."
            )
        return entries

    config = json.loads((folder / "config.json").read_bytes(), object_hook=refuse_kernels)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"The model in {folder} needs its own code, which is never run. If you trust it, "
            "register a function that loads it with --plugin."
        )


def has_processor(source: str, config: Any) -> bool:
    """Return whether `source` has an image processor, which a model's `save_pretrained` omits.

    A wrapped timm model keeps the processor's settings in its own config.
    """
    folder = Path(source)
    is_wrapped = hasattr(config, "pretrained_cfg") and (folder / "config.json").is_file()
    return not folder.is_dir() or any(folder.glob("*processor_config.json")) or is_wrapped


def _preprocessing(
    transformers: Any,
    title: str,
    source: str,
    load_options: Mapping[str, bool],
    dataset: DatasetInfo,
    channels: int,
) -> tuple[Preprocessing, int | None]:
    """Return the preprocessing, and the side of a patch if the network takes a sequence of them."""
    # The harness resizes files with Pillow, so it is compared with the processor that does too.
    is_recent = int(transformers.__version__.partition(".")[0]) >= 5
    pillow: dict[str, object] = {"backend": "pil"} if is_recent else {"use_fast": False}
    processor = transformers.AutoImageProcessor.from_pretrained(source, **load_options, **pillow)
    config = processor.to_dict()
    patch_size = config["patch_size"] if "max_num_patches" in config else None

    def process(picture: Image.Image) -> Tensor:
        inputs = processor(picture, return_tensors="pt")
        return _from_patches(inputs, patch_size) if patch_size else inputs["pixel_values"][0]

    framings = hugging_face_framings(config, process, dataset.shape[1:], channels)
    return matching_preprocessing(title, process, framings, channels), patch_size


def _from_patches(inputs: Mapping[str, Tensor], side: int) -> Tensor:
    rows, columns = inputs["spatial_shapes"][0].tolist()
    grid = inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, -1)
    return grid.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)
