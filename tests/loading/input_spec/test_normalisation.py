"""`--mean`, `--std` and a bare `--weights`, against models that do the same by hand."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.config.settings import Settings
from harness.data.loader import Loader
from harness.loading.building import build
from harness.loading.sources import named_source
from tests.support import (
    KNOWN_DATA,
    KNOWN_RUN,
    Wrapped,
    all_records,
    counts,
    digits,
    exactly_robust,
    first,
    json_counts,
    linear_model,
    measure,
    write_known,
)

pytestmark = pytest.mark.usefixtures("without_figures")
DATA = first(digits()["test"], 40)
GIVEN = "--mean 51/255 --std 0.25"
RUN = "--dataset d.npz --attacks apgd --eps 0.05"


def expecting_normalised(mean=0.2, std=0.25):
    """Return a model that computes on (x − mean) / std what `linear_model` does on x."""
    model = linear_model()
    model[1].bias.data += mean * model[1].weight.data.sum(1)
    model[1].weight.data *= std
    return model.eval()


def export(model, name="net.pt2", shape=(1, 12, 12)):
    torch.export.save(torch.export.export(model, (torch.zeros(8, *shape),)), name)


@functools.cache
def exported():
    export(expecting_normalised())
    return Path("net.pt2").read_bytes()


@pytest.fixture
def files():
    Path("net.pt2").write_bytes(exported())
    np.savez("d.npz", x_test=DATA[0], y_test=DATA[1])


def stated(folder):
    entries = json.loads(Path(folder, "run.json").read_text())["entries"]
    return {entry["model"]: entry["preprocessing"] for entry in entries}


@pytest.mark.slow
@pytest.mark.usefixtures("files")
def test_a_file_is_normalised_verified_and_resumed_only_as_it_was(cli):
    run = f"evaluate --models net.pt2 {RUN} --out r --save-adversarial"
    assert cli(f"{run} {GIVEN}").status == 0
    assert json_counts("r")[-1] == exactly_robust(linear_model(), *DATA, 0.05).sum() > 5
    assert stated("r") == {"net": "normalised with mean 0.2 and std 0.25 (--mean and --std)"}
    assert cli("verify r").status == 0
    assert cli("evaluate --config r/config.toml --out r").status == 0
    cli(run).refused("its --mean for net is 0.2")
    cli(f"{run} --mean 0.2 --std 0.3").refused("its --std for net is 0.25")

    before = json_counts("r")
    export(linear_model(), "plain.pt2")
    added = run.replace("net.pt2", "net.pt2 plain.pt2")
    outcome = cli(f"{added} --mean net=0.2 --std net=0.25")
    assert json_counts("r") == before * 2
    assert stated("r")["plain"] == "no normalisation outside the file"
    said = " ".join((outcome.out + outcome.err).split())
    assert "The preprocessing of plain had to be guessed" in said
    assert "The preprocessing of net had to be guessed" not in said


@pytest.mark.usefixtures("files")
def test_bare_values_are_for_the_files_and_leave_other_models_alone(cli):
    harness.register_model("plain", lambda _: linear_model())
    results = measure(["net.pt2", "plain"], DATA, attacks="none", mean=0.2, std=np.array([0.25]))
    right = exactly_robust(linear_model(), *DATA, 0).sum()
    assert results.clean["correct"].tolist() == [right, right]
    assert f"{right / 40:.1%} of 40" in cli(f"check --models net.pt2 --dataset d.npz {GIVEN}").out


def test_each_channel_has_its_own_value_and_arrays_are_scaled_for_a_file():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10)).eval()
    export(network, shape=(3, 16, 16))
    mean, std = torch.tensor([[0.1, 0.5, 0.9], [0.2, 0.3, 0.4]]).view(2, 3, 1, 1)
    results = measure("net.pt2", DATA, attacks="none", mean=mean, std={"net": std}, image_size=16)
    scaled = nn.functional.interpolate(torch.tensor(DATA[0]), size=16, mode="bilinear")
    expected = network((scaled - mean) / std).softmax(1).amax(1).detach()
    score = all_records(results.path).query("attack == 'clean'")["signal_max-softmax"]
    np.testing.assert_allclose(1 - score, expected, atol=1e-5)
    assert stated(results.path)["net"].startswith("scaled to 16×16 (--image-size); normalised")


def test_the_wrapper_shows_what_a_function_turns_out_to_offer():
    model = expecting_normalised()

    def labels(images):
        return model(torch.tensor(images)).argmax(1).numpy()

    results = measure({"f": labels}, DATA, attacks="none", mean=0.2, std=0.25)
    assert results.clean["correct"][0] == exactly_robust(linear_model(), *DATA, 0).sum()
    with pytest.raises(harness.InputError, match="only labels"):
        measure({"f": labels}, DATA, attacks="square", eps=0.1, mean=0.2, std=0.25)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_model_gets_its_float_model_inside_the_wrapper():
    model = torch.ao.quantization.quantize_dynamic(expecting_normalised())
    data = first(DATA, 6)
    results = measure(model, data, attacks="fgsm", eps=[0, 0.3], mean=0.2, std=0.25)
    assert counts(results) == [exactly_robust(linear_model(), *data, eps).sum() for eps in (0, 0.3)]
    assert stated(results.path)["m"].count("normalised") == 1


class Guarded(harness.ModelAdapter):
    class_names = tuple(map(str, range(10)))

    def __init__(self, dataset):
        super().__init__(dataset)
        self.network = expecting_normalised()

    def forward(self, images):
        return self.network(images)

    def fit_detector(self, batches):
        self.darkest = max(min(images.min() for images, _ in batches) for _ in range(2))

    def predict(self, images):
        return harness.Prediction(self(images), {"lift": images.mean((1, 2, 3)) - self.darkest})


def test_a_detector_is_fitted_and_asked_on_normalised_images():
    harness.register_model("guarded", Guarded)
    data = {"train": first(digits()["train"], 60), "test": DATA}
    results = measure("guarded", data, attacks="none", mean=0.2, std=0.25)
    lift = all_records(results.path).query("attack == 'clean'")["signal_lift"]
    np.testing.assert_allclose(lift, DATA[0].mean((1, 2, 3)) / 0.25, atol=1e-5)


def test_one_of_several_outputs_is_still_chosen():
    model = Wrapped(expecting_normalised(), lambda net, x: (-net(x), net(x)))
    results = measure(model, DATA, attacks="apgd", eps=0.05, logits=1, mean=0.2, std=0.25)
    assert counts(results)[-1] == exactly_robust(linear_model(), *DATA, 0.05).sum()


def test_a_built_in_model_states_the_datas_normalisation():
    data = Loader().load(DATA)
    built = build(named_source("cnn", offline=True), replace(data, train=data.test), Settings())
    mean, std = (round(float(value), 4) for value in (DATA[0].mean(), DATA[0].std()))
    words = f"scaled to 28×28; normalised with mean {mean} and std {std} (the data's)"
    assert built.adapter.model_traits.preprocessing == words


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (["0.1", "51/255", "0.3"], ("0.1,0.2,0.3",)),
        ("[0.1, 51 / 255, 0.3]", ("0.1,0.2,0.3",)),
        (["0.5", "a:k=1=0.1", "0.2", "0.3", "b=0"], ("0.5", "a:k=1=0.1,0.2,0.3", "b=0")),
        ({"a": torch.tensor([0.485])}, ("a=0.485",)),
    ],
)
def test_the_ways_to_write_values(given, read):
    assert Settings.read({"mean": given}).mean == read == Settings.read({"mean": read}).mean


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("net.pt2 --mean 123.7", "write 123.7/255"),
        ("net.pt2 --std 0", "above 0"),
        ("net.pt2 --std nan", "numbers from 0 to 1"),
        ("net.pt2 --mean 1/0", "numbers from 0 to 1"),
        ("net.pt2 --mean net=", "no value for net"),
        ("net.pt2 --mean 0.1 0.2", "2 values for net"),
        ("net.pt2 --mean 0.1 0.2 0.3", "have one channel"),
        ("net.pt2 --mean nett=0.1", "Did you mean 'net'"),
        ("cnn --mean 0.1", "normalises its images itself"),
        ("cnn kcn --mean 0.1", "--mean cnn=0.1"),
        ("cnn kcn net.pt2 --weights w.pt", "cnn, kcn. Write --weights NAME=w.pt"),
        ("cnn --weights epoch=3.ckpt", "no file epoch=3.ckpt"),
        ("cnn --weights w.pt", "w.pt is not a file"),
    ],
)
def test_bad_values_are_refused_with_the_fix(cli, options, message):
    cli(f"evaluate {RUN} --models {options}").refused(message)


def test_a_bare_checkpoint_serves_commands_config_files_and_python(cli):
    write_known()
    right = ((KNOWN_DATA[0].mean((1, 2, 3)) > 0.6) == KNOWN_DATA[1]).sum()
    torch.save({"offset": torch.tensor(0.6)}, "epoch=3.ckpt")
    run = f"{KNOWN_RUN} --attacks fgsm --eps 0 0.01 --save-adversarial"
    assert cli(f"{run} --weights epoch=3.ckpt --out r").status == 0
    assert json_counts("r")[0] == right != 8
    assert cli("verify r").status == 0

    Path("kept").mkdir()
    shutil.move("epoch=3.ckpt", "kept/best.pt")
    cli("verify r").refused("are missing")
    assert cli("verify r --weights kept/best.pt").status == 0
    Path("kept/c.toml").write_text('weights = "best.pt"')
    checked = cli(KNOWN_RUN.replace("evaluate", "check"), "--config", "kept/c.toml")
    assert f"{right / 10:.1%}" in checked.out

    export(linear_model(2)[:1].append(nn.Linear(4, 2)), shape=(1, 2, 2))
    options = {"plugin": "known.py", "attacks": "none", "weights": Path("kept/best.pt")}
    clean = measure(["net.pt2", "known"], KNOWN_DATA, **options).clean
    assert clean.query("model == 'known'")["correct"].item() == right
