"""torchvision's detectors, users' own modules, and torch.export programs."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models import detection, get_model
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d

from harness import Framing, InputError
from harness.core.input_spec import FROM_TRANSFORM
from tests.tasks.model_support import adapted, batch, loaded, picture, randomised, repickled, state

TASK = "detection"
IMAGES = batch(picture(40, 60), picture(40, 60, seed=1))


class WholeFrame(nn.Module):
    """It finds one object, which fills its input. The score is the mean of the first channel."""

    def forward(self, images):
        return [self.found(image) for image in images]

    def found(self, image):
        box = image.new_tensor([[0, 0, image.shape[2], image.shape[1]]])
        return {"boxes": box, "scores": image[0].mean()[None], "labels": torch.tensor([1])}


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def small(kind, **options):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU())
    backbone.out_channels = 32
    anchors = AnchorGenerator(((24,),), ((1.0,),))
    key = "rpn_anchor_generator" if "RCNN" in kind else "anchor_generator"
    options = {"min_size": 48, "max_size": 64, key: anchors} | options
    return randomised(getattr(detection, kind)(backbone, num_classes=3, **options))


def assert_same(ours, theirs, tolerance=0):
    for our, their in zip(ours, theirs, strict=True):
        assert len(their["scores"])
        for key in ("boxes", "scores", "labels"):
            found = our[key][our["reported"]]
            torch.testing.assert_close(found, their[key], atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS"])
def test_torchvision_reports_its_own_output_and_adds_suppressed_boxes(kind):
    thresholds = {"score_thresh": 0.005, "nms_thresh": 0.1}
    prefix = "box_" if "RCNN" in kind else ""
    options = {prefix + name: value for name, value in thresholds.items()}
    network = small(kind, **options, **{"rpn_post_nms_top_n_test": 8} if prefix else {})
    model = adapted(TASK, network)
    model = repickled(model) if kind == "RetinaNet" else model
    own = network(list(IMAGES))
    assert model.knows_normalisation
    assert model.score_threshold == 0.5
    assert all(found["reported"].all() for found in model(IMAGES))
    assert_same(model(IMAGES), own)

    images = IMAGES.clone().requires_grad_()
    found = model(images)
    assert_same(found, own)
    rows = torch.cat([found[0]["boxes"], found[0]["labels"][:, None]], 1)
    rows = torch.cat([rows, found[0]["scores"][:, None]], 1)
    assert len(rows.unique(dim=0)) == len(rows) > len(own[0]["scores"])
    assert found[0]["labels"].min() >= 0
    assert torch.autograd.grad(found[0]["scores"][-1], images)[0].any()


def test_image_size_changes_a_copy_of_torchvisions_transform():
    options = {"score_thresh": 0.0}
    network = small("RetinaNet", **options)
    before = network(list(IMAGES))
    larger, square = (adapted(TASK, network, image_size=96, resize=r) for r in (None, "stretch"))
    assert_same(larger(IMAGES), small("RetinaNet", min_size=96, max_size=128, **options)(IMAGES), 0)
    assert_same(square(IMAGES), small("RetinaNet", fixed_size=(96, 96), **options)(IMAGES), 0)
    assert_same(adapted(TASK, network)(IMAGES), before)
    assert state(larger) != state(square)
    assert next(larger.parameters()) is next(network.parameters())


@pytest.mark.slow
def test_a_fine_tuned_torchvision_checkpoint(monkeypatch):
    name, options = "ssdlite320_mobilenet_v3_large", {"weights_backbone": None, "num_classes": 4}
    tuned = randomised(get_model(name, **options))
    torch.save(tuned.state_dict(), "tuned.pt")
    bare = loaded(TASK, f"torchvision:{name}", monkeypatch, Path("tuned.pt"))
    assert bare.class_names is None
    own = tuned.to(memory_format=torch.channels_last)(IMAGES)
    assert_same(adapted(TASK, bare)(IMAGES), own, 1e-3)

    # ToTensor alone leaves the model's own normalisation in place, and --mean replaces it.
    plain = {"mean": (0.0,), "std": (1.0,)}
    origins = dict.fromkeys(plain, FROM_TRANSFORM)
    assert_same(adapted(TASK, bare, **plain, origins=origins)(IMAGES), own, 1e-3)
    tuned.transform.image_mean, tuned.transform.image_std = [0] * 3, [1] * 3
    assert_same(adapted(TASK, bare, **plain)(IMAGES), tuned(IMAGES), 1e-3)


@pytest.mark.slow
def test_frozen_batch_norm_is_taken_as_fine_tuned_from_coco(monkeypatch):
    name = "retinanet_resnet50_fpn"
    weights = get_model(name, weights_backbone=None).state_dict()
    torch.save({k: v for k, v in weights.items() if "num_batches" not in k}, "tuned.pt")
    bare = loaded(TASK, f"torchvision:{name}", monkeypatch, Path("tuned.pt"))
    layer, frozen = bare.network.backbone.body.bn1.eval(), FrozenBatchNorm2d(64, eps=0.0)
    layer.running_var[:] = frozen.running_var[:] = 1e-5
    values = torch.rand(1, 64, 2, 2)
    torch.testing.assert_close(layer(values), frozen(values))
    assert "eps=1e-5" in adapted(TASK, bare).model_traits.notes[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("resnet18", "image classification"),
        ("fcn_resnet50", "for segmentation"),
        ("ssd300_vgg16", "Downloads are off"),
    ],
)
def test_torchvision_refusals(name, words, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(InputError, match=words):
        loaded(TASK, f"torchvision:{name}", monkeypatch)


@pytest.mark.parametrize("spec", [{}, {"image_size": 20}, {"image_size": 32, "resize": "stretch"}])
def test_boxes_are_in_the_images_own_pixels(spec):
    model = adapted(TASK, WholeFrame(), **spec)
    assert model(IMAGES)[1]["boxes"].tolist() == [pytest.approx([0, 0, 60, 40])]
    assert not model.knows_normalisation


def test_a_module_may_want_a_list():
    network = Returns(lambda images: WholeFrame()(torch.stack(images)))
    model = adapted(TASK, network, mean=(0.0, 0.0, 0.25), channel_order="bgr")
    for _ in range(2):
        assert float(model(IMAGES)[1]["scores"]) == pytest.approx(IMAGES[1, 2].mean() - 0.25)


@pytest.mark.slow
def test_an_exported_program_has_a_size_and_a_batch_of_its_own(monkeypatch):
    torch.export.save(torch.export.export(WholeFrame(), (torch.rand(2, 3, 16, 16),)), "net.pt2")
    model = repickled(adapted(TASK, loaded(TASK, "net.pt2", monkeypatch), image_size=99))
    images = torch.tensor([0.2, 0.4, 0.6]).view(3, 1, 1, 1).expand(3, 3, 40, 60)
    found = model(images)
    assert [float(one["scores"]) for one in found] == pytest.approx([0.2, 0.4, 0.6], abs=1e-5)
    assert found[2]["boxes"].tolist() == [pytest.approx([0, 0, 60, 40])]
    assert "does not apply" in model.model_traits.notes[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: torch.zeros(2, 84, 100), "returned a Tensor"),
        (lambda found: found[:1], "a dict for each image"),
        (lambda found: [{"boxes": one["boxes"]} for one in found], "a dict of boxes"),
        (lambda found: [one | {"boxes": one["boxes"][0]} for one in found], r"shape \(4,\)"),
        (lambda found: [one | {"scores": one["scores"] * 9} for one in found], "probabilities"),
        (lambda _: dict.fromkeys(["logits", "pred_boxes"], torch.rand(2, 5, 4)), "no config"),
    ],
)
def test_other_outputs_are_refused(change, words):
    with pytest.raises(InputError, match=words):
        adapted(TASK, Returns(lambda images: change(WholeFrame()(images))))(IMAGES)


@pytest.mark.parametrize("spec", [{"resize": "crop"}, {"framing": Framing((32, 32), 32)}])
def test_a_crop_is_refused(spec):
    for network in (WholeFrame(), small("RetinaNet")):
        with pytest.raises(InputError, match="would crop"):
            adapted(TASK, network, **spec)
