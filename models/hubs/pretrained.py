"""The loaders of all hubs share one adapter, and one way to report errors."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness import DatasetInfo, Framing, InputError, ModelAdapter, ModelTraits
from harness.models.hubs.fine_tuned import HubSettings
from harness.models.hubs.new_heads import DEFAULT_ACTIVATION, head_activations
from harness.models.hubs.preprocessing import (
    ASSUMED,
    Preprocessing,
    describe_framing,
    describe_normalisation,
)
from harness.toolkit import InputSpec, Normalize, describe


class Pretrained(ModelAdapter):
    """The adapter holds a hub's network together with its preprocessing.

    Args:
        dataset: The data to classify.
        network: The hub's module, which takes normalised images.
        preprocessing: The way from a picture to the network's input.
        class_names: The names of the outputs, if they are known.
        notes: Clauses that the report prints after the model's name.
        patch_size: The side of a patch, if the network takes a sequence of them as SigLIP 2 does.
    """

    _network_name = "network"

    def __init__(
        self,
        dataset: DatasetInfo,
        network: nn.Module,
        preprocessing: Preprocessing,
        class_names: Sequence[str] | None,
        notes: Sequence[str] = (),
        patch_size: int | None = None,
    ) -> None:
        super().__init__(dataset)
        self.network = network
        self.preprocessing = preprocessing
        self.class_names = class_names
        self.notes = tuple(notes)
        self.patch_size = patch_size
        self.framing = preprocessing.framing
        self.order = list(preprocessing.order)
        self.normalize = Normalize(preprocessing.mean, preprocessing.std, self.framing.size)

    def apply_input_spec(self, spec: InputSpec, framing: Framing) -> "Pretrained":
        """Return an adapter of the same network, in which `framing` and `spec` overrule the hub."""
        order = self.order
        if spec.channel_order and len(set(order)) == 3:
            order = sorted(order, reverse=spec.channel_order == "bgr")

        def in_order(given: Sequence[float] | None, own: Sequence[float]) -> list[float]:
            """Reorder a `given` RGB statistic, or else the hub's `own`, for the new channels."""
            if given:
                return [given[colour % len(given)] for colour in order]
            return list(own) if order == self.order else [own[self.order.index(c)] for c in order]

        parts = {"size": "image_size", "resize": "resize", "mean": "mean", "std": "std"}
        parts["head"] = "head_activation"
        origins = {name: spec.origin(part) for name, part in parts.items() if part in spec.parts}
        if framing.size != (spec.image_size,) * 2:
            origins.pop("size", None)
        mean, std = (
            in_order(spec.mean, self.preprocessing.mean),
            in_order(spec.std, self.preprocessing.std),
        )
        changed = Preprocessing(
            framing, mean, std, order, {**self.preprocessing.origins, **origins}
        )
        adapter = Pretrained(
            self.dataset, self.network, changed, self.class_names, self.notes, self.patch_size
        )
        adapter._logits_path = self._logits_path
        adapter._low_precision = self._low_precision
        for activation in head_activations(self.network):
            activation.kind = spec.head_activation or DEFAULT_ACTIVATION
        return adapter

    def traits_for(self, framing: Framing | None) -> ModelTraits:
        """Describe the preprocessing for the report. `framing` is None if the data are arrays."""
        current = self.preprocessing

        def origins(*parts: str) -> str:
            known = (current.origins[part] for part in parts if part in current.origins)
            return " and ".join(dict.fromkeys(known))

        scaled = "scaled to {}×{}".format(*current.framing.size)
        words = [
            f"{describe_framing(framing) if framing else scaled} ({origins('size', 'resize')})"
        ]
        if self.order != sorted(self.order) and len(set(self.order)) == 3:
            words.append(f"channels in the order {''.join('RGB'[colour] for colour in self.order)}")
        words.append(
            f"{describe_normalisation(current.mean, current.std)} ({origins('mean', 'std')})"
        )
        if activations := head_activations(self.network):
            words.append(f"{activations[0].kind} in its new head ({origins('head') or ASSUMED})")
        return ModelTraits(preprocessing="; ".join(words), notes=self.notes)

    def forward(self, images: Tensor) -> Any:
        # A grey image broadcasts against the three means.
        if images.shape[1] == 3 and self.order != sorted(self.order):
            images = images[:, self.order]
        inputs = self.normalize(images)
        if self.patch_size:
            return self.network(**_as_patches(inputs, self.patch_size))
        return self.network(inputs.contiguous(memory_format=torch.channels_last))


def _as_patches(images: Tensor, side: int) -> dict[str, Tensor]:
    grid = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    patches = grid.flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.int32),
        "spatial_shapes": torch.tensor([grid.shape[1:3]] * len(images), device=images.device),
    }


Loader = Callable[[DatasetInfo, str, bool, HubSettings, dict[str, Any]], Pretrained]


def hub_loader(hub: str) -> Callable[[Loader], Callable[..., Pretrained]]:
    """Turn a hub's loader into a model factory that reports any library error as bad input."""

    def decorate(load: Loader) -> Callable[..., Pretrained]:
        def guarded(
            dataset: DatasetInfo,
            identifier: str,
            settings: HubSettings | None = None,
            /,
            *,
            offline: bool,
            **options: Any,
        ) -> Pretrained:
            settings = settings or HubSettings()
            title = f"{hub}:{identifier}"
            if options and not settings.tensors_for:
                raise InputError(
                    f"{title} takes options such as {min(options)} only with --weights, since its "
                    "own weights are for the usual architecture."
                )
            try:
                model = load(dataset, identifier, offline, settings, options)
            except InputError:
                raise
            except Exception as error:
                fix = _advice(identifier, settings)
                raise InputError(f"Cannot load {title} ({describe(error)[:300]}). {fix}") from error
            _require_channels(title, len(model.order), dataset)
            for weight in model.parameters():
                if weight.ndim == 4:  # `Module.to` would fail on a 3D convolution's weight.
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
            return model

        return guarded

    return decorate


def _advice(identifier: str, settings: HubSettings) -> str:
    if settings.folder:
        return (
            "Name the folder alone, with no hf: or timm:, to have its library found. "
            "If a file is missing or cut short, copy the folder again. If its config.json and its "
            "weights differ, save both again, or for a head that was replaced by hand give the "
            "weights file as --weights too."
        )
    if identifier.startswith((".", "/", "~")) or os.path.isdir(identifier):  # noqa: PTH112
        return f"If it is a folder, {identifier}/config.json is missing."
    if settings.tensors_for:
        return "Check the spelling of the architecture and of its options, and --image-size."
    return "Check the spelling, and that the hub can be reached or the model is in its cache."


def _require_channels(title: str, channels: int, dataset: DatasetInfo) -> None:
    """Refuse data with the wrong number of channels. A colour model can take grey images."""
    if dataset.shape[0] != channels and (dataset.shape[0], channels) != (1, 3):
        fix = "Pass --channels 1." if channels == 1 else "Use a model made for this data."
        raise InputError(
            f"{title} takes {channels}-channel images, and those of {dataset.name} have "
            f"{dataset.shape[0]}. {fix}"
        )
