"""Both reproductions in a tiny form, with digits in place of their data."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

from harness.papers.kcn_readings import scaled_entropies
from tests.support import all_records, digits, first, results_json

pytestmark = pytest.mark.slow


@pytest.fixture
def digits_as(monkeypatch):
    def write(name, training_images, test_images=20):
        monkeypatch.setenv("HARNESS_DATA", str(Path.cwd()))
        (x_train, y_train), (x_test, y_test) = (
            first(digits(28)["train"], training_images),
            first(digits(28)["test"], test_images),
        )
        np.savez(f"{name}.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)

    return write


@pytest.fixture
def without_rendering(monkeypatch):
    """Build the figures and write the tables, but skip the slow rendering to PNG and PDF."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def accuracy(folder, model):
    return (
        all_records(folder)
        .query(f"model == '{model}' and attack == 'clean'")
        .eval("label == prediction")
        .mean()
    )


def test_kcn(cli, digits_as):
    digits_as("mnist", 1297)
    outcome = cli("reproduce kcn --dataset mnist --seeds 2 --epochs 3 --out run")
    assert outcome.status == 0, outcome.err
    seeds = [100 * accuracy(f"run/mnist-seed{seed}", "kcn") for seed in (0, 1)]
    row = pd.read_csv("run/tables/table1.csv", dtype=str).query("Model == 'kcn'").iloc[0]
    assert row.tolist()[2:] == [
        "accuracy",
        f"{np.mean(seeds):.2f} ± {np.std(seeds, ddof=1):.2f}",
        "99.4",
        f"{np.mean(seeds) - 99.4:+.2f}",
    ]
    results = results_json("run")
    short = [cell for cell in results["table2"] if np.mean(cell["ours"]) < cell["published"] - 0.05]
    assert [reading["cell"] for reading in results["readings"]] == short != []
    assert (len(results["table2"]), len(results["claims"])) == (8, 5)
    assert len(list(Path("run/figures").glob("*.png"))) == 8
    assert results["command"].endswith("reproduce kcn --seeds 2 --dataset mnist --epochs 3")
    cli("reproduce fashion --dataset mnist").refused("does not use")
    cli("reproduce fashion --as-published").refused("KCN paper alone")

    del results["protocol"]  # A file without this key holds the tuned protocol.
    Path("run/results.json").write_text(json.dumps(results))
    cli("reproduce kcn --as-published --dataset mnist --out run").refused("tuned protocol")


@pytest.mark.usefixtures("few_queries", "few_steps")
def test_kcn_as_published(cli, digits_as, without_rendering):
    digits_as("mnist", 1297)
    command = "reproduce kcn --as-published --dataset mnist --epochs 12 --samples 4 --out run"
    listed = cli(f"{command} --dry-run").out
    assert not Path("run").exists()
    assert listed.count("kcn-gp:recipe=paper") == 1  # Three runs share its weights.
    outcome = cli(command)
    assert outcome.status == 0, outcome.err
    results = results_json("run")
    assert set(re.findall(r"mnist-seed\S+", listed)) == {n for n in results["runs"] if "seed" in n}
    assert results["protocol"] == "as-published"

    def records(run, model, attack):
        chosen = f"model == '{model}' and attack == '{attack}' and (eps > 0 or attack == 'clean')"
        return all_records(f"run/{run}").query(chosen)

    def robust_accuracy(*where, eps=slice(None)):
        return records(*where).set_index("eps").loc[eps].eval("label == prediction").mean()

    training = "fgsm:loss=training"
    attacks = {"fgsm": training, "fgsm-transfer": "fgsm-transfer"}
    for cell in results["table2"]:
        clean, attacked = (
            records("mnist-seed0", f"{cell['model']}:recipe=paper", attack)[
                f"signal_{cell['measure']}"
            ]
            for attack in ("clean", attacks[cell["attack"]])
        )
        area = roc_auc_score([0] * len(clean) + [1] * len(attacked), [*clean, *attacked])
        assert cell["ours"] == pytest.approx([area])

    as_published = ("mnist-seed0", "kcn:recipe=paper", training)
    cross_entropy = ("mnist-seed0-cross-entropy", "kcn:recipe=paper", "fgsm")
    expected = {
        "Nothing": robust_accuracy(*as_published),
        "The attack's loss": robust_accuracy(*cross_entropy),
        "The decoder": robust_accuracy("mnist-seed0", "kcn-gp:recipe=paper", training),
        "The GP": robust_accuracy("mnist-seed0", "capsnet:recipe=paper", training),
        "The decoder's weight": robust_accuracy(
            "mnist-seed0-mean-error", "kcn:error=mean,recipe=paper", training
        ),
        "The recipe": robust_accuracy("mnist-seed0-tuned-recipe", "kcn", training),
    }
    assert {row["changed"]: row["accuracy"][0] for row in results["ablation"]} == pytest.approx(
        expected
    )
    effects = [accuracy - expected["Nothing"] for accuracy in expected.values()]
    assert [row["effect"][0] for row in results["ablation"]] == pytest.approx(effects)

    assert cli("report run/mnist-seed0").status == 0
    table = pd.read_csv("run/mnist-seed0/tables/paper-table2.csv", index_col=0)
    area = results["table2"][2]["ours"][0]
    assert table.loc["KCN, paper's recipe (l2)", "MNIST white-box"] == f"{area:.4f} [0.9072]"

    strong = all_records("run/mnist-seed0-standard").query("model == 'kcn:recipe=paper'")
    strong = strong.query("attack != 'calibration'").eval("right = label == prediction")
    row = results["sound"][0]
    assert [row["published"], *row["as_published"], *row["cross_entropy"], *row["standard"]] == [
        0.8,
        robust_accuracy(*as_published, eps=0.3),
        robust_accuracy(*cross_entropy, eps=0.3),
        strong.groupby("index")["right"].all().mean(),
    ]


def test_one_scale_gives_the_clean_images_a_published_mean_entropy():
    sweep = torch.randn(3, 50, 10, generator=torch.Generator().manual_seed(0))
    expected = entropy(softmax(10 * sweep.double().numpy(), axis=2), axis=2)
    found = scaled_entropies([*sweep], expected[0].mean())
    assert torch.stack(found).numpy() == pytest.approx(expected)


def test_a_reading_of_the_papers_loss_needs_its_recipe(cli):
    cli("train --models kcn:error=mean --dataset digits").refused("recipe=paper")


def test_fashion(cli, digits_as):
    digits_as("fashion-mnist", 450, test_images=10)  # The probe is slow on full-size networks.
    outcome = cli("reproduce fashion --epochs 3 --out run")
    assert outcome.status == 0, outcome.err
    for cell, published in zip(results_json("run")["table1"], (0.897, 0.927, 0.876), strict=True):
        assert (cell["ours"], cell["published"]) == (
            [accuracy("run/fashion-mnist-seed0", cell["model"])],
            published,
        )
    assert {file.stem for file in Path("run/figures").iterdir()} == {
        "dimensions",
        "reconstructions",
        "training",
        "confusion",
    }


def test_a_missing_data_set_is_refused_before_any_training(cli, digits_as):
    digits_as("mnist", 100)
    cli("reproduce kcn").refused("svhn")
    assert not Path("runs").exists()


def test_a_run_on_the_papers_models_shows_its_tables_beside_ours(cli, digits_as, without_rendering):
    digits_as("mnist", 1297)
    command = "evaluate --models kcn cnn --epochs 3 --attacks fgsm:loss=training fgsm-transfer"
    assert cli(f"{command} --dataset mnist --out run").status == 0
    (row,) = pd.read_csv("run/tables/paper-table1.csv").to_dict("records")
    assert row["MNIST accuracy"] == f"{100 * accuracy('run', 'kcn'):.2f} [99.4]"
    assert row["MNIST mean l2"].endswith("[0.339]")

    table = pd.read_csv("run/tables/paper-table2.csv", index_col=0)
    assert list(table.index) == ["KCN (l2)", "KCN (entropy)"]
    records = all_records("run").query("model == 'kcn'")
    clean = records.query("attack == 'clean'")["signal_l2"]
    attacked = records.query("attack == 'fgsm:loss=training' and eps > 0")["signal_l2"]
    area = roc_auc_score([0] * len(clean) + [1] * len(attacked), [*clean, *attacked])
    assert table.loc["KCN (l2)", "MNIST white-box"] == f"{area:.4f} [0.9072]"
    assert table.loc["KCN (entropy)", "MNIST black-box"].endswith("[0.7134]")

    assert cli(f"{command} --dataset mnist --eps 0.1 --out other-budgets").status == 0
    assert [p.name for p in Path("other-budgets").glob("tables/paper*.csv")] == ["paper-table1.csv"]
    assert cli(f"{command} --dataset ./mnist.npz --out own-data").status == 0
    assert not list(Path("own-data").glob("tables/paper*"))


def test_seeds_for_a_data_set_that_is_left_out_are_refused(cli):
    outcome = cli("reproduce kcn --dataset mnist --seeds svhn=3 --dry-run")
    assert outcome.status == 2
    assert "--seeds names svhn" in outcome.err
