"""`hf:ID`: a pretrained model from Hugging Face transformers."""

from collections.abc import Mapping

from PIL import Image
from torch import Tensor

from harness import DatasetInfo, InputError
from harness.models.preprocessing import (
    hugging_face_framings,
    matching_preprocessing,
)
from harness.models.pretrained import Pretrained, hub_loader
from harness.toolkit import import_extra


@hub_loader("hf")
def load(dataset: DatasetInfo, identifier: str, offline: bool) -> Pretrained:
    transformers = import_extra("transformers", "hf")
    options = {"local_files_only": offline, "trust_remote_code": False}
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        identifier, output_loading_info=True, **options
    )
    if missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
        raise InputError(
            f"hf:{identifier} has no trained weights for {sorted(missing)[0]}, so it would answer "
            "at random. Choose a model that was trained for image classification."
        )
    # Files are framed with Pillow, and so they are by this form of the processor.
    is_recent = int(transformers.__version__.partition(".")[0]) >= 5
    pillow: dict[str, object] = {"backend": "pil"} if is_recent else {"use_fast": False}
    processor = transformers.AutoImageProcessor.from_pretrained(identifier, **options, **pillow)
    config = processor.to_dict()
    patch_size = config["patch_size"] if "max_num_patches" in config else None

    def process(picture: Image.Image) -> Tensor:
        inputs = processor(picture, return_tensors="pt")
        return _from_patches(inputs, patch_size) if patch_size else inputs["pixel_values"][0]

    channels = getattr(network.config, "num_channels", 3)
    framings = hugging_face_framings(config, process, dataset.shape[1:], channels)
    steps = matching_preprocessing(f"hf:{identifier}", process, framings, channels)
    names = [name for _, name in sorted(network.config.id2label.items())]
    placeholders = names[0] == "LABEL_0"
    return Pretrained(dataset, network, steps, None if placeholders else names, patch_size)


def _from_patches(inputs: Mapping[str, Tensor], side: int) -> Tensor:
    rows, columns = inputs["spatial_shapes"][0].tolist()
    grid = inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, -1)
    return grid.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)
