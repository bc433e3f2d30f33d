"""Helpers for the tests of loading segmenters and detectors."""

import cloudpickle
import numpy as np
import torch
from PIL import Image

import harness
from harness.loading.adapters.module import adapter_for
from harness.loading.building import _build_bare
from harness.loading.sources import named_source
from harness.tasks.detection import models as detection
from harness.tasks.segmentation import models as segmentation
from harness.toolkit import InputSpec

MODELS = {"detection": detection, "segmentation": segmentation}


def info(task, shape=(3, 64, 96)):
    return harness.DatasetInfo("data", shape, 3, (0.5,), (0.25,), task=task)


def loaded(task, name, monkeypatch, weights=None):
    """Load a value of --models as a run does, but with no preprocessing yet."""
    inputs = f"harness.tasks.{task}.inputs.INPUTS.loaders"
    monkeypatch.setattr(inputs, MODELS[task].LOADERS, raising=False)
    source = named_source(str(name), offline=True).with_weights(weights)
    return _build_bare(source, info(task), seed=0)[0]


def adapted(task, model, **spec):
    bare = adapter_for(model, info(task))
    return MODELS[task].adapt(bare, InputSpec(**spec)).eval()


def picture(height, width, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(values).resize((width, height), Image.Resampling.NEAREST)


def batch(*pictures):
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous() / 255


def repickled(model):
    return cloudpickle.loads(cloudpickle.dumps(model))


def state(model):
    return {key: value.tolist() for key, value in model.state_dict().items() if value.numel() < 99}


def randomised(network):
    """Spread the weights, as a new network's outputs hardly depend on its input."""
    torch.manual_seed(0)
    for name, weight in network.named_parameters():
        if "query_position" in name:
            torch.nn.init.normal_(weight, std=2)
        elif weight.ndim > 1 and weight.numel():
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
        elif name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return network.eval()
