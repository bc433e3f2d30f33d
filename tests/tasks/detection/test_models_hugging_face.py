"""Small detectors of transformers' real architectures, against their own processors."""

from pathlib import Path

import pytest
import torch
import transformers as hf

from harness import InputError
from tests.tasks.model_support import adapted, batch, loaded, picture, randomised, repickled, state

pytestmark = pytest.mark.slow
TASK = "detection"
NAMES = {"id2label": {0: "cat", 1: "dog", 2: "owl"}}
SIZE = {"shortest_edge": 64, "longest_edge": 100}
LAYERS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
LAYERS |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}


def detr(kind="Detr", size=SIZE, names=NAMES, **processing):
    backbone = hf.ResNetConfig(**RESNET, out_features=["stage4"])
    config = getattr(hf, f"{kind}Config")(backbone_config=backbone, **LAYERS, **names)
    network = getattr(hf, f"{kind}ForObjectDetection")(config)
    return randomised(network), getattr(hf, f"{kind}ImageProcessor")(size=size, **processing)


def yolos():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.YolosConfig(**sizes, intermediate_size=16, image_size=[64, 96], **NAMES)
    return randomised(hf.YolosForObjectDetection(config)), hf.YolosImageProcessor(size=SIZE)


def rt_detr():
    backbone = hf.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    widths = {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
    config = hf.RTDetrConfig(
        backbone_config=backbone, encoder_hidden_dim=32, num_queries=20, **widths, **LAYERS, **NAMES
    )
    processor = hf.RTDetrImageProcessor(size={"height": 64, "width": 64})
    return randomised(hf.RTDetrForObjectDetection(config)), processor


def saved(*parts):
    for part in parts:
        part.save_pretrained("net")
    return "net"


@torch.no_grad()
def own_detections(network, processor, image, **options):
    outputs = network(**processor(image, return_tensors="pt", **options))
    return processor.post_process_object_detection(outputs, 0, [image.size[::-1]])[0]


def assert_same(ours, theirs):
    """The order is not compared, because rounding may swap two nearly equal scores."""
    a, b = (
        torch.cat([one["boxes"], 100 * one["scores"][:, None], one["labels"][:, None]], 1)
        for one in (ours, theirs)
    )
    distances = (a[ours["reported"], None] - b).abs().amax(2)
    assert distances.shape == (len(b), len(b))
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 0.01


@pytest.mark.parametrize("make", [detr, lambda: detr("ConditionalDetr"), yolos, rt_detr])
def test_reports_what_the_processor_does_at_any_size(make, monkeypatch):
    network, processor = make()
    model = repickled(adapted(TASK, loaded(TASK, saved(network, processor), monkeypatch)))
    assert (model.class_names, model.knows_normalisation) == (("cat", "dog", "owl"), True)
    for size in ((45, 130), (150, 111)):
        pictures = [picture(*size, seed) for seed in range(2)]
        with torch.no_grad():
            found = model(batch(*pictures))[1]
        assert found["reported"].all()
        assert_same(found, own_detections(network, processor, pictures[1]))

    images = batch(*pictures).requires_grad_()
    found = model(images)[1]
    assert_same(found, own_detections(network, processor, pictures[1]))
    candidates = found["scores"][~found["reported"]]
    assert len(candidates)
    assert (candidates.diff() <= 0).all()
    assert len(found["scores"]) <= 1000
    for key in ("boxes", "scores"):
        gradient = torch.autograd.grad(found[key][0].sum(), images, retain_graph=True)[0]
        assert gradient[1].any()
        assert not gradient[0].any()


def test_image_size_scales_the_processors_rule(monkeypatch):
    network, processor = detr()
    bare, image = loaded(TASK, saved(network, processor), monkeypatch), picture(45, 130)
    sizes = [{"shortest_edge": 96, "longest_edge": 150}, {"height": 96, "width": 96}, SIZE]
    specs = [{"image_size": 96}, {"image_size": 96, "resize": "stretch"}, {}]
    models = [adapted(TASK, bare, **spec) for spec in specs]
    for model, size in zip(models, sizes, strict=True):
        assert_same(model(batch(image))[0], own_detections(network, processor, image, size=size))
    assert len({str(state(model)) for model in models}) == 3
    assert "96 with the longer at most 150, bilinear (--image-size)" in str(models[0].model_traits)


def test_boxes_of_a_padded_image_are_read_as_its_processor_labels_them(monkeypatch):
    size, pad_size = {"max_height": 64, "max_width": 64}, {"height": 64, "width": 64}
    network, processor = detr(size=size, pad_size=pad_size)
    image, truth = picture(64, 128), {"bbox": [20, 10, 60, 30], "category_id": 0, "area": 1}
    inputs = processor(image, {"image_id": 0, "annotations": [truth]}, return_tensors="pt")
    last_layer = network.bbox_predictor.layers[-1].requires_grad_(False)
    last_layer.weight[:], last_layer.bias[:] = 0, inputs["labels"][0]["boxes"][0].logit()
    model = adapted(TASK, loaded(TASK, saved(network, processor), monkeypatch))
    found = model(batch(image))[0]
    assert found["boxes"][0].tolist() == pytest.approx([20, 10, 80, 40], abs=1e-3)
    torch.testing.assert_close(found["scores"], own_detections(network, processor, image)["scores"])


@pytest.mark.parametrize("make", [detr, lambda: detr("ConditionalDetr"), rt_detr])
def test_a_live_model_is_read_by_its_config(make):
    network, processor = make()
    image = picture(64, 64)
    statistics = {"mean": processor.image_mean, "std": processor.image_std}
    assert not adapted(TASK, network).knows_normalisation
    model = adapted(TASK, network, **statistics if processor.do_normalize else {})
    assert_same(model(batch(image))[0], own_detections(network, processor, image))


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_checkpoint_may_have_other_classes(whole_folder, monkeypatch):
    tuned, processor = detr(names={"num_labels": 5})
    tuned.save_pretrained("tuned")
    torch.save(tuned.state_dict(), "tuned.pt")
    weights = Path("tuned/model.safetensors" if whole_folder else "tuned.pt")
    model = adapted(TASK, loaded(TASK, saved(*detr()), monkeypatch, weights))
    assert model.class_names is None
    image = picture(45, 130)
    assert_same(model(batch(image))[0], own_detections(tuned, processor, image))


def test_refusals(monkeypatch):
    def refuses(words, *parts):
        with pytest.raises(InputError, match=words):
            adapted(TASK, loaded(TASK, saved(*parts), monkeypatch))(batch(picture(64, 64)))

    network, processor = detr()
    refuses("of another architecture", network, hf.ConditionalDetrImageProcessor(size=SIZE))
    refuses("reads detections", network, hf.SegformerImageProcessor())
    refuses("reproduce the preprocessing", network, hf.DetrImageProcessor(size=SIZE, resample=1))
    refuses("no trained weights", network.model, detr()[0].config, processor)
    refuses("embedding", hf.ResNetModel(hf.ResNetConfig(**RESNET)))
    refuses("image classification", hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)))
    Path("net/config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}')
    refuses("never run")
