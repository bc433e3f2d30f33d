"""A gate passes only on a run that could have failed it."""

import pytest
import torch

import harness
from harness.analysis.strength import strong_attacks
from tests.support import codes, digits, first, linear_model, measure

WEAK = {
    "only fgsm ran": {"preset": "paper"},
    "only noise ran": {"attacks": "noise"},
    "only pgd:steps=1 ran": {"attacks": "pgd:steps=1"},
    "aimed at a target": {"attacks": "pgd:steps=5", "target": 3},
    "left only 8 images": {"attacks": "pgd:steps=5", "time_limit": 0.001},
}


def run(out, count=120, **options):
    return measure(linear_model(), first(digits()["test"], count), eps=0.02, out=out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("reason", WEAK)
def test_a_weak_run_passes_no_gate_on_robustness(cli, reason):
    run("run", **WEAK[reason])
    for check in ("--min-accuracy 0.1", "--fail-on masking", "--baseline run"):
        outcome = cli(f"gate run {check}")
        assert outcome.status == 1
        assert reason in outcome.out or "Use more images" in outcome.out


def test_a_model_with_one_answer_passes_no_gate_on_robustness(cli):
    """No attack moves a constant model, so it keeps the share of its class: here 30%."""
    constant = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    constant[1].bias.data[0] = 100
    labels = [0] * 12 + [1] * 14 + [2] * 14
    data = torch.rand(40, 1, 8, 8).numpy(), labels
    measure(constant, data, eps=0.02, attacks="pgd:steps=5", certify="linear", out="run")
    assert cli("gate run --min-clean 0.25").status == 0
    for check in (
        "--min-accuracy 0.25",
        "--min-accuracy 0.25 --attack pgd:steps=5",
        "--min-certified 0.25",
    ):
        outcome = cli(f"gate run {check}")
        assert outcome.status == 1
        assert "30.00% of 40 images" in outcome.out
        assert "its robustness means nothing" in outcome.out


def test_a_run_with_no_attack_passes_only_a_gate_on_clean_accuracy(cli):
    run("run", attacks="none")
    assert cli("gate run --min-clean 0.5").status == 0
    assert "no attack was run" in cli("gate run --fail-on masking").out
    assert cli("gate run --min-accuracy 0.1").status == 1


def test_a_search_or_a_named_attack_is_judged_and_each_line_gives_n(cli):
    run("weak", attacks="fgsm")
    run("strong", attacks="pgd:steps=5")
    checks = "--min-clean 0.5 --min-accuracy 0.1 --fail-on masking --baseline"
    for line in (f"gate weak --attack fgsm {checks} weak", f"gate strong {checks} strong"):
        outcome = cli(line)
        assert outcome.status == 0
        assert all("120 images" in text for text in outcome.out.splitlines()[:-1])


def test_a_baseline_of_too_few_images_to_show_a_drop_fails(cli):
    run("run", 5, attacks="pgd:steps=5")
    assert "not even the loss of every image" in cli("gate run --baseline run").out


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"attacks": "square:queries=3"}, {"preset": "standard", "max_queries": 1500}]
)
def test_a_black_box_needs_enough_queries(cli, options):
    model = linear_model().requires_grad_(False)
    service = {"m": lambda batch: model(torch.from_numpy(batch))}
    measure(service, first(digits()["test"], 4), eps=0.02, out="run", **options)
    assert cli("gate run --min-accuracy 0").status == 1
    assert cli("gate run --min-accuracy 0 --attack worst-case").status == 0


@pytest.mark.parametrize(("share", "status"), [(0, 1), (1, 0)])
def test_a_plugin_attack_that_changes_no_image_is_no_evidence(cli, share, status):
    class Step(harness.Attack):
        traits = harness.Traits(needs={"gradients"}, iterative=True)

        def perturb(self, task, eps):
            return task.images + share * eps * task.model.gradient(task.images, task.labels).sign()

    harness.register_attack("step", Step)
    assert ("upper-bound" in codes(run("run", attacks="step"))) == bool(status)
    outcome = cli("gate run --min-accuracy 0.1")
    assert (outcome.status, "step changed no image" in outcome.out) == (status, bool(status))


@pytest.mark.slow
def test_an_idle_plugin_gets_no_credit_for_the_images_that_earlier_attacks_broke():
    class Idle(harness.Attack):
        traits = harness.Traits(needs={"gradients"}, iterative=True)

        def perturb(self, task, eps):
            return task.images

    harness.register_attack("short-bpda", Idle)
    data = first(digits()["test"], 10)
    # With detection, the attack would see all images, and not only the survivors.
    results = measure(linear_model(), data, eps=0.1, preset="standard", no_detection=True)
    (model,) = results.model_records
    assert model.records("short-bpda")["perturbation"].any()
    assert "short-bpda" not in strong_attacks(model)


def test_a_gate_at_a_budget_that_the_run_lacks_lists_the_budgets_that_it_has(cli):
    run("run", 5, attacks="fgsm")
    for option in ("--min-accuracy", "--min-certified"):
        outcome = cli(f"gate run {option} 8/255=0.1")
        assert (outcome.status, "has only 0.02." in outcome.out) == (1, True)
