"""A quick look at the task that a hub's model or a file declares, without loading its weights."""

from collections.abc import Callable
from pathlib import Path

from harness.models.declarations import Declaration, parse_declaration
from harness.toolkit import import_extra


def _of_hugging_face(identifier: str, offline: bool) -> Declaration:
    config = import_extra("transformers", "hf").PretrainedConfig
    entries, _ = config.get_config_dict(Path(identifier).expanduser(), local_files_only=offline)
    return parse_declaration(entries)


def _of_torchvision(identifier: str, offline: bool) -> Declaration:
    import torchvision

    builder = torchvision.models.get_model_builder(identifier.lower().partition(".")[0])
    return parse_declaration({"task": builder.__module__.split(".")[2]})


def _of_onnx(path: str, offline: bool) -> Declaration:
    model = import_extra("onnx", "onnx").load(Path(path).expanduser(), load_external_data=False)
    return parse_declaration({entry.key: entry.value for entry in model.metadata_props})


DECLARED_TASKS: dict[str, Callable[[str, bool], Declaration]] = {
    "hf:*": _of_hugging_face,
    "torchvision:*": _of_torchvision,
    "*.onnx": _of_onnx,
}
