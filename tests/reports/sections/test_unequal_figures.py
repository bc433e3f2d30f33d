"""Figures that come from attackers of unequal strength, or from different numbers of images."""

import numpy as np
import pytest
import torch

import harness
from harness.analysis.comparison import compare
from harness.analysis.results import select
from harness.records.folder import RunFolder
from harness.reports.run_report import dataset_views, summary
from harness.reports.sections import model_tables, tables
from tests.support import digits, first, linear_model, measure

DATA = first(digits()["test"], 20)
NET = linear_model().requires_grad_(False)


def scores(batch):
    return NET(torch.as_tensor(batch)).numpy()


def labels(batch):
    return scores(batch).argmax(1)


def ranked(results, **place):
    return set(select(results.ranking, **place).dropna(subset="rank")["model"])


def compared(*runs):
    table, caveats = compare([RunFolder(str(run.path)) for run in runs])
    return set(table["attack"]), " ".join(caveats)


def test_a_capped_black_box_is_not_ranked_beside_its_own_weights():
    run = {"attacks": ["pgd", "grid"], "threats": ["linf:0.15", "translation:1"]}
    results = measure({"open": NET, "closed": labels}, DATA, max_queries=2500, **run)
    robust = select(results.robustness, attack="worst-case", threat="linf")["correct"].tolist()
    assert robust[0] < robust[1]
    assert ranked(results, threat="linf") == ranked(results, threat="union") == {"open"}
    assert ranked(results, threat="translation") == {"open", "closed"}
    text = " ".join(paragraph.text for paragraph in summary(dataset_views(results)[0])[0])
    assert "most robust" not in text
    assert "closed is not ranked, as it was attacked only through labels with at most 2,500" in text
    table, caveats = compare([RunFolder(str(results.path))])
    assert set(select(table, attack="worst-case")["threat"]) == {"translation"}
    assert "unequal strength" in " ".join(caveats)


def test_access_counts_only_where_an_attack_used_it():
    run = {"attacks": "square:queries=20", "eps": 0.1, "no_detection": True}
    same = measure({"open": NET, "scores": scores}, DATA, **run)
    assert ranked(same) == {"open", "scores"}
    assert "worst-case" in compared(same)[0]
    capped = measure({"open": NET, "scores": scores}, DATA, max_queries=1000, **run)
    assert ranked(capped) == {"open"}
    assert compared(capped)[0] == {"clean"}
    (view,) = dataset_views(capped)
    for table in (model_tables.headline(view), *model_tables.ranking_table(view)):
        assert "scores is not ranked" in table.caption


def test_runs_under_different_caps_have_no_worst_case_in_common():
    run = {"attacks": "rays", "eps": 0.1}
    low, high = (measure({"m": labels}, DATA, max_queries=n, **run) for n in (1000, 2000))
    assert compared(low, high)[0] == {"clean"}
    assert "at most 2,000 queries" in compared(low, high)[1]


class Memorising(harness.ModelAdapter):
    """Its signal is the distance to the nearest training image, which is 0 on those images."""

    def forward(self, images):
        return NET(images)

    def predict(self, images):
        training = torch.as_tensor(digits()["train"][0]).flatten(1)
        return harness.Prediction(
            self(images), {"far": torch.cdist(images.flatten(1), training).amin(1)}
        )


@pytest.fixture(scope="module")
def detected(tmp_path_factory):
    model = Memorising(harness.DatasetInfo("arrays", (1, 12, 12), 10, (0.5,), (0.25,)))
    data = {"train": digits()["train"], "test": first(digits()["test"], 200)}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("detected"))
        return measure(
            model, data, attacks="fgsm", eps=0.1, out=str(tmp_path_factory.mktemp("run"))
        )


def test_a_threshold_is_not_set_on_images_that_the_model_may_have_been_fitted_on(detected):
    assert select(detected.detection, signal="far")["false_alarm_rate"].max() < 0.15


def test_each_figure_of_a_verdict_with_detection_has_its_own_count(detected):
    (view,) = dataset_views(detected)
    text = " ".join(paragraph.text for paragraph in summary(view)[0])
    assert "% of 100 images, with" in text
    assert "The accuracy is of all 200 images, of which 100 set the threshold." in text
    records = detected.model_records[0]
    broken = np.sum(records.clean.eval("label == prediction") & ~records.correct("fgsm")[0])
    cells = {row[1]: row[-1] for row in next(tables.at_threshold(view)).rows}
    assert cells["fgsm"] == f"200 / {broken} / 100 / 100"
    assert cells["worst-case"].endswith("/ 100 / 100")
