"""What the adapters of segmenters and detectors share: they take whole images of any size."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError
from harness.core.info import DatasetInfo, ModelTraits
from harness.core.input_spec import InputSpec
from harness.models.declarations import DeclaredNames
from harness.models.exported import Exported
from harness.tasks.preprocessing import Steps, sizing_of
from harness.tasks.resizing import Placement, Stretch, resize_as_bytes


class LoadedNetwork(ModelAdapter):
    """A network from a hub or a file, with the preprocessing that `adapt` puts in front of it."""

    _network_name = "network"
    takes_pixel_mask = False
    """Whether the network is told which pixels are padding, as transformers' DETR is."""
    options = ""
    """The options that it was built with, which may leave no trace in its tensors."""

    def __init__(
        self,
        dataset: DatasetInfo,
        network: nn.Module,
        steps: Steps,
        class_names: Sequence[str] | None,
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(dataset)
        self.network = network
        self.steps = steps
        # Marked as declared, the names give way to those of a checkpoint.
        self.class_names = DeclaredNames(class_names) if class_names else None
        self.model_traits = ModelTraits(notes=tuple(notes))

    @property
    def order(self) -> range:
        """The network's input channels, which `hub_loader` compares with the data's."""
        return range(self.steps.channels or 3)

    def forward(self, images: Tensor, **others: Tensor) -> Any:
        return self.network(images, **others)


class WholeImageModel(ModelAdapter):
    """The base of the final adapters. A subclass reads the output, in the image's own pixels.

    Args:
        bare: The model as it was loaded. It is shared, and not changed.
        spec: What the user states or the model declares of the preprocessing.
        details: Text for all else that changes the function and is in no tensor.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, bare: ModelAdapter, spec: InputSpec, details: str = "") -> None:
        super().__init__(bare.dataset)
        if bare.model_traits.offers != "gradients":
            raise InputError(
                f"The model offers only its {bare.model_traits.offers}, and {bare.dataset.task} "
                "needs gradients. Give it as a torch.nn.Module or an ONNX file."
            )
        self.bare = bare
        self.steps = _own_steps(bare, spec).overruled_by(spec)
        self.knows_normalisation = "normalisation" in self.steps.origins
        self.class_names = bare.class_names
        self._low_precision = bare._low_precision
        self.register_buffer("mean", torch.tensor(self.steps.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(self.steps.std).view(-1, 1, 1))
        # Stored records are keyed by the state_dict, so it must show every step.
        options = bare.options if isinstance(bare, LoadedNetwork) else ""
        text = f"{self.steps!r} {options} {bare._logits_path} {details}"
        identity = hashlib.sha256(text.encode()).digest()
        self.register_buffer("identity", torch.tensor(list(identity), dtype=torch.uint8))
        self._working_form: dict[int, int] = {}

        notes = bare.model_traits.notes
        if self.steps.is_size_fixed and spec.image_size not in (None, self.steps.sizing.own_side):
            notes += ("has a fixed size of its own, so --image-size does not apply to it.",)
        words = filter(None, [*self.steps.describe(), bare.model_traits.preprocessing])
        described = "; ".join(self.steps.describe() if isinstance(bare, Exported) else words)
        self.model_traits = replace(bare.model_traits, preprocessing=described, notes=notes)

    def run(self, images: Tensor) -> tuple[Any, Placement]:
        """Return the bare model's output for whole images, and their place in its input."""
        inputs, placement = prepare(images, self.steps, self.mean, self.std)
        others = {}
        is_padded = any(placement.padding)
        if is_padded and isinstance(self.bare, LoadedNetwork) and self.bare.takes_pixel_mask:
            inside = inputs.new_ones(len(inputs), *placement.size, dtype=torch.long)
            others["pixel_mask"] = pad(inside, placement.padding)
        return self._call_in_a_form_that_works(inputs, others), placement

    def input_forms(self, inputs: Tensor) -> list[Any]:
        """Return the forms in which the model may want these inputs, the likeliest first."""
        may_be_colour = inputs.shape[1] == 1 and self.steps.channels is None
        return [inputs, inputs.expand(-1, 3, -1, -1)] if may_be_colour else [inputs]

    def _call_in_a_form_that_works(self, inputs: Tensor, others: dict[str, Tensor]) -> Any:
        """Try each form once, and keep to the first that works for this number of channels."""
        forms, channels = self.input_forms(inputs), inputs.shape[1]
        if channels in self._working_form:
            return self.bare(forms[self._working_form[channels]], **others)
        errors = []
        for index, form in enumerate(forms):
            try:
                output = self.bare(form, **others)
            except (MemoryError, torch.OutOfMemoryError, InputError):
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._working_form[channels] = index
                return output
        raise errors[0]


def prepare(images: Tensor, steps: Steps, mean: Tensor, std: Tensor) -> tuple[Tensor, Placement]:
    """Return the network's input, and the place of the images in it."""
    placement = steps.sizing.place((images.shape[2], images.shape[3]))
    images = resize_as_bytes(images, placement.size, steps.interpolation, steps.antialias)
    if images.shape[1] == 1 and steps.channels == 3:
        images = images.expand(-1, 3, -1, -1)
    is_padded = any(placement.padding)
    if is_padded and steps.fill is not None:
        images = pad(images, placement.padding, value=steps.fill)
    inputs = (images - mean.to(images)) / std.to(images)
    if is_padded and steps.fill is None:
        inputs = pad(inputs, placement.padding)
    # A user's module may call `view` on its input, which needs the usual memory layout.
    return (inputs.flip(1) if steps.is_bgr else inputs).contiguous(), placement


def network_of(bare: ModelAdapter) -> nn.Module:
    """Return the module that the adapter only wraps, or else the adapter itself."""
    is_ours = type(bare).__module__.startswith("harness.")
    return bare.get_submodule(bare._network_name) if is_ours else bare


def config_of(bare: ModelAdapter) -> Any:
    """Return the config of the outermost transformers model inside the adapter, or None."""
    configs = (getattr(part, "config", None) for part in bare.modules())
    return next((config for config in configs if hasattr(config, "model_type")), None)


def _own_steps(bare: ModelAdapter, spec: InputSpec) -> Steps:
    if isinstance(bare, LoadedNetwork):
        return bare.steps
    if isinstance(bare, Exported):
        return Steps(Stretch(bare.size), is_size_fixed=True) if any(bare.size) else Steps()
    if bare.framing and not spec.framing:
        return Steps(sizing_of(bare.framing), bare.framing.interpolation)
    return Steps()
