"""Checkpoints of hub architectures and saved folders, against the networks that wrote them."""

import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.models.convnext import CNBlockConfig
from torchvision.transforms import functional

import harness
from harness.core.input_spec import InputSpec
from harness.loading.building import build_adapter
from harness.loading.sources import named_source
from tests.loading.input_spec.test_normalisation import stated
from tests.models.hubs.test_hub_preprocessing import PICTURES, SQUARE, TINY_VIT, save_hugging_face
from tests.support import all_records, measure

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_figures")]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
DATA = IMAGES.numpy(), np.array([0, 1, 2, 0])
SMALL = {
    "resnet18": lambda **k: torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], **k
    ),
    "mobilenet_v2": lambda **k: torchvision.models.mobilenet_v2(
        width_mult=0.1, inverted_residual_setting=[[1, 80, 1, 2]], **k
    ),
    "convnext_tiny": lambda **k: torchvision.models.ConvNeXt([CNBlockConfig(8, None, 2)], **k),
    "vit_b_16": lambda image_size=224: torchvision.models.VisionTransformer(
        image_size, 16, 1, 1, 8, 8
    ),
}


@pytest.fixture(autouse=True)
def _shallow_architectures_and_no_cached_weights(monkeypatch, tmp_path):
    """Keep torchvision's real classes and weight tables, but build fewer layers."""
    real = torchvision.models.get_model
    monkeypatch.setattr(
        torchvision.models,
        "get_model",
        lambda n, **k: SMALL[n](**k) if n in SMALL else real(n, **k),
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    torch.manual_seed(0)


def loaded(name, state, channels=3, key=None, **asked):
    torch.save(state, "best.pt")
    info = harness.DatasetInfo("d", (channels, 32, 32), 3, (0.5,) * channels, (0.25,) * channels)
    source = named_source(name, offline=True)
    source = replace(source, weights=Path("best.pt"), weights_key=key)
    return build_adapter(replace(source, input_spec=InputSpec(**asked)), info, 0)[0].eval()


def changed(network, path, layer):
    network.set_submodule(path, layer)
    return network.eval()


def dropping(inputs):
    return nn.Sequential(nn.Dropout(), nn.Linear(inputs, 3))


def positive(layer):
    nn.init.uniform_(layer.weight, 0, 0.1)
    return layer


def assert_alike(adapter, network, statistics=IMAGENET, images=IMAGES):
    with torch.no_grad():
        expected = network.eval()(functional.normalize(images, *statistics))
        assert expected.std() > 1e-3
        torch.testing.assert_close(adapter(images), expected, atol=1e-4, rtol=1e-3)


def assert_run_alike(results, logits):
    max_softmax_score = all_records(results.path).query("attack == 'clean'")["signal_max-softmax"]
    np.testing.assert_allclose(1 - max_softmax_score, logits.detach().softmax(1).amax(1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "path", "head"),
    [
        ("resnet18", "fc", lambda _: nn.Linear(512, 3, bias=False)),
        ("resnet18", "fc", lambda _: dropping(512)),
        ("mobilenet_v2", "classifier.1", lambda _: nn.Linear(1280, 3)),
        ("mobilenet_v2", "classifier.1", lambda _: dropping(1280)),
        ("mobilenet_v2", "classifier", lambda _: nn.Linear(1280, 3)),
        ("mobilenet_v2", "classifier", lambda _: nn.Sequential(nn.Linear(1280, 3))),
        ("convnext_tiny", "classifier", lambda _: nn.Sequential(nn.Flatten(), nn.Linear(8, 3))),
        ("convnext_tiny", "classifier", lambda n: nn.Sequential(*n.classifier[:2], *dropping(8))),
        ("squeezenet1_1", "classifier.1", lambda _: positive(nn.Conv2d(512, 3, 1))),
    ],
)
def test_torchvision_heads_as_people_replace_them(name, path, head):
    network = torchvision.models.get_model(name)
    changed(network, path, head(network))
    adapter = loaded(f"torchvision:{name}", network.state_dict(), image_size=32)
    assert_alike(adapter, network)
    assert adapter.class_names is None


@pytest.mark.parametrize(
    ("name", "path"), [("test_resnet", "fc"), ("test_convnext", "head.fc"), ("test_nfnet", None)]
)
def test_timm_heads_in_a_lightning_checkpoint(name, path):
    network = timm.create_model(name, num_classes=3)
    if path:
        changed(network, path, dropping(network.num_features))
    nn.init.normal_(next(p for p in [*network.parameters()][::-1] if p.ndim == 2))
    state = {f"model.module.{key}": value for key, value in network.state_dict().items()}
    adapter = loaded(f"timm:{name}", {"state_dict": state, "epoch": 3}, image_size=32)
    assert_alike(adapter, network, [network.pretrained_cfg[key] for key in ("mean", "std")])
    assert adapter.class_names is None


def test_only_the_architectures_own_head_keeps_imagenets_names():
    for name, network in [
        ("timm:test_resnet", timm.create_model("test_resnet")),
        ("torchvision:convnext_tiny", SMALL["convnext_tiny"]()),
    ]:
        assert loaded(name, network.state_dict()).class_names[985] == "daisy"


def test_the_head_is_that_of_the_chosen_weights():
    student, teacher = (timm.create_model("test_resnet", num_classes=n) for n in (3, 7))
    state = {"teacher": teacher.state_dict(), "student": student.state_dict()}
    assert loaded("timm:test_resnet", state, key="student", image_size=32)(IMAGES).shape == (4, 3)


def test_a_transformer_gets_the_size_of_its_position_embedding():
    vit = changed(SMALL["vit_b_16"](32), "heads", nn.Linear(8, 3))
    assert_alike(loaded("torchvision:vit_b_16", vit.state_dict()), vit)
    for name, options in [("test_vit", {}), ("test_vit,patch_size=4", {"patch_size": 4})]:
        vit = timm.create_model("test_vit", num_classes=3, img_size=32, **options)
        assert_alike(loaded(f"timm:{name}", vit.state_dict()), vit, (0.5, 0.5))
    with pytest.raises(harness.InputError, match="Give --image-size 32"):
        loaded(f"timm:{name}", vit.state_dict(), image_size=64)


@pytest.mark.parametrize(("aux", "scratch"), [(True, False), (False, True)])
def test_googlenet_with_and_without_its_auxiliary_heads(aux, scratch):
    options = {"aux_logits": aux, "transform_input": not scratch, "init_weights": False}
    network = changed(torchvision.models.googlenet(**options), "fc", nn.Linear(1024, 3))
    for layer in network.modules():
        layer.momentum = 1  # Without real statistics, the input would vanish on the way.
    network.train()(IMAGES)
    name = "torchvision:googlenet" + ",transform_input=false" * scratch
    adapter = loaded(name, network.state_dict(), image_size=32)
    assert_alike(adapter, network)
    assert any("transform_input=false" in note for note in adapter.notes) != scratch


def test_a_grey_first_layer():
    network = changed(SMALL["resnet18"](num_classes=3), "conv1", nn.Conv2d(1, 64, 7, 2, 3))
    adapter = loaded("torchvision:resnet18", network.state_dict(), 1, image_size=32, std=(0.3,))
    assert_alike(adapter, network, (np.mean(IMAGENET[0]), 0.3), IMAGES[:, :1])
    with pytest.raises(harness.InputError, match="Pass --channels 1"):
        loaded("torchvision:resnet18", network.state_dict())
    with pytest.raises(harness.InputError, match=r"3 values .* takes one channel"):
        loaded("torchvision:resnet18", network.state_dict(), 1, mean=(0.1, 0.2, 0.3))


@pytest.mark.parametrize(
    ("path", "layer", "message"),
    [
        ("fc", nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Linear(9, 3)), "no plain chain"),
        ("fc", nn.Linear(2048, 3), "Wrong shapes: .*fc.weight"),
        ("fc", nn.Identity(), "Missing keys: fc.bias"),
        ("conv1.0", nn.Conv2d(3, 16, 5, bias=False), "Wrong shapes: conv1.0.weight"),
    ],
)
def test_what_the_tensors_do_not_settle_is_refused(path, layer, message):
    network = changed(timm.create_model("test_resnet"), path, layer)
    with pytest.raises(harness.InputError, match=message):
        loaded("timm:test_resnet", network.state_dict())


def test_a_run_holds_an_input_trial_unless_told_and_verifies(cli):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(network.state_dict(), "best.pt")
    np.savez("d.npz", x_test=DATA[0], y_test=DATA[1])
    run = "evaluate --models timm:test_resnet --weights best.pt --dataset d.npz --eps 0.01"
    guessed = " ".join("".join(cli(f"{run} --attacks none --out a")[1:]).split())
    assert "usual values for its normalisation, channel order, size and crop" in guessed
    words = "scaled to 160×160 (assumed); normalised with mean 0.5 and std 0.5 (assumed)"
    assert stated("a") == {"timm:test_resnet": words}

    given = "--image-size 48 --mean 0.1 0.2 0.3 --std 0.4 --attacks fgsm --save-adversarial"
    assert "be guessed" not in "".join(cli(f"{run} {given} --channel-order rgb --out b")[1:])
    scaled = nn.functional.interpolate(IMAGES, 48, mode="bilinear")
    logits = network(functional.normalize(scaled, [0.1, 0.2, 0.3], 0.4))
    assert_run_alike(SimpleNamespace(path="b"), logits)
    assert stated("b")["timm:test_resnet"] == (
        "scaled to 48×48 (--image-size); normalised with mean (0.1, 0.2, 0.3) and std 0.4 "
        "(--mean and --std)"
    )
    assert cli("verify b").status == 0


def test_files_are_framed_as_torchvision_resizes_and_crops_them():
    network = SMALL["convnext_tiny"](num_classes=2).eval()
    nn.init.normal_(network.classifier[2].weight)
    torch.save(network.state_dict(), "best.pt")
    for label, picture in enumerate(PICTURES[:2]):
        Path(f"photos/{label}").mkdir(parents=True)
        picture.save(f"photos/{label}/a.png", compress_level=0)
    options = {"weights": "best.pt", "attacks": "none", "image_size": 40}
    results = measure("torchvision:convnext_tiny", "photos", **options)
    framed = [functional.center_crop(functional.resize(each, 40), 40) for each in PICTURES[:2]]
    images = torch.stack([*map(functional.to_tensor, framed)])
    assert_run_alike(results, network(functional.normalize(images, *IMAGENET)))
    assert "shorter side resized to 40, bilinear, centre 40×40" in str(stated(results.path))


def test_a_timm_folder_by_any_path_and_from_a_config_file(cli, monkeypatch):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    Path("project").mkdir()
    save_for_hf(network, "project/saved", {"label_names": ["c", "a", "b"]})
    results = measure("project/saved/", DATA, attacks="none", image_size=32)
    assert_run_alike(results, network(IMAGES * 2 - 1))
    entry = json.loads(Path(results.path, "run.json").read_text())["entries"][0]
    assert (entry["model"], entry["class_names"]) == ("saved", ["c", "a", "b"])

    np.savez("project/d.npz", x_test=DATA[0], y_test=DATA[1])
    Path("project/c.toml").write_text('models = "./saved"\ndataset = "d.npz"\nimage_size = 32')
    run = "evaluate --config project/c.toml --attacks fgsm --eps 0.1 --save-adversarial --out r"
    assert cli(run).status == 0
    monkeypatch.chdir("r")
    assert cli("verify .").status == 0

    os.rename("../project/saved", "test_resnet")  # noqa: PTH104
    cli("check --models timm:test_resnet --dataset ../project/d.npz").refused("timm:./test_resnet")


def test_a_transformers_folder_without_its_processor_gets_a_stated_guess():
    config = transformers.ViTConfig(image_size=32, num_labels=3, initializer_range=0.5, **TINY_VIT)
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained("saved")
    results = measure("saved", DATA, attacks="none")
    assert_run_alike(results, network(functional.normalize(IMAGES, *IMAGENET)).logits)
    assert stated(results.path)["saved"].endswith("(0.229, 0.224, 0.225) (assumed)")
    results = measure("hf:./saved", DATA, attacks="none", mean=0.5, std=0.5)
    assert results.clean["model"].item() == "hf:./saved"  # Stored runs use this name.
    assert_run_alike(results, network(IMAGES * 2 - 1).logits)


def test_a_transformers_architecture_takes_a_new_head_and_its_files_are_its_identity():
    network, _ = save_hugging_face("ViT", size=SQUARE)
    network.classifier = nn.Linear(8, 3)
    adapter = loaded("hf:saved", network.state_dict())
    torch.testing.assert_close(adapter(IMAGES).logits, network(IMAGES * 2 - 1).logits)

    def code():
        return build_adapter(named_source("hf:saved", offline=True), adapter.dataset, 0)[1]

    before = code()
    Path("saved/optimizer.pt").write_text("beside the model")
    assert code() == before
    edit_config(hidden_act="relu")
    assert code() != before


@pytest.mark.parametrize(
    ("kind", "options"), [("ViT", {}), ("Dinov2", {"use_swiglu_ffn": True, "mlp_ratio": 2})]
)
def test_weights_under_the_names_that_save_pretrained_gives(kind, options):
    config = getattr(transformers, f"{kind}Config")(
        image_size=32, num_labels=3, initializer_range=0.5, **TINY_VIT, **options
    )
    network = transformers.AutoModelForImageClassification.from_config(config)
    save_hugging_face("ViT", network, size=SQUARE)
    saved = safetensors.torch.load_file("saved/model.safetensors")
    for state in (saved, {"state_dict": {f"model.{k}": v for k, v in saved.items()}}):
        logits = loaded("hf:saved", state)(IMAGES).logits
        torch.testing.assert_close(logits, network(IMAGES * 2 - 1).logits)


def test_a_checkpoints_names_and_input_overrule_the_architectures():
    options = {"img_size": 64, "embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
    name = "swin_tiny_patch4_window7_224"
    real = timm.create_model
    network = real(name, num_classes=3, **options)
    del options["img_size"]
    beside = {"class_to_idx": {"b": 1, "c": 0, "a": 2}, "mean": 0.2, "std": 0.3, "img_size": 64}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda *a, **k: real(*a, **options | k))
        adapter = loaded(f"timm:{name}", {"model": network.state_dict(), **beside})
    assert (adapter.class_names, adapter.framing.size) == (("c", "b", "a"), (64, 64))
    assert_alike(adapter, network, (0.2, 0.3), torch.rand(2, 3, 64, 64))


def edit_config(**entries):
    file = Path("saved/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def test_a_folder_with_more_layers_than_its_config_is_refused():
    config = transformers.ViTConfig(image_size=32, **TINY_VIT | {"num_hidden_layers": 2})
    transformers.ViTForImageClassification(config).save_pretrained("saved")
    edit_config(num_hidden_layers=1)
    with pytest.raises(harness.InputError, match="weights for more layers"):
        measure("saved", DATA, attacks="none")


def test_a_bare_mean_must_not_pass_a_folder_by():
    network = timm.create_model("test_resnet", num_classes=3).eval()
    save_for_hf(network, "saved")
    torch.save(network.state_dict(), "best.pt")
    with pytest.raises(harness.InputError, match="whether it is for the folder saved too"):
        measure(["timm:test_resnet", "saved"], DATA, weights="best.pt", mean=0.4)


def test_a_processor_that_does_not_rescale_gets_a_trial(cli):
    save_hugging_face("ViT", size=SQUARE, do_rescale=False)
    np.savez("d.npz", x_test=DATA[0], y_test=DATA[1] % 2)
    said = "".join(cli("evaluate --models saved --dataset d.npz --attacks none --out r")[1:])
    assert "usual values for its normalisation" in " ".join(said.split())


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("kind", ["module", "kernel", "pickle", "timm-pickle", "foreign"])
def test_no_code_is_run_from_a_folder(cli, kind):
    if kind == "timm-pickle":
        save_for_hf(timm.create_model("test_resnet"), "saved")
    else:
        save_hugging_face("ViT", size=SQUARE)
    if kind == "module":
        Path("saved/own.py").write_text("open('ran', 'w')")
        edit_config(model_type="own", auto_map={"AutoConfig": "own.Config"})
    elif kind == "kernel":
        edit_config(_attn_implementation_internal="someone/kernel")
    elif kind == "foreign":
        Path("saved/config.json").write_text("{}")
    else:
        Path("saved/model.safetensors").unlink(missing_ok=True)
        torch.save({"weight": Payload()}, "saved/pytorch_model.bin")
    cause = {"module": "its own code", "kernel": "a kernel", "foreign": "is neither"}
    cli("check --models saved --dataset digits").refused(cause.get(kind, "Cannot load"))
    assert not Path("ran").exists()
