"""ONNX exports of a small network with YOLO's heads, against a transcription of its deployment."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.ops import box_iou

from harness import InputError
from tests.models.onnx.support import export, write
from tests.tasks.model_support import adapted, batch, loaded, picture, randomised, repickled

TASK = "detection"
BINS = 4


class Yolo(nn.Module):
    """Two scales with a top-down path, and a head that predicts distributions over distances."""

    def __init__(self, head):
        super().__init__()
        self.head = head
        self.fine, self.coarse = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 3, 2, 1)
        self.outputs = nn.ModuleList(nn.Conv2d(n, 4 * BINS + 3, 1) for n in (16, 8))
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)
        randomised(self)
        # These distances make neighbouring boxes overlap enough to suppress each other.
        self.expectation.weight.data = torch.arange(2.0, BINS + 2).view(1, BINS, 1, 1)

    def forward(self, images):
        fine = nn.functional.silu(self.fine(4 * images - 2))
        coarse = nn.functional.silu(self.coarse(nn.functional.max_pool2d(fine, 3, 1, 1)))
        maps = torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1), coarse
        raw = torch.cat([conv(x).flatten(2) for conv, x in zip(self.outputs, maps, strict=True)], 2)
        bins, logits = raw.split([4 * BINS, 3], 1)
        bins = bins.view(len(raw) if self.head != "v8" else raw.shape[0], 4, BINS, -1)
        before, after = self.expectation(bins.transpose(1, 2).softmax(1))[:, 0].chunk(2, 1)
        centres, strides = [], []
        for x, stride in zip(maps, (8, 16), strict=True):
            rows, columns = (torch.arange(n, dtype=torch.float32) + 0.5 for n in x.shape[2:])
            centres.append(torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1]))
            strides.append(torch.full_like(centres[-1][0].flatten(), stride))
        centres, strides = torch.cat([c.flatten(1) for c in centres], 1), torch.cat(strides)
        low, high = (centres - before) * strides, (centres + after) * strides
        scores = (4 * logits - 7).sigmoid()
        if self.head == "end-to-end":
            best, pairs = scores.transpose(1, 2).flatten(1).topk(150)
            boxes = torch.cat([low, high], 1).transpose(1, 2)
            boxes = boxes.gather(1, (pairs // 3)[..., None].repeat(1, 1, 4))
            return torch.cat([boxes, best[..., None], (pairs % 3)[..., None].float()], 2)
        boxes = torch.cat([(low + high) / 2, high - low], 1)
        if self.head == "v5":
            return torch.cat([boxes, logits[:, :1].sigmoid(), scores], 1).transpose(1, 2)
        return torch.cat([boxes / (64 if self.head == "shares" else 1), scores], 1)


def exported(head, metadata=(), **options):
    export(Yolo(head), torch.rand(1, 3, 64, 64), **options)
    model = onnx.load("net.onnx")
    names = {"names": "{0: 'cat', 1: 'dog', 2: 'owl'}", "imgsz": "[64, 64]", "task": "detect"}
    onnx.helper.set_model_props(model, names | dict(metadata))
    onnx.save(model, "net.onnx")
    return "net.onnx"


def deployed(image, head, side=64):
    """Return rows of corners, score and label, with none of our code."""
    gain = side / max(image.size)
    width, height = (round(length * gain) for length in image.size)
    left, top = round((side - width) / 2 - 0.1), round((side - height) / 2 - 0.1)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None]
    canvas = torch.full((1, 3, side, side), 114.0)
    resized = nn.functional.interpolate(pixels, (height, width), mode="bilinear")
    canvas[..., top : top + height, left : left + width] = resized
    session = onnxruntime.InferenceSession("net.onnx")
    rows = torch.tensor(session.run(None, {"x": (canvas / 255).numpy()})[0][0])
    if head == "end-to-end":
        kept = [row for row in rows if row[4] > 0.001]
    else:
        found, kept = [], []
        for x, y, w, h, *scores in (rows.T if head == "v8" else rows).tolist():
            scores = [scores[0] * s for s in scores[1:]] if head == "v5" else scores
            box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
            found.append(torch.tensor([*box, max(scores), scores.index(max(scores))]))
        for row in sorted((row for row in found if row[4] > 0.001), key=lambda row: -row[4]):
            if all(o[5] != row[5] or box_iou(o[None, :4], row[None, :4]) <= 0.7 for o in kept):
                kept.append(row)
    rows = torch.stack(kept)
    boxes = (rows[:, :4] - torch.tensor([left, top] * 2)) / gain
    rows[:, :4] = boxes.clamp_min(0).minimum(torch.tensor(image.size * 2))
    return rows


def assert_same(found, expected):
    rows = torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)
    torch.testing.assert_close(rows[found["reported"]], expected, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["v8", "v5", "end-to-end"])
def test_reports_what_the_deployment_does(head, monkeypatch):
    model = repickled(adapted(TASK, loaded(TASK, exported(head), monkeypatch)))
    assert (model.class_names, model.score_threshold) == (("cat", "dog", "owl"), 0.25)
    assert model.knows_normalisation
    for size in ((75, 131), (50, 41)):
        pictures = [picture(*size, seed) for seed in range(2)]
        assert_same(model(batch(*pictures))[1], deployed(pictures[1], head))

    images = batch(*pictures).requires_grad_()
    found = model(images)[1]
    assert_same(found, deployed(pictures[1], head))
    assert not found["reported"].all()
    for key in ("boxes", "scores"):
        gradient = torch.autograd.grad(found[key].sum(), images, retain_graph=True)[0]
        assert gradient[1].any()
        assert not gradient[0].any()


@pytest.mark.slow
def test_a_file_of_any_size_takes_its_own_or_the_given_one(monkeypatch):
    axes = {"x": {0: "n", 2: "h", 3: "w"}}
    bare, image = loaded(TASK, exported("v8", dynamic_axes=axes), monkeypatch), picture(75, 131)
    for side, spec in ((64, {}), (96, {"image_size": 96})):
        for images in (batch(image), batch(image).requires_grad_()):
            assert_same(adapted(TASK, bare, **spec)(images)[0], deployed(image, "v8", side))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "metadata", "words"),
    [
        ("v8", {"task": "pose"}, "pose estimation"),
        ("v8", {"task": "obb"}, "rotated boxes"),
        ("v8", {"task": "segment"}, "instance"),
        ("v8", {"names": "{0: 'cat', 1: 'dog'}"}, r"\(1×7×80\) are not a YOLO"),
        ("shares", {}, "not a YOLO detector's boxes in pixels"),
    ],
)
def test_other_exports_are_refused(head, metadata, words, monkeypatch):
    with pytest.raises(InputError, match=words):
        loaded(TASK, exported(head, metadata), monkeypatch)


def test_a_classifier_is_refused(monkeypatch):
    write("(float[1,3,4,4] x) => (float[1,48] y) { y = Flatten(x) }")
    with pytest.raises(InputError, match="it is a model for image classification"):
        loaded(TASK, "net.onnx", monkeypatch)
