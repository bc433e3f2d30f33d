"""What a release stored must open, whole, in every later one. Never regenerate tests/formats."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import harness
from harness.config.files import read_config
from harness.data.splits import ArraySplit
from harness.loading.checkpoints.hardened import read_hardening
from harness.training import cache
from harness.training.loop import TrainingJob
from tests.support import KNOWN_COUNTS, ROOT, json_counts, record_files, results_json, write_known

FORMATS = ROOT / "tests/formats"
TABLES = ("clean", "robustness", "detection", "classes")


@pytest.fixture(autouse=True)
def _blank_figures(monkeypatch):
    """Build every figure but do not render it, which would take most of the time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def copy_run(format_number):
    return shutil.copytree(FORMATS / f"run-{format_number}", Path("run"))


def report_again(cli, format_number, *more_tables):
    """Check that a stored run gives every value that it gave, and return its new results."""
    run = copy_run(format_number)
    stored = results_json(run)
    assert cli("report run").status == 0
    fresh = results_json(run)
    for table in (*TABLES, *more_tables):
        for old, new in zip(stored[table], fresh[table], strict=True):
            assert old.pop("signals", {}) == pytest.approx(new.get("signals", {}))
            if format_number == 1:  # Its confidence intervals for an AUC were too narrow.
                old = {key: old[key] for key in old if not re.fullmatch("auc.*_(low|high)", key)}
            assert old == pytest.approx({key: new[key] for key in old})
    assert cli("gate run --attack worst-case --baseline run").status == 0
    return fresh


def test_a_format_1_run_gives_every_value_that_it_gave(cli):
    report_again(cli, 1, "radii")
    assert json_counts("run") == KNOWN_COUNTS
    assert "gallery" in Path("run/report.md").read_text()
    assert cli("verify run --plugin", FORMATS / "known.py").status == 0
    assert read_config(Path("run/config.toml"))["eps"][1] == 8 / 255


def test_a_failed_surrogate_in_format_1_leaves_no_worst_case():
    file = copy_run(1) / "run.json"
    manifest = json.loads(file.read_text())
    dataset = manifest["datasets"][0]["name"]
    manifest["failures"] = [{"model": "cnn", "dataset": dataset, "attack": "", "message": "Oops."}]
    file.write_text(json.dumps(manifest))
    results = harness.load("run")
    assert "worst-case" not in set(results.robustness["attack"])
    assert "known had no transfer attack: Oops." in " ".join(results.findings["message"])


def test_resuming_a_format_1_run_attacks_again_once_and_loses_nothing(cli, without_figures):
    run = copy_run(1)
    before = {file.name: file.read_bytes() for file in (run / "records").iterdir()}
    write_known()
    command = "evaluate --config run/config.toml --out run --plugin known.py --dataset known.npz"
    assert cli(command).status == 0
    assert json_counts(run) == KNOWN_COUNTS
    assert before == {file.name: file.read_bytes() for file in run.glob("superseded/records/*")}
    files = record_files(run)
    assert cli(command).status == 0
    assert record_files(run) == files


def test_a_format_2_run_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 2, "cost")
    assert json_counts("run") == json_counts("run", "square") == KNOWN_COUNTS
    assert {row["attack"] for row in fresh["robustness"] if row["cumulative"]} == {"square"}
    assert cli("verify run --plugin", FORMATS / "known.py").status == 0


@pytest.mark.slow
def test_a_format_3_run_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 3, "cost", "saved")
    threats = {row["threat"] for row in fresh["robustness"]}
    assert threats == {"linf", "rotation", "contrast", "union"}
    assert fresh["models"][0]["preprocessing"] == "not recorded"
    assert cli("verify run --plugin", FORMATS / "known.py").status == 0


def test_a_format_4_run_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 4, "cost")
    assert [model["offers"] for model in fresh["models"]] == ["gradients", "labels"]
    assert "few-queries" in {row["code"] for row in fresh["findings"]}


@pytest.mark.slow
def test_a_format_5_run_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 5, "cost", "certified", "ranking")
    assert {row["method"] for row in fresh["certified"]} == {"linear", "solver", "smoothing"}
    assert "mixed-integer programming" in Path("run/report.md").read_text()
    assert {row["seed"] for row in fresh["clean"] if row["model"] == "taught"} == {0, 1}


def test_a_format_6_run_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 6, "cost", "audit")
    assert [row["audited"] for row in fresh["audit"]] == [6, 4]


def test_a_format_7_run_of_a_detector_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 7, "cost", "audit")
    assert fresh["clean"][0]["n"] > fresh["clean"][0]["images"] == 16
    assert "Attacked: finds" in Path("run/report.html").read_text()


def test_a_format_8_run_with_a_shared_audit_gives_every_value_that_it_gave(cli):
    fresh = report_again(cli, 8, "cost", "audit")
    assert [(row["audited"], row["full"]) for row in fresh["audit"]] == [(2, 6), (4, 4)]


def test_a_later_format_is_refused(cli):
    run = copy_run(1)
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    cli("report run").refused("Upgrade")


def test_format_1_weights_are_found_under_the_same_name_and_load(monkeypatch):
    """The file is built here from the format's description, so no weights are committed."""
    import safetensors.torch

    monkeypatch.setenv("HARNESS_CACHE", ".")
    model = harness.ModelAdapter(harness.DatasetInfo("tiny", (1, 1, 1), 2, (0.5,), (0.5,)))
    model.layer = torch.nn.Linear(1, 2, bias=False)
    split = ArraySplit(np.zeros((2, 1, 1, 1), np.uint8), np.array([0, 1]), 255)
    path = cache.weights_path(
        "net", "built-in", model, TrainingJob(harness.Recipe(epochs=3), split, 0)
    )
    assert path.name == "net-tiny-6ffa0c1e4190a0aa.safetensors"
    metadata = {"format": "1", "history": '[{"epoch": 1}]', "checksum": "91b5bb618ca34faa"}
    safetensors.torch.save_file({"layer.weight": torch.tensor([[1.0], [2.0]])}, path, metadata)
    assert cache.load(model, path) == [{"epoch": 1}]
    assert model.layer.weight.tolist() == [[1], [2]]


def test_hardened_weights_of_format_1_open_and_a_later_format_is_refused():
    def write(record):
        save_file({}, "hardened.safetensors", {"advharness_hardening": json.dumps(record)})
        return Path("hardened.safetensors")

    record = json.loads((FORMATS / "hardening-1.json").read_text())
    assert json.loads(read_hardening(write(record)).as_json()) == record
    with pytest.raises(harness.InputError, match="Upgrade advharness"):
        read_hardening(write(record | {"format": 2}))
