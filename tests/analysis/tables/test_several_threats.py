"""Several threats in one run: their union, and every command on such a run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import harness
from harness.analysis.results import select
from tests.attacks.patch_answers import robust_patch
from tests.attacks.sparse_answers import robust_l0, robust_l1
from tests.support import (
    KNOWN_DATA,
    KNOWN_RUN,
    all_records,
    counts,
    digits,
    exactly_robust,
    first,
    known_model,
    linear_model,
    measure,
    record_files,
    results_json,
    write_known,
)

DATA = first(digits()["test"], 100)
# On the known model's four pixels, ℓ2 at 2ε moves the mean as far as ℓ∞ at ε.
BOTH = f"{KNOWN_RUN} --attacks pgd --threats linf:0.05,0.1 l2:0.4"


@pytest.fixture(autouse=True)
def _known(_own_registry_and_directory):
    write_known()


def worst_cases(folder):
    rows = results_json(folder)["robustness"]
    return [(r["threat"], r["eps"], r["correct"]) for r in rows if r["attack"] == "worst-case"]


@pytest.mark.slow
def test_the_union_is_the_images_that_are_robust_under_every_threat():
    model, budgets = linear_model(), {"linf": 0.06, "l2": 0.45}
    exact = {norm: exactly_robust(model, *DATA, eps, norm) for norm, eps in budgets.items()}
    results = measure(model, DATA, attacks="apgd", threats=["linf:0.01,0.06", "l2:0.45"])
    both = (exact["linf"] & exact["l2"]).sum()
    assert both < min(each.sum() for each in exact.values())
    (union,) = select(results.robustness, threat="union", eps=None).to_dict("records")
    assert (union["attack"], union["correct"]) == ("worst-case", both)
    assert union["costliest"] == min(exact, key=lambda norm: exact[norm].sum())


@pytest.mark.slow
def test_the_union_of_the_sparse_threats_is_exact():
    model = linear_model()
    exact = [
        robust_l1(model, *DATA, 3),
        robust_l0(model, *DATA, 3),
        robust_patch(model, *DATA, 2),
    ]
    attacks = ["apgd", "sigma-zero", "patch-pgd"]  # The query attacks would add only time.
    results = measure(model, DATA, attacks=attacks, threats=["l1:3", "l0:3", "patch:2"])
    assert counts(results) == [*(each.sum() for each in exact), np.all(exact, 0).sum()]
    assert 20 <= counts(results)[-1] < min(counts(results)[:-1])


@pytest.mark.slow
def test_the_report_gives_the_joint_answer_and_each_thing_once(cli):
    outcome = cli(f"{BOTH} contrast:5 --out run")
    assert "20.0% (clean accuracy 80.0%) under the 2 threats together; ℓ2 at ε = 0.4" in outcome.out
    assert worst_cases("run")[:3] == [("linf", 0.05, 6), ("linf", 0.1, 4), ("l2", 0.4, 2)]
    assert worst_cases("run")[-1] == ("union", None, 2)
    values = results_json("run")
    assert values["norm"] is None
    assert len(values["clean"]) == len(values["models"]) == 1
    assert [row["attack"] for row in values["cost"]].count("clean") == 1
    assert len(all_records("run").query("attack == 'clean'")) == 10
    page = Path("run/report.html").read_text()
    assert page.count('id="picker"') == 1
    assert "ImageNet-C" in page
    assert {"accuracy-known-l2.png", "threats-known.png", "corruptions-known.png"} <= {
        file.name for file in Path("run/figures").iterdir()
    }


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_run_gains_a_threat_but_loses_none(cli):
    assert cli(f"{KNOWN_RUN} --attacks pgd --threats l2:0.4 --out run").status == 0
    before = record_files("run")
    assert cli(f"{BOTH} --out run").status == 0
    assert before.items() < record_files("run").items()
    assert worst_cases("run")[-1] == ("union", None, 2)
    after = record_files("run")
    assert cli("evaluate --config run/config.toml --out run").status == 0
    assert record_files("run") == after
    cli(f"{KNOWN_RUN} --attacks pgd --threats l2:0.4 --out run").refused("--threats is linf, l2")
    lacking = f"{KNOWN_RUN} --attacks pgd --threats linf:0.1 l2:0.4 --out run"
    cli(lacking).refused("budgets 0.05 of linf")
    cli(lacking, "--dry-run").refused("budgets 0.05 of linf")


@pytest.mark.slow
def test_a_threats_rows_are_those_of_a_run_of_its_own():
    options = {"preset": "standard", "samples": 8}
    joint = measure(linear_model(), DATA, threats=["rotation:10", "linf:0.05"], **options)
    alone = measure(linear_model(), DATA, threats="linf:0.05", **options)
    rows = select(joint.robustness, threat="linf").drop(columns="costliest")
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), alone.robustness)


@pytest.mark.usefixtures("without_figures")
def test_a_failure_under_one_threat_takes_the_union_and_leaves_the_others(cli):
    @harness.register_attack("fussy")
    class Fussy(harness.Attack):
        def perturb(self, task, eps):
            assert task.threat.name == "linf"
            return task.images

    outcome = cli(f"{BOTH} --attacks fussy --out run")
    assert outcome.status == 1
    assert "The attack fussy (l2) failed on known" in outcome.out
    assert worst_cases("run") == [("linf", 0.05, 6), ("linf", 0.1, 4)]
    assert cli("gate run --min-accuracy union=0").status == 1


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_gate_compare_and_verify_know_each_threat(cli):
    assert (
        cli(f"{BOTH} translation:1 contrast:5 --attacks grid --save-adversarial --out run").status
        == 0
    )
    for minimum, status in {
        "linf:0.1=40% l2:0.4=20% 0.05=0.6 linf:0.4 union=0": 0,
        "linf:0.1=41%": 1,
        "l2:0.1=0": 1,
        "linf:0.5": 1,
        "union=0.21": 1,
        "fog:5=0": 1,
    }.items():
        assert cli(f"gate run --min-accuracy {minimum}").status == status, minimum
    gate = cli("gate run --baseline run")
    assert gate.status == 0
    assert "no drop: worst-case under all threats" in gate.out

    assert cli("compare run run --csv both.csv").status == 0
    table = pd.read_csv("both.csv")
    assert (table["attack"] == "clean").sum() == 1
    assert set(table["threat"].dropna()) == {"linf", "l2", "translation", "contrast", "union"}
    assert cli(f"{BOTH} --out fewer").status == 0
    cli("compare run fewer").refused("the threats differ")

    verified = cli("verify run")
    assert verified.status == 0
    assert "corrupt under contrast: 10 images" in verified.out


@pytest.mark.slow
def test_a_drop_under_one_threat_fails_the_gate(cli):
    dimmer = linear_model()
    dimmer[1].bias.data[3] += 4
    for name, model in (("old", linear_model()), ("new", dimmer)):
        measure(model, DATA, attacks="pgd", threats=["linf:0.001", "l2:0.5"], out=name)
    failed = [line for line in cli("gate new --baseline old").out.splitlines() if "FAIL" in line]
    assert any("under l2 at ε = 0.5" in line for line in failed)


@pytest.mark.usefixtures("without_figures")
def test_a_manifest_that_leaves_out_a_threat_is_refused(cli):
    assert cli(f"{BOTH} --out run").status == 0
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["entries"].pop()
    Path("run/run.json").write_text(json.dumps(manifest))
    cli("report run").refused("once under each threat")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l1", "l0", "patch", "rotation", "fog"])
def test_a_plugins_threat_with_a_built_in_name_gets_only_its_own_attacks(name):
    class Mine(harness.Threat):
        attacks = ("nothing",)

        def realize(self, clean, proposal, eps):
            return harness.Legal(clean, proposal, proposal.bool())

    class Nothing(harness.Attack):
        traits = harness.Traits(threats=[Mine])

        def perturb(self, task, eps):
            return torch.zeros(len(task.images))

    harness.register_threat(name, Mine)
    harness.register_attack("nothing", Nothing)
    results = measure(known_model(), KNOWN_DATA, threats=f"{name}:1", preset="standard")
    assert results.robustness["attack"].tolist() == ["nothing", "worst-case"]


def test_the_dry_run_lists_each_threat(cli):
    out = cli(f"{KNOWN_RUN} --threats linf rotation fog --attacks pgd grid --dry-run").out
    for work in ("pgd under linf", "grid under rotation", "corrupt under fog"):
        assert work in out
    assert "grid under linf" not in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--threats linf l0:0.5", "whole number of pixels"),
        ("--threats linf l0:5", "more than the 4 pixels"),
        ("--threats linf patch:3", "patch"),
        ("--threats linf corruptions:6", "no severity 6"),
        ("--threats fog:2.5", "no severity 2.5"),
        ("--threats rotation:181", "at most 180"),
        ("--threats translation:0.5", "whole pixels"),
        ("--threats translation:2", "leaves nothing"),
        ("--threats linf:0.1, 0.3", "with no spaces"),
        ("--threats linf rotation --attacks pgd", "None of --attacks works under the threat 'rot"),
        ("--threats rotation translation --attacks grid pgd", "'pgd' does not work under the"),
        ("--threats linf:1 rotation:5 --eps-units normalized", "standard deviations"),
        ("--threats fog --target 1", "needs an attacker"),
    ],
)
def test_what_makes_no_sense_is_refused_before_any_work(cli, options, words):
    cli(f"{KNOWN_RUN} {options} --out run").refused(words)
    assert not Path("run").exists()


def test_a_budget_is_checked_against_the_size_that_the_model_sees(cli):
    from PIL import Image

    for label in "01":
        Path("photos", label).mkdir(parents=True)
        Image.fromarray(np.full((20, 20), 200, np.uint8)).save(f"photos/{label}/a.png")

    class Small(harness.ModelAdapter):
        framing = harness.Framing((2, 2), 2)

        def forward(self, images):
            return known_model()(images)

    harness.register_model("small", Small)
    with pytest.raises(harness.InputError, match="more than the 4 pixels"):
        measure("small", "photos", threats="l0:5")
    cli("evaluate --models small --dataset photos --threats l0:5 --dry-run").refused("4 pixels")


def test_a_model_that_turns_out_random_starts_again_under_every_threat():
    class Moody(torch.nn.Module):
        def forward(self, images):
            is_attacked = (images.amax((1, 2, 3)) > images.amin((1, 2, 3))).any()
            is_shifted = is_attacked and (images.flatten(1) == 0).sum(1).eq(3).any()
            return known_model()(images) + bool(is_shifted) * 0.01 * torch.rand(len(images), 2)

    results = measure(
        Moody(), KNOWN_DATA, threats=["linf:0.05", "translation:1"], attacks="fgsm,grid"
    )
    assert [entry.diagnosis.random for entry in results.manifest.entries] == [True, True]
    assert counts(results, threat="linf") == [6]
