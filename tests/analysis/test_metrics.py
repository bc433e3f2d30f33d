import math
import re

import pytest
import torch
from scipy.stats import binomtest

import harness
from harness.records.folder import RunFolder
from tests.support import KNOWN_DATA, known_model, measure

pytestmark = pytest.mark.slow


def about(metrics, measure):
    return {key: value for key, value in metrics.items() if key.startswith(f"{measure}/")}


def test_the_documented_keys():
    results = measure(
        known_model(), KNOWN_DATA, eps=["8/255", 0.1], attacks="pgd", certify="linear"
    )
    metrics, data = results.metrics(), results.clean["dataset"][0]
    assert about(metrics, "clean_accuracy") == {f"clean_accuracy/m/{data}": 0.8}
    for name in ("robust_accuracy", "certified_accuracy"):
        at = f"{name}/m/{data}/linf"
        assert about(metrics, name) == {f"{at}/8_255": 0.7, f"{at}/0.1": 0.4}
    interval = binomtest(4, 10).proportion_ci(method="wilson")
    ends = [metrics[f"robust_accuracy_{end}/m/{data}/linf/0.1"] for end in ("low", "high")]
    assert ends == pytest.approx(interval, abs=1e-4)
    assert [metrics[key] for key in ("complete", "cut_short", f"images/m/{data}")] == [1, 0, 10]
    RunFolder(results.path).mark_outdated()
    assert results.metrics()["complete"] == 0


def test_keys_are_valid_distinct_and_independent_of_the_other_models():
    names = ["a:b", "a/b", "a_b", "..", "ü", "x" * 300, "x" * 301]
    options = {"threats": ["linf:0.1,0.100001", "l2:0.1"], "attacks": "fgsm"}
    metrics = measure({name: known_model() for name in names}, KNOWN_DATA, **options).metrics()
    assert len(about(metrics, "robust_accuracy")) == len(names) * 4  # The fourth is the union.
    for key, value in metrics.items():
        assert re.fullmatch(r"[A-Za-z0-9_./-]{1,250}", key)
        assert not {"", ".", ".."} & set(key.split("/"))
        assert type(value) is float
        assert math.isfinite(value)
    assert measure({"a:b": known_model()}, KNOWN_DATA, **options).metrics().keys() < metrics.keys()


def test_an_incomplete_result_has_no_robust_accuracy():
    @harness.register_attack("faulty")
    class Faulty(harness.Attack):
        def perturb(self, task, eps):
            raise RuntimeError

    metrics = measure(known_model(), KNOWN_DATA, eps=0.1, attacks=["fgsm", "faulty"]).metrics()
    assert (metrics["complete"], about(metrics, "robust_accuracy")) == (0, {})


def test_a_checkpoint_under_a_targeted_attack():
    torch.save(known_model().state_dict(), "e1.pt")
    results = measure(known_model(), KNOWN_DATA, weights="*.pt", eps=0.1, attacks="fgsm", target=1)
    metrics, data = results.metrics(), results.clean["dataset"][0]
    # Of the five images of class 0, those at 0.55, 0.46 and 0.42 can be pushed over 0.5.
    assert about(metrics, "target_reached") == {f"target_reached/m/e1/{data}/linf/0.1": 0.6}
    assert not about(metrics, "robust_accuracy")


def test_seeds_give_a_mean_and_a_spread():
    options = {"seeds": 2, "epochs": 1, "samples": 50, "eps": 0.05, "attacks": "fgsm"}
    results = measure("cnn", "digits", **options)
    metrics, accuracy = results.metrics(), results.clean["accuracy"]
    assert about(metrics, "clean_accuracy") == {"clean_accuracy/cnn/digits": accuracy.mean()}
    assert metrics["clean_accuracy_spread/cnn/digits"] == pytest.approx(accuracy.std())
    assert not about(metrics, "clean_accuracy_low")
