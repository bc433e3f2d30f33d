"""What files, checkpoints and live modules declare: their classes, their input and their task."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

import harness
from harness.loading.building import build_adapter
from harness.loading.sources import ModelSource, named_source
from harness.models.declarations import parse_declaration
from tests.models.hubs.test_hub_preprocessing import TINY_VIT
from tests.models.onnx.support import graph
from tests.support import Wrapped, measure

pytestmark = pytest.mark.usefixtures("without_figures")
COLOURS = ("red", "lime", "blue")
INFO = harness.DatasetInfo("d", (3, 2, 2), 3, (0.5,) * 3, (0.25,) * 3, ("0", "1", "2"))
IMAGES = torch.randint(256, (6, 3, 2, 2), generator=torch.Generator().manual_seed(0)) / 255
DATA = torch.rand(4, 3, 16, 16).numpy(), np.array([0, 1, 2, 0])


def brightest_colour():
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer)


def correct_on_two_colours(model, **options):
    """Only names can tell that these folders are the outputs 2 and 0."""
    for colour in ("blue", "red"):
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), colour).save(f"photos/{colour}/a.png")
    return measure(model, "photos", attacks="none", **options).clean["correct"].item()


def write_onnx(metadata, kind="float", steps="f = Cast<to=1>(x)", **weights):
    pooling = "p = GlobalAveragePool(f) y = Flatten(p)"
    model = graph(f"({kind}[N,3,2,2] x) => (float[N,3] y) {{ {steps} {pooling} }}", **weights)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "net.onnx")


def built(source):
    return build_adapter(source, INFO, 0)[0].eval()


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "{0: 'red', 1: 'lime', 2: 'blue'}"},
        {"labels": '["red", "lime", "blue"]'},
        {"Classes": "red, lime,blue"},
        {"labels": "red\nlime\nblue\n"},
        {"id2label": '{"2": "blue", "0": "red", "1": "lime"}'},
        {"class_to_idx": {"blue": 2, "lime": 1, "red": 0}, "classes": 3},
        {"idx_to_class": {2: "blue", 1: "lime", 0: "red"}},
        {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "class_names": np.array(COLOURS)},
    ],
)
def test_the_forms_of_class_names(metadata):
    assert parse_declaration(metadata).class_names == COLOURS


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "[open('ran', 'w'), 'b']", "labels": "[" * 10**4, "classes": "10"},
        {"classes": [0, 1, 2], "idx_to_class": {1: "a", 2: "b"}, "input_size": 784},
        {"mean": [0.5], "std": [0], "task": "purpose", "img_size": "nan"},
        {"problem_type": "multi_label_classification", "id2label": {0: "LABEL_0"}},
    ],
)
def test_entries_that_declare_nothing(metadata):
    assert parse_declaration(metadata) == parse_declaration({})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "pixels", "scale", "shift"),
    [
        ("float", "NominalRange_0_255", 255, 0),
        ("float", "Normalized_1_1", 2, -1),
        ("float", "NominalRange_16_235", 219, 16),
        ("uint8", "NominalRange_0_255", 255, 0),
        ("uint8", "Normalized_1_1", 255, 0),
    ],
)
def test_an_onnx_file_gets_its_declared_order_and_range(kind, pixels, scale, shift):
    write_onnx({"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": pixels}, kind)
    scores = built(named_source("net.onnx", offline=True))(IMAGES)
    torch.testing.assert_close(scores, IMAGES.flip(1).mean((2, 3)) * scale + shift)


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_onnx_file_is_normalised_once(is_inside):
    steps = "f = Sub(x, m)" if is_inside else "f = Identity(x)"
    write_onnx({"mean": "[0.5]", "std": "1"}, steps=steps, m=np.float32(0.5))
    scores = built(named_source("net.onnx", offline=True))(IMAGES)
    torch.testing.assert_close(scores, IMAGES.mean((2, 3)) - 0.5)


def test_names_are_used_from_a_file_a_checkpoint_and_a_live_module():
    write_onnx({"names": str(dict(enumerate(COLOURS))), "task": "classify"})
    assert correct_on_two_colours("net.onnx") == 2

    harness.register_model("mine", lambda _: brightest_colour())
    state = brightest_colour().state_dict()
    torch.save({"model": state, "config": {"classes": COLOURS}}, "w.pt")
    safetensors.torch.save_file(state, "w.safetensors", {"class_names": json.dumps(COLOURS)})
    for weights in ("w.pt", "w.safetensors"):
        assert correct_on_two_colours("mine", weights=weights) == 2

    live = brightest_colour()
    live.class_to_idx = {"blue": 2, "lime": 1, "red": 0}
    assert correct_on_two_colours(nn.Sequential(nn.Identity(), live)) == 2
    assert correct_on_two_colours(live, classes=COLOURS[::-1]) == 0


def vit(**options):
    config = transformers.ViTConfig(image_size=16, **TINY_VIT, **options)
    return transformers.ViTForImageClassification(config)


def test_a_configs_names_count_only_for_its_own_head():
    named = vit(id2label=dict(enumerate(COLOURS)))
    assert built(ModelSource("m", lambda _: named)).class_names == COLOURS
    assert built(ModelSource("m", lambda _: vit(num_labels=3))).class_names is None
    assert (
        built(ModelSource("m", lambda _: nn.Sequential(named, nn.Linear(3, 3)))).class_names is None
    )
    named.classifier = nn.Linear(8, 4)
    results = measure(named, DATA, attacks="none", mean=0.5)
    assert results.manifest.entries[0].class_names == ["0", "1", "2", "3"]


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("scale", [1, 255])
def test_a_checkpoints_normalisation_is_applied_once(is_inside, scale):
    def factory(_):
        return Wrapped(brightest_colour(), lambda net, x: net((x - 0.5) / 0.25 if is_inside else x))

    beside = {"mean": torch.tensor([0.5] * 3) * scale, "std": 0.25 * scale}
    torch.save({"model": factory(0).state_dict(), "loss": {"mean": 0, "std": 1}, **beside}, "w.pt")
    scores = built(ModelSource("m", factory, weights=Path("w.pt")))(IMAGES)
    torch.testing.assert_close(scores, (IMAGES.mean((2, 3)) - 0.5) / 0.25)


def assert_unsupported(model, task, **options):
    refusal = f"model for {task}.*(task is not supported|and this run is not)"
    with pytest.raises(harness.InputError, match=refusal):
        measure(model, DATA, attacks="none", **options)


@pytest.mark.parametrize(
    ("name", "task"), [("fasterrcnn_resnet50_fpn", "object det"), ("deeplabv3_resnet50", "segm")]
)
def test_torchvisions_other_tasks_are_refused(name, task):
    assert_unsupported(f"torchvision:{name}", task)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "entries", "task"),
    [
        ("detr", {"architectures": ["DetrForObjectDetection"]}, "object detection"),
        ("segformer", {"architectures": ["SegformerForSemanticSegmentation"]}, "segmentation"),
        ("dinov2", {"architectures": ["Dinov2Model"]}, "embedding"),
        ("clip", {"architectures": ["CLIPVisionModelWithProjection"]}, "embedding"),
        ("vit", {"problem_type": "multi_label_classification"}, "multi-label"),
        ("bert", {}, "something other"),
    ],
)
def test_a_folder_of_another_task_is_refused_by_its_config(kind, entries, task):
    Path("saved").mkdir()
    Path("saved/config.json").write_text(json.dumps({"model_type": kind, **entries}))
    assert_unsupported("saved", task)


def test_an_onnx_file_of_another_task_is_refused():
    write_onnx({"task": "detect"})
    assert_unsupported("net.onnx", "object detection")
    onnx.save(
        graph("(float[N,3,2,2] x) => (float[] image_embeds) {image_embeds = Flatten(x)}"), "e.onnx"
    )
    assert_unsupported("e.onnx", "embedding")


def findings(_, images):
    return [{"boxes": torch.ones(len(images), 4), "scores": images.mean((1, 2, 3))} for _ in images]


def headless():
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)
    network.fc = nn.Identity()
    return network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda: Wrapped(nn.Identity(), findings), "object detection"),
        (lambda: nn.Conv2d(3, 3, 1), "segmentation"),
        (lambda: Wrapped(nn.Conv2d(3, 3, 1), lambda net, x: {"out": net(x)}), "segmentation"),
        (lambda: vit(problem_type="multi_label_classification"), "multi-label"),
        (lambda: vit().vit, "embedding"),
        (lambda: nn.Sequential(transformers.ViTModel(vit().config)), "embedding"),
        (lambda: timm.create_model("test_resnet", num_classes=0), "embedding"),
        (headless, "embedding"),
    ],
)
def test_a_live_module_of_another_task_is_refused(make, task):
    assert_unsupported(make(), task)


def test_a_classifier_may_return_a_box_and_a_map_beside_its_scores():
    def outputs(net, x):
        return {"classes": net(x), "boxes": x[:, 0, 0, :4], "map": x}

    assert len(measure(Wrapped(brightest_colour(), outputs), DATA, attacks="none").clean) == 1
