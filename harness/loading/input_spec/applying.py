"""Applying an `InputSpec` to one model.

Preprocessing has two halves. The framing resizes and crops image files before the attack. Scaling,
normalisation and channel order come after the attack, so they become part of the model.
"""

from dataclasses import replace

import torch

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.info import DatasetInfo, Framing
from harness.core.input_spec import FOUND, InputSpec
from harness.core.task_names import task_part
from harness.data.splits import Dataset
from harness.loading.input_spec.description import fixes_another_size, record_preprocessing
from harness.loading.input_spec.preprocessed import Preprocessed
from harness.loading.sources import ModelSource
from harness.models.hubs.pretrained import Pretrained

_IMAGENET_FRAMING = Framing((224, 224), 256)
"""The standard evaluation on ImageNet resizes the shorter side to 256, and crops the centre."""


def prepare_for_data(
    bare: ModelAdapter, source: ModelSource, data: Dataset
) -> tuple[ModelAdapter, Framing | None, tuple[str, ...]]:
    """Return the adapter with its preprocessing, the framing of image files, and notes."""
    task = task_part(data.info.task, "inputs")
    if task.keeps_whole_images:
        return task.adapt(bare, source.input_spec), None, ()
    _assume_imagenet_crop(bare, source, data)
    _require_image_files(source, data)
    adapter, spec = apply_input_spec(bare, source, data.info)
    framing = choose_framing(adapter, spec, data.test.framing)
    record_preprocessing(adapter, source, spec, framing)
    note = f"{source.name} has a fixed size of its own, so --image-size does not apply to it."
    return adapter, framing, (note,) if fixes_another_size(adapter, spec) else ()


def merged_input_spec(bare: ModelAdapter, source: ModelSource) -> InputSpec:
    """Return what the source states, completed by what the model declares."""
    return source.input_spec.over(bare._declared)


def apply_input_spec(
    bare: ModelAdapter, source: ModelSource, info: DatasetInfo
) -> tuple[ModelAdapter, InputSpec]:
    """Return an adapter with the steps that come after the attack, and the spec that it follows."""
    spec = merged_input_spec(bare, source)
    if isinstance(bare, Pretrained):
        _require_channel_count(source.name, spec, len(bare.order), "it takes")
        return _apply_to_hub_model(bare, spec), spec
    is_scaled = source.file and not fixes_another_size(bare, spec)
    shape = scaled_info(info, spec).shape if is_scaled else info.shape
    is_bgr = spec.channel_order == "bgr"
    if shape == info.shape and not (spec.normalises or is_bgr):
        return bare, spec
    counts = {len(values) for values in (spec.mean, spec.std) if values}
    may_repeat_grey = shape[0] == 1 and counts <= {1, 3}  # The model may take colour images.
    if not may_repeat_grey:
        _require_channel_count(source.name, spec, shape[0], f"the images of {info.name} have")
    size = None if shape == info.shape else shape[1:]
    return Preprocessed(info, bare, spec.mean or (0.0,), spec.std or (1.0,), size, is_bgr), spec


def scaled_info(info: DatasetInfo, spec: InputSpec) -> DatasetInfo:
    """Describe the data as a model file gets it, after scaling to the spec's size."""
    side = spec.image_size
    return replace(info, shape=(info.shape[0], side, side)) if side else info


def choose_framing(
    adapter: ModelAdapter, spec: InputSpec, default: Framing | None
) -> Framing | None:
    """Return the framing of image files. Arrays have no `default` framing, and get none."""
    if default is None:
        return None
    if fixes_another_size(adapter, spec):
        spec = spec.without(["image_size", "framing"])
    return _override_framing(adapter.framing or default, spec)


def _override_framing(framing: Framing, spec: InputSpec) -> Framing:
    size = (spec.image_size, spec.image_size) if spec.image_size else framing.size
    if spec.framing:
        framing = spec.framing
    elif spec.resize and not spec.crop_share:
        framing = Framing(size, size, spec.interpolation)
    elif spec.resize or size != framing.size:
        height, width = (round(side / (spec.crop_share or 1)) for side in size)
        framing = Framing(size, height, spec.interpolation)
        if height != width:
            framing = replace(framing, resize=(height, width), fit="cover")
    if spec.transparency:
        framing = replace(framing, drop_alpha=spec.transparency == "drop")
    return framing


def _apply_to_hub_model(model: Pretrained, spec: InputSpec) -> Pretrained:
    """Override the hub's preprocessing, but keep the hub's size if the network takes no other."""
    hub_framing = model.preprocessing.framing
    changed = model.apply_input_spec(spec, _override_framing(hub_framing, spec))
    if changed.preprocessing.framing.size == hub_framing.size or _runs_at_its_size(changed):
        return changed
    return model.apply_input_spec(
        spec, _override_framing(hub_framing, spec.without(["image_size", "framing"]))
    )


def _runs_at_its_size(model: Pretrained) -> bool:
    """Try one pass, because a transformer's position embedding may allow only one size."""
    weight = next(model.network.parameters())
    blank = weight.new_zeros(2, len(model.order), *model.preprocessing.framing.size)
    try:
        with torch.no_grad():
            model.to(weight.device).eval()(blank)
    except Exception:
        return False
    return True


def _assume_imagenet_crop(bare: ModelAdapter, source: ModelSource, data: Dataset) -> None:
    """Give a model file of ImageNet's size the crop that a hub would give its checkpoint."""
    size = _IMAGENET_FRAMING.size
    if (
        source.file
        and not source.input_spec.image_size
        and bare.framing
        and bare.framing.size == size
    ):
        are_cropped_already = data.test.framing == Framing(size, size)
        if data.test.can_be_framed and not are_cropped_already:
            bare.framing = _IMAGENET_FRAMING


def _require_image_files(source: ModelSource, data: Dataset) -> None:
    """Refuse a crop that is stated for arrays, which are attacked as they are."""
    spec, size = source.input_spec, data.info.shape[1:]
    if data.test.can_be_framed or spec.origin("resize") == FOUND:
        return
    crops = spec.crop_share is not None and (spec.crop_share < 1 or size[0] != size[1])
    can_scale = source.file or source.hub
    if crops or (spec.framing and spec.framing.size != size and not can_scale):
        raise InputError(
            f"{'transform=' if spec.framing else '--resize'} would resize or crop the images, "
            "and that is done for image files only. Apply it to the arrays, or pass the files."
        )


def _require_channel_count(name: str, spec: InputSpec, channels: int, whose: str) -> None:
    for option, values in (("--mean", spec.mean), ("--std", spec.std)):
        if values and len(values) not in (1, channels):
            has = "one channel" if channels == 1 else f"{channels} channels"
            fix = "Give one value" if channels == 1 else "Give one value, or one for each channel"
            raise InputError(
                f"{option} has {len(values)} values for {name}, but {whose} {has}. {fix}."
            )
