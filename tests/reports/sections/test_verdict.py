"""The ranking, and the verdict that is written from it."""

import shlex

import numpy as np
import pytest
import torch
from scipy import stats

import harness
from harness.analysis.results import select
from harness.analysis.statistics import paired_over_seeds
from harness.analysis.tables.ranking import rank_models
from harness.reports.run_report import dataset_views, summary
from harness.reports.sections.verdict import verdict
from tests.support import Wrapped, digits, first, linear_model, measure

DATA = first(digits()["test"], 200)


def weaker():
    """This model also reads the corners, which are black in every clean image."""
    model = linear_model()
    model[1].weight.data[:, [0, 11, 132, 143]] = 8 * torch.randn(
        10, 4, generator=torch.Generator().manual_seed(0)
    )
    return model


def nudged():
    """This model differs from `linear_model` on too few images for a test to tell them apart."""
    model = linear_model()
    model[1].bias.data[3] += 0.5
    return model


def constant():
    return Wrapped(linear_model(), lambda net, x: 1e-3 * net(x) + torch.eye(10)[1])


def verdict_text(results, eps=None):
    (view,) = dataset_views(results.over_seeds())
    texts = summary(view)[0] if eps is None else verdict(view, eps)
    return " ".join(f"{text.text} {text.command}".strip() for text in texts)


def ranks(results, **place):
    rows = select(results.ranking, **place).to_dict("records")
    return {row["model"]: row["rank"] for row in rows}


def test_a_model_that_always_predicts_one_class_is_not_ranked():
    models = {"good": linear_model(), "constant": constant()}
    results = measure(models, DATA, attacks="fgsm", eps=[0.05, 0.6], no_detection=True)
    assert ranks(results, eps=0.6) == {"good": 1, "constant": None}
    assert results.headline_budgets["arrays", "linf"] == 0.05
    assert results.as_json()["ranking"][1]["rank"] is None
    for eps in (0.05, 0.6):
        assert "most robust" not in verdict_text(results, eps)
        assert "constant is not ranked, as its clean accuracy of" in verdict_text(results, eps)


def test_a_model_that_always_predicts_the_commonest_class_is_not_ranked():
    chosen = np.flatnonzero((DATA[1] == 1) | (np.arange(200) < 8))
    results = measure(
        {"constant": constant()}, tuple(each[chosen] for each in DATA), attacks="noise", eps=0.1
    )
    assert results.ranking["reason"].item() == "it predicts the same class for every image"


def test_a_model_whose_strongest_attack_crashed_is_not_ranked():
    class Picky(harness.Attack):
        def perturb(self, task, eps):
            if isinstance(task.model.adapter.network, Wrapped):
                raise RuntimeError("no")
            return (task.images + eps * task.model.gradient(task.images, task.labels).sign()).clamp(
                0, 1
            )

    harness.register_attack("picky", Picky)
    models = {"spared": Wrapped(linear_model(), lambda net, x: net(x)), "hit": linear_model()}
    results = measure(models, DATA, attacks=["noise", "picky"], eps=0.08, no_detection=True)
    assert ranks(results) == {"spared": None, "hit": 1}
    assert "spared is not ranked, as it lacks the results of picky" in verdict_text(results)
    assert "most robust" not in verdict_text(results)


def test_a_significant_difference_has_its_interval_its_caveat_and_its_attack():
    models = {"weak": weaker(), "good": linear_model(), "twin": linear_model()}
    results = measure(models, DATA, attacks=["noise", "fgsm"], eps=0.08, no_detection=True)
    assert ranks(results) == {"good": 1, "twin": 1, "weak": 3}
    assert "good and twin tie for first place. Each has a robust accuracy of" in verdict_text(
        results
    )
    del models["twin"]
    results = measure(models, DATA, attacks=["noise", "fgsm"], eps=0.08, no_detection=True)
    weak, good = select(results.robustness, attack="worst-case")["accuracy"]
    assert verdict_text(results).startswith(
        "On arrays, under ℓ∞ at ε = 0.08 pixel units, good is the most robust, with a robust "
        f"accuracy of {good:.1%}"
    )
    assert f"{100 * (good - weak):.1f} points ahead of weak (95% interval" in verdict_text(results)
    assert "leaves out the training seed" in verdict_text(results)
    assert "strongest attack was fgsm (one step" in verdict_text(results)
    assert dataset_views(results)[0].worst_case_label == "worst case, mostly fgsm"


def test_a_gap_that_chance_could_give_is_a_tie_and_ranks_follow_accuracy():
    images = np.arange(100)
    scores = {"a": images < 60, "b": images < 58, "c": images < 52, "d": images >= 51}
    ranked = rank_models({name: each[None] for name, each in scores.items()})
    # d differs from a on so many images that no test tells them apart, but it is behind c.
    assert {name: row["rank"] for name, row in ranked.items()} == {"a": 1, "b": 1, "c": 3, "d": 3}


def test_the_spread_over_seeds_widens_the_interval_as_in_welchs_test():
    def seeds(*shares):
        return np.array([np.arange(100_000) < 100_000 * share for share in shares])

    first, second = (0.7, 0.6, 0.8), (0.62, 0.6, 0.55, 0.61)
    test, welch = (
        paired_over_seeds(seeds(*first), seeds(*second)),
        stats.ttest_ind(first, second, equal_var=False),
    )
    assert (test.low, test.high) == pytest.approx(welch.confidence_interval(), abs=1e-3)
    assert test.p == pytest.approx(welch.pvalue, rel=0.01)
    assert test.p > 0.05 > paired_over_seeds(seeds(0.7), seeds(0.6)).p


class WithSignal(harness.ModelAdapter):
    def __init__(self, signal):
        super().__init__(None)
        self.network, self.signal = linear_model(), signal

    def forward(self, images):
        return self.network(images)

    def predict(self, images):
        return harness.Prediction(self(images), {"s": self.signal(images)})


def corners(images):
    return images[:, 0, ::11, ::11].sum((1, 2)) + 1e-3 * images.mean((1, 2, 3))


def blind(images):
    return -images.mean((1, 2, 3))


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        ((corners, blind), "The best detector is the s signal of m0."),
        ((corners, corners), "It ties with s of m1"),
        ((blind, blind), "every detector is evaded"),
    ],
)
def test_detectors_that_tie_or_are_all_evaded(signals, expected):
    models = {f"m{i}": WithSignal(signal) for i, signal in enumerate(signals)}
    text = verdict_text(measure(models, DATA, attacks="fgsm", eps=0.25))
    assert expected in text
    assert ("The best detector is" in text) is ("The best" in expected)


def test_the_best_detector_may_be_a_free_one_and_has_its_false_alarms():
    results = measure(WithSignal(blind), DATA, attacks=["fgsm", "adaptive:steps=2"], eps=0.05)
    rows = select(results.detection, attack="worst-case").set_index("signal")
    free, own = rows.loc["max-softmax"], rows.loc["s"]
    assert free["wrong_and_unflagged"] < own["wrong_and_unflagged"]
    text = verdict_text(results)
    assert text.index("the max-softmax baseline") < text.index("the s signal")
    assert "No attack tried to evade max-softmax" in text
    for row in (free, own):
        figures = row["wrong_and_unflagged"], row["n_scored"], row["false_alarm_rate"]
        assert "win on {:.1%} of {:.0f} images, with {:.1%} false alarms".format(*figures) in text


def test_a_model_with_no_detector_gets_no_word_on_detection_or_ranks():
    for model in (linear_model(), constant()):
        text = verdict_text(measure(model, DATA, attacks="fgsm", eps=0.05))
        assert not any(word in text for word in ("detector", "signal", "rank"))


def test_the_verdict_of_a_tie_is_three_short_sentences():
    results = measure({"a": linear_model(), "b": nudged()}, DATA, attacks="fgsm", eps=0.08)
    (view,) = dataset_views(results)
    best, other = (f"{row['standing']:.1%} for {row['model']}" for row in view.ranking(0.08))
    assert verdict(view, 0.08)[0].text.endswith(
        f" tie. The robust accuracy is {best} and {other}. With 200 images, that gap could be "
        "chance."
    )


def test_with_no_robust_image_the_verdict_points_to_smaller_budgets():
    models, options = (
        {"weak": weaker(), "good": linear_model()},
        {"attacks": "pgd", "no_detection": True},
    )
    results = measure(models, DATA, eps=[0.03, 0.08, 0.5, 0.8], **options)
    assert "every model has a robust accuracy of 0%" in verdict_text(results, 0.8)
    assert (
        "they clearly differ is ε = 0.08 pixel units, where the robust accuracy is"
        in verdict_text(results, 0.8)
    )
    assert "threats=['linf:0.0625,0.125,0.25']" in verdict_text(
        measure(models, DATA, eps=0.5, **options)
    )


def test_models_are_ranked_by_the_target_and_under_the_union():
    models = {"weak": weaker(), "good": linear_model()}
    targeted = measure(models, DATA, attacks="apgd", eps=0.15, target="random", no_detection=True)
    assert ranks(targeted) == {"weak": 2, "good": 1}
    joint = measure(
        models, DATA, attacks="fgsm", threats=["linf:0.08", "l2:0.1"], no_detection=True
    )
    assert ranks(joint, threat="union") == {"weak": 2, "good": 1}
    assert "over all threats, good is the most robust" in verdict_text(joint)
    assert "Each model was trained once" in verdict_text(joint)


def test_under_one_target_the_difference_is_that_of_the_shown_rates():
    models = {"weak": weaker(), "good": linear_model()}
    options = {"attacks": "pgd", "target": "3", "no_detection": True}
    results = measure(models, DATA, threats=["linf:0.15,0.9", "l2:0.1"], **options)
    for threat, eps in (("linf", 0.15), ("union", None)):
        rates = select(results.robustness, attack="worst-case", threat=threat, eps=eps)
        weak, good = rates["reached_rate"]
        row = select(results.ranking, model="good", threat=threat, eps=eps)
        assert row["standing"].item() == pytest.approx(1 - good)
        assert abs(row["lead"].fillna(0).item()) == pytest.approx(weak - good)
    assert results.headline_budgets[results.manifest.datasets[0].name, "linf"] == 0.15


def test_where_the_union_leaves_nothing_each_threat_is_reported_alone():
    models = {"weak": weaker(), "good": linear_model()}
    threats = ["linf:0.08,0.8", "l2:9"]
    text = verdict_text(measure(models, DATA, attacks="fgsm", threats=threats, no_detection=True))
    assert "Under ℓ∞ alone, at ε = 0.08 pixel units, good is the most robust." in text
    assert "Under ℓ2 alone, at ε = 9 pixel units, no image is robust either" in text


def test_with_no_image_left_no_stronger_attack_is_advised():
    results = measure(linear_model(), DATA, attacks="fgsm", eps=0.8, no_detection=True)
    assert "upper-bound" not in set(results.findings["code"])
    assert "nothing left to find" in verdict_text(results)
    results = measure(linear_model(), DATA, attacks="fgsm", eps=[0.05, 0.8], no_detection=True)
    assert "upper-bound" in set(results.findings["code"])


def test_a_constant_model_does_not_affect_the_verdict_on_ranked_ones():
    flat = Wrapped(linear_model(), lambda net, x: 0 * net(x) + torch.eye(10)[1])
    models = {"weak": weaker(), "good": linear_model(), "flat": flat}
    # With no image of its one class, the flat model leaves the slow fallback attacks no work.
    few = tuple(array[DATA[1] != 1][:60] for array in DATA)
    results = measure(models, few, attacks="pgd", eps=[0.05, 0.8], no_detection=True)
    assert "zero-gradient" in set(select(results.findings, model="flat")["code"])
    assert "mislead on" not in verdict_text(results, 0.05)
    assert "every ranked model has a robust accuracy of 0%" in verdict_text(results, 0.8)


MASKED = """
import harness
from tests.support import half_blind
harness.register_model("masked", lambda dataset: half_blind())
"""


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_advice_is_a_command_that_runs_and_that_was_not_run_already(cli, tmp_path, monkeypatch):
    # With a view inside the model, the strong attacks would leave nothing to advise.
    monkeypatch.setattr("harness.loading.probe.diagnosis.inner_views", lambda *_: ())
    (tmp_path / "masked.py").write_text(MASKED)
    np.savez("data.npz", x=DATA[0][:24], y=DATA[1][:24])
    command = (
        "evaluate --plugin masked.py --models masked --dataset data.npz --eps 0.1 --attacks fgsm"
    )
    commands = []
    for out in ("one-step", "standard", "longer"):
        assert cli(command, "--out", out).status == 0
        findings = harness.load(out).findings.dropna(subset="command")
        commands.append(findings["command"].tolist())
        assert all(map(str.endswith, findings["message"], findings["command"]))
        command = " ".join(shlex.split(commands[-1][0])[3:]) if out != "longer" else ""
    assert "--preset standard" in commands[0][0]
    assert "--attacks" not in commands[0][0]
    assert not any(
        "standard" in message for message in harness.load("standard").findings["message"]
    )
    assert "square:queries=20000" in commands[1][0]
    assert not set(commands[1]) & set(commands[2])
