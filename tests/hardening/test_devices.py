"""Hardening on a simulated GPU and on a real one."""

import pytest

import harness
from harness.hardening import loop
from tests.hardening.conftest import trained_network
from tests.simulated_gpu import DEVICES, using
from tests.support import counts, digits, first, linear_model

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]
FEW = {"train": first(digits()["train"], 200), "test": first(digits()["test"], 20)}


@pytest.mark.parametrize("method", ["fast", "pgd", "trades", "certified"])
def test_each_method_gains_robustness(train_only, method, device):
    network, eps = trained_network(batch_norm=True), 0.02 if method == "certified" else 0.07
    with using(device):
        record, _ = train_only(network, eps=eps, method=method, epochs=3, device=device)
    kept = record.validations[record.kept].accuracies(is_averaged=record.is_averaged)
    assert kept.robust > record.validations[0].current.robust + 0.1


def test_training_against_threats_of_every_kind(train_only, device):
    threats = ["l2:0.5", "l1:2", "l0:2", "patch:2", "rotation:10", "translation:1"]
    with using(device):
        record, _ = train_only(trained_network(), FEW, threats=threats, epochs=1, device=device)
    assert len(record.budgets) == len(threats)
    assert record.validations[-1].loss > 0


def test_a_checkpoint_is_resumed_on_the_device(train_only, monkeypatch, device):
    network, save, saves = trained_network(batch_norm=True), loop.write_saved, []

    def save_and_die_once(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "write_saved", save_and_die_once)
    with using(device):
        with pytest.raises(KeyboardInterrupt):
            train_only(network, FEW, eps=0.1, epochs=2, device=device)
        record, _ = train_only(network, FEW, eps=0.1, epochs=2, device=device)
    assert len(saves) == record.plan.validations > 1


@pytest.mark.usefixtures("without_figures", "few_queries", "few_steps")
def test_both_models_are_evaluated_and_the_new_one_returns_to_the_host(device):
    data, model = digits() | {"test": FEW["test"]}, linear_model()
    with using(device):
        results = harness.harden(model, data, eps=0.1, epochs=6, device=device, quiet=True)
        assert next(results.model.parameters()).is_cpu
    before, after = counts(results)
    assert after > before
