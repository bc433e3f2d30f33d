"""Other libraries' attacks as a user names them: options, refusals, lists and reports."""

import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.core.registry import without_options
from harness.protocol.attacks import make_attack
from harness.reports.figures.plotting import wrap_name
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    KNOWN_RUN,
    digits,
    json_counts,
    linear_model,
    measure,
    results_json,
    write_known,
)


@pytest.mark.slow
def test_library_attacks_run_beside_ours_in_one_table(cli):
    write_known()
    art = "art:AutoProjectedGradientDescent,max_iter=5,nb_random_init=1"
    names = ["pgd", art, "foolbox:LinfDeepFoolAttack"]
    outcome = cli(f"{KNOWN_RUN} --eps {KNOWN_EPS} --out run --save-adversarial --attacks", *names)
    assert outcome.status == 0, outcome
    for name in names:
        assert json_counts("run", name) == KNOWN_COUNTS
    results = results_json("run")
    assert "over-budget" not in {finding["code"] for finding in results["findings"]}
    assert results["versions"]["foolbox"] == version("foolbox")
    attackers = Path("run/report.md").read_text().splitlines()
    white_box = [row for row in attackers if "the weights and gradients (white-box)" in row]
    assert [row.split("|")[1].strip().replace("\\", "") for row in white_box] == names
    assert cli("verify run").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("art:deepfol", ["Did you mean 'DeepFool'?", "list art"]),
        ("foolbox:LinfDeepFool", ["Did you mean 'LinfDeepFoolAttack'?"]),
        ("art:DPatch", ["it is for object detectors"]),
        ("art:DeepFool", ["does not work under the threat 'linf', only under l2"]),
        ("art:HopSkipJump,max_itr=5", ["no option 'max_itr'", "Did you mean 'max_iter'?"]),
        ("art:HopSkipJump,max_iter=many", ["cannot be 'many'", "a whole number"]),
        ("art:HopSkipJump,init_size=-1", ["Cannot build", "number of initial trials"]),
        ("art:HopSkipJump,max_iter=0", ["cannot be 0", "above 0"]),
        ("foolbox:LinfPGD,steps=0", ["cannot be 0", "above 0"]),
        ("foolbox:LinfPGD:steps=3", ["Write foolbox:LinfPGD,steps=3."]),
        ("autoattack,version=rand", ["follow a colon: autoattack:version=rand."]),
        ("art", ["as in art:NAME"]),
        ("art:FastGradientMethod,eps=0.3", ["Leave out the option eps", "--eps"]),
        ("art:FastGradientMethod,summary_writer=logs", ["writes no files"]),
        ("foolbox:FGSM,name=x", ["no option 'name'"]),
        ("foolbox:LinfDeepFoolAttack,loss=hinge", ["cannot be 'hinge'"]),
        ("foolbox:LinfDeepFoolAttack --target 1", ["no targeted version"]),
        ("autoattack --target 1", ["no targeted version"]),
        ("autoattack:version=custom", ["standard or plus or rand"]),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, given, words):
    write_known()
    cli(f"{KNOWN_RUN} --eps 0.1 --out run --attacks {given}").refused(*words)
    assert not Path("run/records").exists()


def test_a_missing_library_is_named(cli, monkeypatch):
    write_known()
    monkeypatch.setitem(sys.modules, "foolbox", None)
    cli(f"{KNOWN_RUN} --attacks foolbox:FGSM").refused("pip install foolbox")


def test_options_get_the_types_that_the_class_declares():
    text = "art:ProjectedGradientDescent,eps_step=2/255,max_iter=1e1,decay=none,random_eps=no"
    options = make_attack(text).attack.options
    assert options == {"eps_step": 2 / 255, "max_iter": 10, "decay": None, "random_eps": False}
    assert type(options["max_iter"]) is int


def test_another_version_of_a_library_is_another_attack(monkeypatch):
    before = make_attack("foolbox:FGSM").identity
    monkeypatch.setattr("harness.attacks.external.base.version", lambda package: "99")
    assert make_attack("foolbox:FGSM").identity != before


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_function_that_gives_labels_is_attacked_within_its_cap():
    asked = []

    def labels(images):
        asked.append(len(images))
        return (images.mean((1, 2, 3)) > 0.5).astype(np.int64)

    options = {"eps": 0.35, "max_queries": 4000, "quiet": True}
    with pytest.raises(harness.InputError, match="art:SquareAttack needs scores"):
        harness.evaluate({"f": labels}, KNOWN_DATA, attacks="art:SquareAttack", **options)
    asked.clear()
    results = harness.evaluate({"f": labels}, KNOWN_DATA, attacks="art:HopSkipJump", **options)
    assert results.robustness.set_index("attack")["correct"]["art:HopSkipJump"] == 0
    assert 1000 < sum(asked) <= 4000


def test_list_shows_the_attacks_that_fit(cli):
    def names(line):
        return {row.split()[0] for row in cli(line).out.splitlines()}

    assert {"art:DeepFool", "art:DPatch"} <= names("list art")
    assert names("list art --threats patch") == {"art:AdversarialPatchPyTorch"}
    fitting = names("list attacks --threats l1:5 rotation")
    assert {"apgd", "grid", "autoattack", "art:ElasticNet", "foolbox:EADAttack"} <= fitting
    assert not {"fgsm", "art:*", "art:DeepFool", "foolbox:L2DeepFoolAttack"} & fitting
    cli("list art --threats l3").refused("Unknown threat 'l3'")
    cli("list models --threats l2").refused("chooses among attacks")


def test_names_are_not_cut():
    names = ["pgd:steps=5,restarts=2", "art:DeepFool,max_iter=5", "art:DeepFool", "a:B,file=c:d"]
    assert [*map(without_options, names)] == ["pgd", "art:DeepFool", "art:DeepFool", "a:B"]
    name = "foolbox:LinfAdamProjectedGradientDescentAttack,steps=5"
    assert wrap_name(name).replace("\n", "") == name
    assert max(map(len, wrap_name(name * 5).split("\n"))) <= 26


@pytest.mark.slow
def test_a_universal_attack_is_refused_where_it_would_be_several():
    images, labels = digits()["train"]
    run = {"attacks": "art:UniversalPerturbation,max_iter=1", "eps": 0.1, "no_detection": True}
    with pytest.raises(harness.InputError, match=r"one perturbation.*--samples 1000"):
        measure(linear_model(), (images[:1001], labels[:1001]), out="none", **run)
    assert not Path("none", "records").exists()
    few = images[:12], labels[:12]
    with pytest.raises(harness.InputError, match="in rounds"):
        measure(linear_model(), few, time_limit=60, **run)
    measure(linear_model(), few, time_limit=60, out="run", **run | {"attacks": "noise"})
    with pytest.raises(harness.InputError, match="earlier --time-limit"):
        measure(linear_model(), few, out="run", **run | {"attacks": ["noise", run["attacks"]]})
