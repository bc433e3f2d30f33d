"""`--seeds`: several trainings of each model, on the same images."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import harness
from harness.analysis.results import select
from tests.support import digits, first, record_files, results_json

PLUGIN = """
import harness, torch
from tests.support import linear_model

@harness.register_model("net")
class Net(harness.ModelAdapter):
    def __init__(self, dataset, fails_at=None):
        super().__init__(dataset)
        if torch.initial_seed() == fails_at:
            raise RuntimeError("unlucky")
        self.layer = torch.nn.Linear(144, 10)

    def forward(self, images):
        return self.layer(images.flatten(1))

    def recipe(self):
        return harness.Recipe(epochs=2, learning_rate=0.05)

harness.register_model("fixed", lambda dataset: linear_model())
"""
RUN = "evaluate --plugin nets.py --attacks fgsm --eps 0.05 --dataset one.npz"


@pytest.fixture(autouse=True)
def _files():
    Path("nets.py").write_text(PLUGIN)
    (x, y), (x_train, y_train) = first(digits()["test"], 100), digits()["train"]
    for name, power in (("one", 1), ("two", 2)):
        np.savez(name, x_test=x**power, y_test=y, x_train=x_train**power, y_train=y_train)


def worst(results):
    return select(results.robustness, attack="worst-case")


@pytest.mark.slow
def test_rows_gain_a_seed_and_tables_give_the_mean_and_spread(cli):
    outcome = cli(f"{RUN} --models net fixed --seeds 3 --seed 4 --save-adversarial --out run")
    assert outcome.status == 0
    results = harness.load("run")
    rows = worst(results)
    assert rows[["model", "seed"]].to_numpy().tolist() == [
        ["net", 4],
        ["net", 5],
        ["net", 6],
        ["fixed", 4],
    ]
    assert {row["seed"] for row in results_json("run")["clean"]} == {4, 5, 6}
    assert set(results.images["seed"]) == {4, 5, 6}
    accuracies = rows["accuracy"][:3]
    assert accuracies.nunique() > 1
    cell = f"{accuracies.mean():.1%} ± {100 * accuracies.std():.1f}"
    assert cell in outcome.out
    assert pd.read_csv("run/tables/by-attack-one.csv")["Worst case"][0] == cell
    assert select(results.ranking, model="net")["standing"].item() == pytest.approx(
        accuracies.mean()
    )
    assert "fixed is trained already" in outcome.out
    assert "With 100 images, that gap" in outcome.out  # It must not claim three seeds for both.
    assert "each of the seeds 4, 5 and 6" in " ".join(Path("run/methods.tex").read_text().split())
    assert cli("verify run").out.count("recorded predictions") == 4
    assert not np.array_equal(*(results.adversarial("net", seed=n).images for n in (4, 6)))

    for least, status in ((accuracies.min(), 0), (accuracies.min() + 0.005, 1)):
        checks = f"--attack worst-case --min-accuracy {least:.3f} --baseline run"
        assert cli(f"gate run --models net {checks}").status == status


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_seed_is_the_training_that_seed_gives_and_a_run_can_gain_some(cli):
    assert cli(f"{RUN} --models net --out run").status == 0
    files = record_files("run")
    assert cli(f"{RUN} two.npz --models net --seeds one=2 --out run").status == 0
    assert files.items() < record_files("run").items()
    assert cli(f"{RUN} --models net --seed 1 --out alone").status == 0
    models = results_json("run")["models"]
    assert [(m["dataset"], m["seed"]) for m in models] == [("one", 0), ("one", 1), ("two", 0)]
    assert models[1]["weights_hash"] == results_json("alone")["models"][0]["weights_hash"]
    cli(f"{RUN} two.npz --models net --out run").refused("2 seeds on one")


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_model_with_a_failed_seed_is_not_ranked(cli):
    outcome = cli(f"{RUN} --models net:fails_at=1 fixed --seeds 3 --out run")
    assert outcome.status == 1
    assert "net:fails_at=1 is not ranked, as one of its seeds failed" in outcome.out
    assert cli("gate run --models net:fails_at=1 --min-clean 0").status == 1


@pytest.mark.parametrize(
    ("seeds", "words"), [("0", "1 or more"), ("uno=2", "not in this run"), ("2 3", "two values")]
)
def test_bad_seeds_are_refused(cli, seeds, words):
    cli(f"{RUN} --models net --seeds {seeds}").refused("--seeds", words)
