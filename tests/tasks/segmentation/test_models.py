"""Small segmenters of the real architectures, against their own libraries' outputs."""

from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import interpolate
from torchvision.models import get_model, get_model_weights

from harness import Framing, InputError
from tests.models.onnx.support import export, write
from tests.tasks.model_support import adapted, batch, loaded, picture, randomised, repickled, state

TASK = "segmentation"
NAMES = {"id2label": {0: "sky", 1: "road", 2: "car"}}
SQUARE = {"height": 64, "width": 64}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
RESNET |= {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
IMAGES = batch(picture(40, 60), picture(40, 60, seed=1))


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def segformer():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = hf.SegformerConfig(**sizes, decoder_hidden_size=8, **NAMES)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessor(size=SQUARE)


def upernet():
    backbone = hf.ResNetConfig(**RESNET)
    config = hf.UperNetConfig(
        backbone_config=backbone, hidden_size=8, auxiliary_in_channels=16, **NAMES
    )
    processor = hf.SegformerImageProcessor(size=SQUARE, resample=3)
    return hf.UperNetForSemanticSegmentation(config), processor


def mobilevit():
    """Its processor takes BGR, and crops."""
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8}
    network = hf.MobileViTForSemanticSegmentation(hf.MobileViTConfig(**sizes, **NAMES))
    return network, hf.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size=48)


def mask2former():
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32)
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 5, "dim_feedforward": 8}
    config = hf.Mask2FormerConfig(backbone_config=hf.ResNetConfig(**RESNET), **sizes, **NAMES)
    processor = hf.Mask2FormerImageProcessor(size={"shortest_edge": 64, "longest_edge": 100})
    return hf.Mask2FormerForUniversalSegmentation(config), processor


@pytest.mark.slow
@pytest.mark.parametrize("make", [segformer, upernet, mobilevit, mask2former])
def test_hugging_face_gives_its_processors_mask(make, monkeypatch):
    network, processor = make()
    for part in (randomised(network), processor):
        part.save_pretrained("net")
    model = repickled(adapted(TASK, loaded(TASK, "net", monkeypatch)))
    assert (model.class_names, model.knows_normalisation) == (("sky", "road", "car"), True)
    assert bool(model.model_traits.notes) == (make is mobilevit)
    processor.do_center_crop = False
    for size in ((45, 130), (150, 111)):
        image = picture(*size)
        images = batch(image).requires_grad_()
        outputs = network(**processor(image, return_tensors="pt"))
        options = {"target_sizes": [size], "return_segmentation_scores": True}
        theirs = processor.post_process_semantic_segmentation(outputs, **options)[0]
        ours = model(images)[0]
        scores = ours.exp() if make is mask2former else ours
        tolerance = 1e-4 * theirs["segmentation_scores"].std().item() + 1e-6
        torch.testing.assert_close(scores, theirs["segmentation_scores"], atol=tolerance, rtol=1e-4)
    assert torch.autograd.grad(ours[0].sum(), images)[0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("lraspp_mobilenet_v3_large", {}), ("deeplabv3_mobilenet_v3_large", {"aux_loss": True})],
)
def test_a_fine_tuned_torchvision_checkpoint(name, options, monkeypatch):
    tuned = randomised(get_model(name, weights_backbone=None, num_classes=4, **options))
    with torch.no_grad():
        for layer in tuned.modules():  # With these statistics, the input reaches the output.
            layer.momentum = 1.0
        tuned.train()(IMAGES)
    torch.save(tuned.eval().state_dict(), "tuned.pt")
    model = adapted(TASK, loaded(TASK, f"torchvision:{name}", monkeypatch, Path("tuned.pt")))
    assert model.class_names is None
    image = picture(520, 531)
    with torch.no_grad():
        theirs = tuned(get_model_weights(name).DEFAULT.transforms()(image)[None])["out"]
        assert (model(batch(image)) - theirs).abs().max() < 1e-3 * theirs.std()
    assert "shorter side resized to 520, bilinear (assumed)" in model.model_traits.preprocessing


@pytest.mark.slow
def test_torchvisions_own_weights(monkeypatch, tmp_path):
    name = "deeplabv3_mobilenet_v3_large"
    network, weights = (
        get_model(name, weights_backbone=None, aux_loss=True),
        get_model_weights(name),
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), f"hub/checkpoints/{weights.DEFAULT.url.rpartition('/')[2]}")
    model = adapted(TASK, loaded(TASK, f"torchvision:{name}", monkeypatch), image_size=40)
    assert model.class_names[:2] == ("__background__", "aeroplane")
    theirs = network.eval()(weights.DEFAULT.transforms(resize_size=None)(IMAGES))["out"]
    torch.testing.assert_close(model(IMAGES), theirs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: {"aux": -x, "out": x},
        lambda x: SimpleNamespace(logits=x),
        lambda x: (x, -x),
    ],
)
def test_a_plain_module_gets_the_image_as_it_is(wrap):
    model = adapted(TASK, Returns(wrap))
    assert torch.equal(model(IMAGES), IMAGES)
    assert not model.knows_normalisation
    assert not model.model_traits.preprocessing


def test_one_channel_stays_one_and_grey_is_repeated_where_needed():
    assert torch.equal(adapted(TASK, Returns(lambda x: x[:, 0]))(IMAGES), IMAGES[:, :1])
    grey, for_grey, for_colour = IMAGES[:, :1], nn.Conv2d(1, 2, 1), nn.Conv2d(3, 2, 1)
    assert torch.equal(adapted(TASK, for_grey)(grey), for_grey(grey))
    assert torch.equal(adapted(TASK, for_colour)(grey), for_colour(grey.repeat(1, 3, 1, 1)))


def test_the_spec_is_applied_and_shows_in_the_state():
    specs = [{}, {"mean": (0.1, 0.2, 0.3), "std": (0.5,)}, {"channel_order": "bgr"}]
    specs += [specs[1] | specs[2], {"image_size": 20}, {"image_size": 20, "resize": "stretch"}]
    specs += [{"framing": Framing((10, 12), (10, 12))}]
    seen = []
    models = [adapted(TASK, Returns(lambda x: seen.append(x) or x), **spec) for spec in specs]
    assert all(model(IMAGES).shape == IMAGES.shape for model in models)
    normalised = (IMAGES - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    torch.testing.assert_close(seen[1:4], [normalised, IMAGES.flip(1), normalised.flip(1)])
    assert [tuple(x.shape[2:]) for x in seen[4:]] == [(20, 30), (20, 20), (10, 12)]
    assert len({str(state(model)) for model in models}) == len(specs)
    assert [model.knows_normalisation for model in models[:3]] == [False, True, False]
    found = adapted(TASK, nn.Identity(), image_size=20, origins={"image_size": "found by trial"})
    assert state(found) == state(models[4])


def test_a_resize_is_pillows_on_clean_images_and_linear_around_them():
    seen, image = [], picture(40, 60)
    model = adapted(TASK, Returns(lambda x: seen.append(x) or x), image_size=26)
    change = (torch.rand(1, 3, 40, 60) - 0.5) * 0.9 / 255
    model(batch(image)), model(batch(image) + change)
    assert (seen[0] - batch(image.resize((39, 26), 2))).abs().mean() < 0.05 / 255
    expected = interpolate(change, (26, 39), mode="bilinear", antialias=True)
    torch.testing.assert_close(seen[1] - seen[0], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.argmax(1), "mask of integers"),
        (lambda x: x.mean((2, 3)), "not a segmenter's"),
        (lambda x: x.mean((2, 3), keepdim=True), "not a segmenter's"),
        (lambda x: x.permute(0, 2, 3, 1), "not a segmenter's"),
        (lambda x: {"a": x, "b": x}, "--logits"),
        (lambda x: [{"boxes": x}], "object detection"),
    ],
)
def test_other_outputs_are_refused(function, words):
    with pytest.raises(InputError, match=words):
        adapted(TASK, Returns(function))(IMAGES)


def u_net():
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 2, 2)
    return randomised(nn.Sequential(*layers))


@pytest.mark.slow
@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("layouts", ["CHW CHW", "HWC HWC", "CHW HWC"])
def test_onnx(layouts, is_free, monkeypatch):
    takes_last, gives_last = (layout == "HWC" for layout in layouts.split())
    network = u_net()
    first = Returns(lambda x: x.permute(0, 3, 1, 2) if takes_last else x)
    last = Returns(lambda x: x.permute(0, 2, 3, 1) if gives_last else x)
    axes = {"x": {0: "n", 2 - takes_last: "h", 3 - takes_last: "w"}} if is_free else None
    example = torch.rand(1, 10, 10, 3) if takes_last else torch.rand(1, 3, 10, 10)
    export(nn.Sequential(first, network, last), example, dynamic_axes=axes)
    model = repickled(adapted(TASK, loaded(TASK, "net.onnx", monkeypatch)))
    original = adapted(TASK, network, **{} if is_free else {"image_size": 10, "resize": "stretch"})
    torch.testing.assert_close(model(IMAGES), original(IMAGES))
    images = IMAGES.clone().requires_grad_()
    gradients = [torch.autograd.grad(m(images).square().sum(), images) for m in (model, original)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_onnx_runtime_gives_every_score_without_gradients(monkeypatch):
    export(u_net().append(nn.Upsample(scale_factor=2)).append(nn.Softmax(1)), IMAGES[:1])
    model = adapted(TASK, loaded(TASK, "net.onnx", monkeypatch))
    theirs = onnxruntime.InferenceSession("net.onnx").run(None, {"x": IMAGES[1:].numpy()})[0]
    assert torch.equal(model(IMAGES)[1:], torch.tensor(theirs))


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(int64[1,4,4] y) { y = ArgMax<axis=1, keepdims=0>(x) }", "mask of integers"),
        ("(float[1,48] y) { y = Flatten(x) }", "image classification"),
        ("(float[1,3,4,4] y) { y = Hardmax<axis=1>(x) }", "conversion to torch failed"),
    ],
)
def test_onnx_refusals(graph, words, monkeypatch):
    write(f"(float[1,3,4,4] x) => {graph}")
    with pytest.raises(InputError, match=words):
        loaded(TASK, "net.onnx", monkeypatch)
