"""The main job, with no network and no data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from harness.cli.main import main
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_EPS,
    KNOWN_RUN,
    ROOT,
    all_records,
    json_counts,
    measure,
    results_json,
    write_known,
)

pytestmark = pytest.mark.slow

MODELS = ["kcn", "capsnet", "kcn-gp", "cnn"]
EPOCHS = 20
"""This is enough to learn the digits, and a quarter of what the recipes take."""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main") / "run"
    options = ["--preset", "paper", "--epochs", str(EPOCHS), "--out", str(folder)]
    assert main(["evaluate", "--models", *MODELS, *options]) == 0
    return folder


@pytest.mark.usefixtures("few_queries", "few_steps")
def test_the_verdict_is_of_the_strong_attacks_and_the_papers_tables_are_of_all_images(
    cli, monkeypatch, run
):
    monkeypatch.setattr("harness.loading.run_inputs.MAIN_JOB_SAMPLES", 4)
    outcome = cli(f"evaluate --models capsnet cnn --epochs {EPOCHS} --out main")
    assert outcome.status == 0
    assert "Worst-case accuracy on 4 images" in outcome.out
    results, paper = results_json("main"), results_json(run)
    worst = [row for row in results["robustness"] if row["attack"] == "worst-case"]
    assert {(row["n"], row["eps"]) for row in worst} == {(4, 0.3), (4, 0.4), (4, 0.5)}
    assert {row["eps"] for row in results["ranking"]} == {0.3, 0.4, 0.5}
    for table, attack in [("clean", None), ("robustness", "fgsm"), ("detection", "fgsm-transfer")]:
        ours, alone = (
            [r for r in each[table] if r["model"] == "capsnet" and r.get("attack") == attack]
            for each in (results, paper)
        )
        assert alone
        assert [{key: row[key] for key in alone[0]} for row in ours] == alone
    for name in ("clean-images-digits.csv", "pooled-auc-digits.csv"):
        ours, alone = (
            pd.read_csv(Path(each, "tables", name)).query("Model == 'capsnet'")
            for each in ("main", run)
        )
        assert ours.to_numpy().tolist() == alone[ours.columns].to_numpy().tolist() != []
    # FGSM flatters a detector, so the strong attacks come first.
    detection = Path("main/report.md").read_text().partition("## Detection")[2]
    assert detection.index("| pgd") < detection.index("Under FGSM.")
    assert Path("main/figures/fgsm-accuracy-digits.pdf").exists()
    assert "of 4 images" in cli("gate main --min-accuracy 0.3=0").out
    assert "preset" not in Path("main/config.toml").read_text()  # So it repeats both parts.


def test_known_answers_through_the_command_line_and_the_same_report_again_without_torch(cli):
    write_known()
    attacks = ["fgsm", "pgd", "apgd", "square", "min-norm", "finite-difference"]
    outcome = cli(f"{KNOWN_RUN} --eps {KNOWN_EPS} --out run --attacks", *attacks)
    assert outcome.status == 0
    assert outcome.out.endswith(f"Report: {Path('run/report.html')}\n")
    for attack in [*attacks, "worst-case"]:
        assert json_counts("run", attack) == KNOWN_COUNTS
    row = results_json("run")["robustness"][3]
    assert (row["low"], row["high"]) == pytest.approx((0.168, 0.687), abs=1e-3)

    files = [Path("run", name) for name in ("results.json", "report.md", "report.html")]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    code = "import sys; from harness.cli.main import main; main(['report', 'run'])\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert [file.read_bytes() for file in files] == before


def test_every_model_learns_digits_and_the_report_says_why_digits(run):
    assert [row["accuracy"] > 0.95 for row in results_json(run)["clean"]] == [True] * 4
    for name in ("report.html", "report.md"):
        assert (
            "MNIST could not be had" in (run / name).read_text().partition("Worst-case accuracy")[0]
        )


def combined_signal(records):
    """Return KCN's largest signal, with each scaled to a clean median of 0 and a threshold of 1."""
    signals = records[["signal_l2", "signal_entropy"]].astype(float)
    calibration = signals[(records["model"] == "kcn") & (records["attack"] == "calibration")]
    return (
        (signals - calibration.median()) / (np.sort(calibration, 0)[123] - calibration.median())
    ).max(axis=1)


def test_the_headline_detection_figures_can_be_recomputed_from_the_records(run):
    records = all_records(run)
    records["signal_combined"] = combined_signal(records)
    headlines = [row for row in results_json(run)["detection"] if row["attack"] == "worst-case"]
    assert {(row["model"], row["signal"]) for row in headlines} >= {("kcn", "combined")}
    for row in (row for row in headlines if row["eps"] in (0, 0.3, 1)):
        model, column = records[records["model"] == row["model"]], f"signal_{row['signal']}"
        threshold = sorted(model[column][model["attack"] == "calibration"])[123]
        rows = model[(model["attack"] != "calibration") & (model["eps"] <= row["eps"])]
        won = (rows["label"] != rows["prediction"]) & (rows[column] <= threshold)
        assert row["wrong_and_unflagged"] == won.groupby(rows["index"]).any().mean()


def test_every_result_can_be_recomputed_from_the_records(run):
    records, results = all_records(run), results_json(run)
    records["ok"] = records["label"] == records["prediction"]
    records["signal_combined"] = combined_signal(records)
    groups = dict(iter(records.groupby(["model", "attack"])))
    for row in results["clean"]:
        clean = groups[row["model"], "clean"]
        assert (row["n"], row["correct"]) == (len(clean), clean["ok"].sum())
        assert row["signals"] == pytest.approx(
            {s: clean[f"signal_{s}"].mean() for s in row["signals"]}, rel=1e-5
        )
    for row in results["robustness"]:
        if row["attack"] == "worst-case":
            rows = pd.concat(groups[row["model"], a] for a in ("clean", "fgsm", "fgsm-transfer"))
            ok = rows[rows["eps"] <= row["eps"]].groupby("index")["ok"].all()
        else:
            rows = groups[row["model"], row["attack"]]
            ok = rows["ok"][rows["eps"] == row["eps"]]
        assert (row["n"], row["correct"], row["accuracy"]) == (500, ok.sum(), ok.mean())
    for row in results["detection"]:
        if row["attack"] == "worst-case" or row["eps"] not in (None, 0.1, 0.3):
            continue
        column, rows = f"signal_{row['signal']}", groups[row["model"], row["attack"]]
        rows = rows[rows["eps"] == row["eps"]] if row["eps"] else rows[rows["eps"] > 0]
        clean, calibration = (groups[row["model"], name] for name in ("clean", "calibration"))
        successful = rows[~rows["ok"] & rows["index"].isin(clean["index"][clean["ok"]])]
        for name, part in (("auc", rows), ("auc_successful", successful)):
            truth = [0] * len(clean) + [1] * len(part)
            expected = roc_auc_score(truth, [*clean[column], *part[column]]) if len(part) else None
            assert row[name] == pytest.approx(expected)
        assert set(calibration["split"]) == {"train"}
        assert (
            row["threshold"] == sorted(calibration[column])[123]
        )  # It is the ⌈0.95 × 130⌉-th of 129.
        flagged = rows[column] > row["threshold"]
        assert row["false_alarm_rate"] == (clean[column] > row["threshold"]).mean()
        assert row["detection_rate"] == flagged.mean()
        assert row["wrong_and_unflagged"] == (~flagged & ~rows["ok"]).mean()


def test_tables_one_and_two_show_those_results(run):
    records, markdown = all_records(run).query("model == 'kcn'"), (run / "report.md").read_text()
    clean = records.query("attack == 'clean'")
    test = binomtest(int((clean["label"] == clean["prediction"]).sum()), 500)
    low, high = test.proportion_ci(method="wilson")
    cells = [f"{test.statistic:.2%} ({100 * low:.2f}–{100 * high:.2f})"]
    cells += [f"{clean[f'signal_{signal}'].mean():.3g}" for signal in ("entropy", "l2")]
    assert (
        pd.read_csv(run / "tables/clean-images-digits.csv", dtype=str).iloc[0, 1:4].tolist()
        == cells
    )
    row = pd.read_csv(run / "tables/pooled-auc-digits.csv").query(
        "Model == 'kcn' and Signal == 'l2'"
    )
    for attack, side in (("fgsm", "White-box"), ("fgsm-transfer", "Black-box")):
        attacked = records[(records["attack"] == attack) & (records["eps"] > 0)]["signal_l2"]
        area = roc_auc_score([0] * 500 + [1] * len(attacked), [*clean["signal_l2"], *attacked])
        assert row[side].item().startswith(f"{area:.3f} (")
        assert row[side].item() in markdown
    links = re.findall(r"\]\((figures/.*?)\)", markdown)
    assert len(links) == 8
    assert all(
        (run / link).exists() and (run / link).with_suffix(".pdf").exists() for link in links
    )


@pytest.mark.usefixtures("run")
def test_batch_sizes_1_10_and_256_agree():
    options = {"samples": 11, "attacks": ["fgsm", "noise", "square:queries=12"], "eps": 0.1}
    options["epochs"] = EPOCHS
    one, *others = (
        all_records(measure(["kcn", "capsnet"], "digits", batch_size=size, **options).path)
        for size in (1, 10, 256)
    )
    for other in others:
        assert other["prediction"].tolist() == one["prediction"].tolist()
        np.testing.assert_allclose(other["signal_l2"], one["signal_l2"], rtol=0.01)


def test_a_small_run_loads_no_heavy_library_that_it_does_not_use():
    write_known()
    code = "import sys; from harness.cli.main import main; assert not main(sys.argv[1:]); "
    code += "import gc; assert gc.isenabled() and gc.get_freeze_count(); print(*sys.modules)"
    command = [sys.executable, "-c", code, *KNOWN_RUN.split(), "--out", "run"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    words = subprocess.check_output(command, env=environment, text=True).split()
    assert list(Path().glob("run/figures/*.pdf"))
    unused = {"art", "gpytorch", "joblib", "seaborn", "sklearn", "torchvision", "torch._dynamo"}
    unused |= {f"scipy.{part}" for part in ("optimize", "sparse", "special", "stats")}
    assert not unused & set(words)


def test_list_and_help_load_no_heavy_library():
    code = "import sys; from harness.cli.main import main; main(['list']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {"kcn", "apgd", "cifar10"} <= set(words)
    assert not {"torch", "numpy", "pandas", "pydantic", "rich"} & set(words)
