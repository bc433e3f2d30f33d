"""Writing the hardened weights, in the forms in which the user's own code loads them."""

import json
from pathlib import Path

import safetensors.torch
import torch

from harness.core.storage import write_bytes
from harness.loading.checkpoints.hardened import RECORD_KEY, own_network
from harness.loading.input_spec.applying import merged_input_spec
from harness.loading.loaded_model import LoadedModel
from harness.models.hubs.saving import save_like
from harness.records.hardening import MODEL_FOLDER, WEIGHTS_FILE, Hardening


def save_hardened(loaded: LoadedModel, hardening: Hardening, run: Path) -> None:
    """Write the model's present weights. The weights file, written last, marks the end."""
    network, source = own_network(loaded.built.adapter), loaded.built.source
    # safetensors takes neither tied weights nor another memory layout.
    state = {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in network.state_dict().items()
    }
    metadata = {"format": "pt", RECORD_KEY: hardening.as_json(), **_declaration(loaded)}
    content = safetensors.torch.save(state, metadata)
    if source.folder and not source.weights:
        save_like(network, state, source.folder, run / MODEL_FOLDER)
    write_bytes(run / WEIGHTS_FILE, content)


def _declaration(loaded: LoadedModel) -> dict[str, str]:
    """Return the class names and the preprocessing, for when `--weights` is given this file."""
    built = loaded.built
    spec = merged_input_spec(built.bare or built.adapter, built.source)
    order = -1 if spec.channel_order == "bgr" else 1  # The statistics are in the model's order.
    entries = {
        "class_names": built.adapter.class_names and [*built.adapter.class_names],
        "image_size": spec.image_size,
        "mean": spec.normalises and (spec.mean or (0,))[::order],
        "std": spec.normalises and (spec.std or (1,))[::order],
    }
    declared = {key: json.dumps(value) for key, value in entries.items() if value}
    return declared | ({"Image.BitmapPixelFormat": "Bgr8"} if order < 0 else {})
