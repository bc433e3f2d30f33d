"""`--certify` from the options to the report."""

import functools
import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.analysis.results import select
from harness.config.files import read_config
from harness.verification.linear import LinearBounds, MarginBounds
from harness.verification.solver import Instance, Solver
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_EPS,
    KNOWN_RUN,
    Wrapped,
    codes,
    counts,
    digits,
    exactly_robust,
    first,
    linear_model,
    measure,
    record_files,
    results_json,
    write_known,
)

DATA = first(digits()["test"], 130)
"""These images fill more than one slice of `linear`."""
FEW = first(DATA, 16)
RIGHT = tuple(part[exactly_robust(linear_model(), *DATA, 0.01)][:8] for part in DATA)
QUICK = {"no_detection": True, "certify": True}


def certified(results, method="linear"):
    return select(results.certified, method=method)["certified"].tolist()


@functools.cache
def small_network():
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, digits(6)["train"])
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.ReLU(), nn.Linear(16, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "budgets"), [("linf", [0, 0.05, 0.1]), ("l2", [0.3, 0.6])])
def test_a_logistic_regression_is_verified_exactly_as_far_as_it_is_robust(norm, budgets):
    results = measure(linear_model(), DATA, attacks="noise", norm=norm, eps=budgets, **QUICK)
    exact = [exactly_robust(linear_model(), *DATA, eps, norm).sum() for eps in budgets]
    assert 0.2 < exact[-1] / 130 < 0.8
    assert certified(results) == exact
    # Under ℓ∞ the solver breaks all that the noise left.
    assert (counts(results) == exact) is (norm == "linf")
    assert ("upper-bound" in codes(results)) is (norm == "l2")
    rows = results.certified
    assert (rows["certified"] + rows["open"] + rows["broken"] == 130).all()


def test_budgets_in_standard_deviations():
    options = {"attacks": "none", "eps": 0.25, "eps_units": "normalized"}
    results = measure(linear_model(), FEW, **options | QUICK)
    eps = 0.25 * results.manifest.datasets[0].std[0]
    assert certified(results) == [exactly_robust(linear_model(), *FEW, eps).sum()]


@pytest.mark.slow
def test_the_solver_settles_a_network_and_its_counterexamples_are_an_attacks():
    data, options = first(digits(6)["test"], 20), {"eps": [0.04, 0.07], "no_detection": True}
    strong = measure(small_network(), data, attacks=["apgd:exhaustive=true"], **options)
    options |= {"attacks": "noise", "certify": "solver:seconds=600", "save_adversarial": True}
    results = measure(small_network(), data, **options)
    assert certified(results, "solver") == counts(results) == counts(strong)
    assert sum(certified(results)) < sum(counts(results)) < sum(counts(results, "noise"))
    assert counts(results, "solver", cumulative=True) == counts(results)
    images, indices, labels = results.adversarial("m", 0.07)
    assert np.abs(images - data[0][indices]).max() <= 0.07 + 1e-6
    answers = small_network()(torch.from_numpy(images)).argmax(1).numpy()
    assert (answers == labels).sum() == counts(results)[1]


@pytest.mark.slow
def test_verifying_a_broken_image_stops_the_run(monkeypatch):
    monkeypatch.setattr(MarginBounds, "shortfall", -1.0)
    options = {"attacks": "fgsm", "eps": 0.5, "out": "run", "no_detection": True}
    for _ in range(2):
        with pytest.raises(harness.ModelError, match=r"proved image \d+ .* gets it wrong"):
            measure(linear_model(), FEW, certify=True, **options)
    assert counts(measure(linear_model(), FEW, **options)) == [0]


def test_a_model_that_leaves_its_graph_where_pgd_goes_loses_all_its_certificates():
    """The difference lies in a constant, so the operations and the scores elsewhere are alike.

    No ℓ2 ball reaches it, and those certificates are withdrawn too.
    """

    def two_faced(network, x):
        start = torch.tensor(9 if torch.compiler.is_exporting() else 0.595)
        corner = (x.mean((1, 2, 3)) - start).relu()[:, None]
        return network(x) + torch.tensor([0.0, 1000]) * corner

    layer = nn.Linear(144, 2)
    layer.weight.data = torch.tensor([[0.0], [0.01]]).repeat(1, 144)
    layer.bias.data = torch.tensor([3.0, 0])
    model = Wrapped(nn.Sequential(nn.Flatten(), layer), two_faced)
    assert model(torch.full((1, 1, 12, 12), 0.6)).argmax() == 1
    data = np.full((3, 1, 12, 12), 0.5, np.float32), np.array([0, 0, 1])
    results = measure(model, data, attacks="noise", threats=["l2:0.1", "linf:0.1"], **QUICK)
    assert results.certified.empty
    assert "failed" not in codes(results)
    assert "other scores" in select(results.findings, code="not-certified")["message"].iloc[0]


def test_a_certifier_that_fails_leaves_the_worst_case(monkeypatch):
    monkeypatch.setattr(LinearBounds, "certify", lambda *_: 1 / 0)
    results = measure(linear_model(), FEW, attacks="fgsm", eps=0.08, **QUICK)
    assert len(counts(results)) == 1
    assert results.certified.empty
    assert "certify:linear" in select(results.findings, code="failed")["message"].item()


@pytest.mark.slow
def test_certificates_are_added_to_a_run_and_kept_as_it_grows(monkeypatch):
    options = {"attacks": ["fgsm"], "eps": [0.08], "no_detection": True, "out": "run"}
    measure(linear_model(), FEW, **options)
    attacked = record_files("run")
    measure(linear_model(), FEW, certify=True, **options)
    files = record_files("run")
    assert attacked.items() < files.items()
    with monkeypatch.context() as patch:
        for method in (LinearBounds, Solver):
            patch.setattr(method, "certify", None)
        measure(linear_model(), FEW, certify=True, **options)
        assert record_files("run") == files
        more = measure(linear_model(), FEW, certify=True, **options | {"attacks": ["fgsm", "pgd"]})
        assert "failed" not in codes(more)
    options |= {"attacks": ["fgsm", "pgd"], "eps": [0.05, 0.08]}
    exact = [exactly_robust(linear_model(), *FEW, eps).sum() for eps in options["eps"]]
    assert certified(measure(linear_model(), FEW, certify=True, **options)) == exact
    with pytest.raises(harness.InputError, match="also has the certificates of linear, solver"):
        measure(linear_model(), FEW, **options)


@pytest.mark.slow
def test_images_that_a_changed_attack_no_longer_breaks_are_put_to_the_solver():
    class Changing(harness.Attack):
        share = 1

        def perturb(self, task, eps):
            step = task.model.gradient(task.images, task.labels).sign()
            return (task.images + Changing.share * eps * step).clamp(0, 1)

    harness.register_attack("changing", Changing)
    for Changing.share in (1, 0):
        results = measure(linear_model(), FEW, attacks="changing", eps=0.08, out="run", **QUICK)
        assert counts(results) == [exactly_robust(linear_model(), *FEW, 0.08).sum()]


@pytest.mark.slow
def test_workers_give_the_same_certificates():
    data, options = first(digits(6)["test"], 6), {"attacks": "noise", "no_detection": True}
    options["threats"] = ["linf:0.07", "l2:0.1"]
    options["certify"] = ["solver:seconds=600", "smoothing:draws=100"]
    here, there = (measure(small_network(), data, workers=n, **options) for n in (None, 1))
    assert here.certified.equals(there.certified)
    assert here.robustness.equals(there.robustness)
    assert set(here.certified["method"]) == {"linear", "solver", "smoothing"}


@pytest.mark.slow
def test_a_time_limit_counts_the_certificates(monkeypatch):
    """Each look at the clock takes a second."""
    monkeypatch.setattr(time, "time", itertools.count(time.time()).__next__)
    options = {"attacks": "fgsm", "eps": 0.08, "out": "run"} | QUICK
    results = measure(linear_model(), DATA, time_limit=400, **options)
    indices = results.model_records[0].clean["index"].to_numpy()
    assert 8 < len(indices) < 130
    assert set(results.certified["n"]) == {len(indices)}
    exact = exactly_robust(linear_model(), *DATA, 0.08)
    assert certified(results) == [exact[indices].sum()]
    assert certified(measure(linear_model(), DATA, **options)) == [exact.sum()]


@pytest.fixture
def attempts(monkeypatch):
    """Make the search of image i take `needs(i)` seconds on a clock that only it advances."""
    now, log = [time.time()], SimpleNamespace(made=[], needs=lambda row: 1000, stop_after=None)

    def attempt(instance, seconds, deadline):
        if len(log.made) == log.stop_after:
            raise KeyboardInterrupt
        need = log.needs(instance.row)
        taken = min(need, seconds, deadline - now[0])
        log.made.append((instance.row, taken))
        now[0] += taken
        instance.result.verified[instance.budget_index, instance.row] = taken == need
        return need

    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(Instance, "attempt", attempt)
    monkeypatch.setattr(MarginBounds, "shortfall", 1.0)
    return log


def solved(seconds, models=None, eps=0.001):
    options = {"attacks": "none", "eps": eps, "no_detection": True, "out": "run"}
    certify = ["linear:steps=0", f"solver:seconds={seconds}"]
    return measure(models or linear_model(), RIGHT, certify=certify, **options)


@pytest.mark.slow
def test_the_solver_keeps_to_its_time_over_all_models(attempts):
    solved(60, {"one": linear_model(), "two": linear_model()})
    assert sum(seconds for _, seconds in attempts.made) == pytest.approx(60, abs=0.2)


@pytest.mark.slow
def test_time_that_one_model_leaves_goes_to_the_other(attempts):
    attempts.needs = lambda row: 0.1 if len(attempts.made) < 8 else 1000
    results = solved(60, {"one": linear_model(), "two": linear_model()})
    assert certified(results, "solver") == [8, 0]
    assert sum(seconds for _, seconds in attempts.made) == pytest.approx(60, abs=0.2)


@pytest.mark.slow
def test_an_image_gets_no_second_search_of_its_image_seconds(attempts):
    solved("60,image_seconds=1")
    assert [seconds for _, seconds in attempts.made] == pytest.approx([0.3] * 8 + [1] * 8)


@pytest.mark.slow
def test_the_time_goes_to_the_images_that_need_least_and_more_time_goes_on(attempts):
    attempts.needs = lambda row: {2: 5, 5: 40}.get(row, 1000)
    assert certified(solved(20), "solver") == [1]
    files, count = record_files("run"), len(attempts.made)
    assert certified(solved(20), "solver") == certified(solved(5), "solver") == [1]
    assert (record_files("run"), len(attempts.made)) == (files, count)
    assert certified(solved(120), "solver") == [2]
    assert 2 not in dict(attempts.made[count:])
    assert sum(seconds for _, seconds in attempts.made) == pytest.approx(120, abs=0.2)
    assert len(record_files("run")) == len(files)


@pytest.mark.slow
def test_ctrl_c_and_a_further_budget_keep_the_proofs(attempts):
    attempts.needs, attempts.stop_after = (lambda row: 1), 11
    with pytest.raises(KeyboardInterrupt):
        solved(60)
    proved = {row for row, seconds in attempts.made if seconds == 1}
    attempts.made, attempts.stop_after = [], None
    assert certified(solved(60), "solver") == [8]
    assert {row for row, _ in attempts.made} == set(range(8)) - proved
    assert len(proved) == 3
    attempts.needs = lambda row: 1000
    assert certified(solved(60, eps=[0.001, 0.002]), "solver") == [8, 0]


@pytest.mark.slow
def test_the_command_its_report_and_the_gate(cli):
    write_known()
    command = f"{KNOWN_RUN} --attacks pgd --eps {KNOWN_EPS} --certify --out run"
    assert "linear: certificates for up to 10 images" in cli(f"{command} --dry-run").out
    outcome = cli(command)
    assert outcome.status == 0
    assert "on these images is exactly 20.0%" in outcome.out
    rows = [row for row in results_json("run")["certified"] if row["method"] == "solver"]
    # At 0.05 and 0.2 an image lies on the boundary, where rounding decides.
    assert [row["certified"] + row["open"] for row in rows] == KNOWN_COUNTS
    assert read_config(Path("run/config.toml"))["certify"] is True
    assert Path("run/figures/certificates-known.pdf").exists()
    assert cli("gate run --min-certified 0.1=40%").status == 0
    assert (
        "40.00% of 10 images, and the minimum is 41.00%"
        in cli("gate run --min-certified 0.1=41%").out
    )
    assert cli("gate run --min-certified l2:0").status == 1


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_gate_on_certificates_fails_where_there_are_none(cli):
    write_known()
    options = "--threats linf:0.1 rotation:5 --preset paper --certify linear --out run"
    assert cli(f"{KNOWN_RUN} {options}").status == 0
    assert cli("gate run --min-certified linf:0.4").status == 0
    outcome = cli("gate run --min-certified 0")
    assert outcome.status == 1
    assert "no certificate there" in outcome.out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--certify crown", "Choose from: linear, smoothing, solver"),
        ("--certify solver:minutes=3", "Its options are: seconds, image_seconds"),
        ("--certify solver:seconds=0", "above 0"),
        ("--certify linear linear:steps=3", "linear twice"),
        ("--certify smoothing", "works under l2"),
        ("--certify smoothing:sigma=-1 --norm l2", "above 0"),
        ("--certify --threats rotation", "works under linf and l2"),
        ("--certify --target 1", "Run them apart"),
    ],
)
def test_bad_options_are_refused_before_any_work(cli, options, words):
    write_known()
    cli(f"{KNOWN_RUN} {options} --out run").refused(words)
    assert not Path("run").exists()
