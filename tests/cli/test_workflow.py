"""Tests of the commands compare, gate and verify."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import harness
from harness.core.registry import MODELS
from harness.core.storage import file_digest
from harness.protocol.presets import Stage
from tests.support import (
    KNOWN_PLUGIN,
    KNOWN_RUN,
    Wrapped,
    all_records,
    digits,
    linear_model,
    measure,
    write_known,
)

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.fixture
def runs():
    worse = Wrapped(linear_model(), lambda net, x: net(x) + 3 * torch.eye(10)[8])
    for out, model in (("good", linear_model()), ("worse", worse)):
        measure(model, digits()["test"], attacks="fgsm", eps="8/255", out=out)


@pytest.mark.slow
@pytest.mark.usefixtures("runs")
def test_compare_pairs_the_images(cli):
    assert cli("compare good worse --csv gaps.csv").status == 0
    row = pd.read_csv("gaps.csv").set_index("attack").loc["fgsm"]
    good, worse = (
        all_records(run).query("attack == 'fgsm'").eval("label == prediction")
        for run in ("good", "worse")
    )
    lost, gained = int((good & ~worse).sum()), int((~good & worse).sum())
    assert (row["only_first"], row["only_second"]) == (lost, gained)
    assert row["low"] < row["difference"] == pytest.approx((gained - lost) / 500)
    assert row["p"] == pytest.approx(binomtest(gained, gained + lost).pvalue)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"norm": "l2"}, "threats differ"),
        ({"eps": 0.2}, "budgets differ"),
        ({"attacks": "pgd"}, "attacks differ"),
        ({"samples": 40}, "numbers of images"),
        ({"seed": 1}, "different images"),
        ({"split": "train"}, "data differ"),
    ],
)
def test_runs_that_differ_are_refused_with_the_difference(cli, change, words):
    for out, options in (("a", {}), ("b", change)):
        options = {"attacks": "fgsm", "eps": 0.1, "samples": 50} | options
        measure(linear_model(), digits()[options.pop("split", "test")], out=out, **options)
    cli("compare a b").refused(words)
    cli("gate b --baseline a").refused(words)


def test_runs_that_read_the_files_at_other_sizes_are_told_so_and_the_fix_works(cli):
    for name in ("black", "white"):
        Path("photos", name).mkdir(parents=True)
        Image.new("L", (8, 8), name).save(f"photos/{name}/1.png")
    model = Wrapped(None, lambda _, images: 10 * (images.mean((1, 2, 3)) - 0.5))
    for out, size in {"a": 4, "b": 6, "c": "m=4", "d": "m=6"}.items():
        measure(model, "photos", attacks="none", image_size=size, resize="stretch", out=out)
    for line in ("compare a b", "gate b --baseline a"):
        cli(line).refused("--image-size (4 against 6)", "--image-size NAME=N")
    assert cli("compare c d").status == 0


@pytest.mark.slow
def test_a_baseline_from_before_the_preset_gained_an_attack_still_serves(cli, monkeypatch):
    options = {"preset": "standard", "norm": "l2", "eps": 0.5, "samples": 100}
    preset = "harness.protocol.attack_choice.preset_stages"
    monkeypatch.setattr(preset, lambda *_: [Stage(("apgd", "fgsm"))])
    measure(linear_model(), digits()["test"], out="new", **options)
    monkeypatch.setattr("harness.runtime.environment.__version__", "0.1.0")
    for out, attack in (("old", "apgd"), ("weak", "noise")):
        monkeypatch.setattr(preset, lambda *_, only=attack: [Stage((only,))])
        measure(linear_model(), digits()["test"], out=out, **options)
    assert cli("gate new --baseline old").status == 0
    failed = cli("gate new --baseline weak")
    assert failed.status == 1
    for outcome in (failed, cli("compare old new")):
        assert "from advharness 0.1.0 and" in outcome.out


@pytest.mark.slow
@pytest.mark.usefixtures("runs")
def test_gate_fails_on_a_significant_drop_only(cli):
    assert cli("gate good --attack fgsm --baseline worse").status == 0
    assert cli("gate good --attack fgsm --baseline good").status == 0
    assert cli("gate worse --attack fgsm --baseline good --junit out/gate.xml").status == 1
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--min-clean 80% --min-accuracy 8/255=0.7 0.1=0.4 --fail-on masking", 0),
        ("--min-clean 0.81", 1),
        ("--min-accuracy 0.5", 1),
        ("--min-accuracy 0.3=0", 1),
        ("--min-accuracy 0 --attack apgd", 1),
        ("--min-clean 0 --models absent", 1),
        ("--min-clean 80", 2),
        ("", 2),
    ],
)
def test_gate_minimums_and_missing_results(cli, options, status):
    write_known()
    cli(f"{KNOWN_RUN} --attacks pgd --eps 8/255 0.1 --out run")
    assert cli(f"gate run {options}").status == status


@pytest.mark.slow
def test_a_masking_finding_can_fail_the_gate(cli):
    write_known()
    Path("known.py").write_text(KNOWN_PLUGIN.replace("images.mean", "images.detach().mean"))
    cli(f"{KNOWN_RUN} --attacks pgd --eps 0.1 --out run")
    assert cli("gate run --min-clean 0.5").status == 0
    assert "no_grad, detach" in cli("gate run --min-clean 0.5 --fail-on masking").out


@pytest.fixture
def saved(cli):
    write_known()
    cli(f"{KNOWN_RUN} --eps 0.03 0.1 --attacks fgsm --out run")
    cli("verify run").refused("--save-adversarial")
    cli(f"{KNOWN_RUN} --eps 0.03 0.1 --attacks fgsm --out run --save-adversarial")
    (file,) = Path("run/adversarial").iterdir()
    return file, dict(np.load(file))


def test_verify_needs_the_model_but_not_the_data(cli, saved):
    arrays = saved[1]
    np.testing.assert_allclose(np.abs(arrays["images"][0] - arrays["clean"]), 0.03, atol=1e-7)
    Path("known.npz").unlink()
    shutil.move("run", "sent")
    assert cli("verify sent").status == 0
    torch.save({"offset": torch.tensor(0.5001)}, "other.pt")
    outcome = cli("verify sent --weights known=other.pt")
    assert (outcome.status, "weights are not" in outcome.out) == (1, True)
    MODELS.forget(MODELS.choose("known").entry.module)
    cli("verify sent").refused("error: sent was made with --plugin", "known.py")
    assert cli("verify sent --plugin known.py").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "mend_checksum", "words"),
    [
        (lambda a: a["images"] + 1e-7, False, "was changed"),
        (lambda a: a["clean"] + 1.01 * (a["images"] - a["clean"]), True, "over budget"),
        (lambda a: a["clean"] + 0 * a["images"], True, "another prediction"),
    ],
)
def test_verify_fails_on_a_changed_image(cli, saved, change, mend_checksum, words):
    file, arrays = saved
    np.savez_compressed(file, **arrays | {"images": change(arrays)})
    if mend_checksum:
        manifest = json.loads(Path("run/run.json").read_text())
        Path("run/run.json").write_text(
            json.dumps(manifest | {"adversarial": {file.stem: file_digest(file)}})
        )
    outcome = cli("verify run")
    assert (outcome.status, words in outcome.out) == (1, True)


def test_verify_finds_trained_weights_in_the_cache(cli):
    harness.evaluate(
        "cnn",
        "digits",
        epochs=1,
        samples=20,
        attacks="fgsm",
        eps=0.1,
        save_adversarial=True,
        out="run",
    )
    assert cli("verify run").status == 0
