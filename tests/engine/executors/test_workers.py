"""Work items on a Dask cluster."""

import os
import sys
from pathlib import Path

import dask
import distributed
import pandas as pd
import pytest
import torch

import harness
from harness.engine.executors import cluster
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    KNOWN_PLUGIN,
    KNOWN_RUN,
    all_records,
    counts,
    digits,
    first,
    json_counts,
    known_model,
    linear_model,
    measure,
    write_known,
)

pytestmark = pytest.mark.slow

PLUGIN = f"""{KNOWN_PLUGIN}
import os, sys
from torch.backends import cudnn

class Awkward(harness.ModelAdapter):
    def __init__(self, dataset, ending=None):
        super().__init__(dataset)
        self.network, self.ending, self.home = Known(), ending, os.getpid()

    def forward(self, images):
        if os.getpid() != self.home and self.ending:
            sys.exit(0) if self.ending == "exit" else os._exit(1)
        with cudnn.flags(enabled=False):
            return torch.ops.aten.clone(self.network(images))[:, : self.dataset.classes]

@harness.register_attack("idle")
class Idle(harness.Attack):
    def perturb(self, task, eps):
        return task.images

harness.register_model("awkward", Awkward)
harness.register_model("scripted", lambda dataset: torch.jit.load("script.pt"))
"""


@pytest.fixture(autouse=True)
def _plugin(_own_registry_and_directory):
    write_known()
    Path("known.py").write_text(PLUGIN)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory, forked_workers):
    """Start a cluster of one process that cannot import the tests' files, and give its address."""
    temporary = str(tmp_path_factory.getbasetemp())
    path = [entry for entry in sys.path if entry and not entry.startswith(temporary)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", path)
        local = distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
    with local:
        yield local.scheduler_address


def run(models, **options):
    return measure(models, KNOWN_DATA, plugin="known.py", eps=KNOWN_EPS, attacks="pgd", **options)


def failures(results):
    failed = results.findings.query("code == 'failed'")
    return dict(zip(failed["model"], failed["message"], strict=True))


def test_awkward_models_run_on_a_worker_and_fatal_ones_fail_alone(forked_workers):
    torch.jit.script(known_model()).save("script.pt")
    blank = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    torch.export.save(torch.export.export(blank, (torch.rand(3, 1, 2, 2),)), "net.pt2")
    torch.save(known_model().state_dict(), "w.pt")
    models = ["awkward:ending=exit", "awkward", "awkward:ending=crash", "scripted", "net.pt2"]
    # With this, Dask would give up on a worker that is only restarting.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}):
        results = run(models, weights="net=w.pt", workers=1)
    for model in ("awkward", "scripted", "net"):
        assert counts(results, model=model) == KNOWN_COUNTS
    messages = failures(results)
    assert "SystemExit(0)" in messages.pop("awkward:ending=exit")
    assert "ended its worker" in messages.pop("awkward:ending=crash")
    assert not messages


def test_no_threat_depends_on_the_workers_or_the_batch_size(scheduler):
    data = {"train": digits()["train"], "test": first(digits()["test"], 12)}
    threats = "l1:1.5 l0:2 patch:2 rotation:10 translation:1 impulse_noise:2"
    attacks = "apgd:steps=10 square:queries=30 sigma-zero:steps=10 sparse-rs:queries=30"
    attacks += " patch-pgd:steps=5 patch-rs:queries=30 grid adaptive:steps=3"
    options = {"threats": threats.split(), "attacks": attacks.split(), "detectors": "mahalanobis"}
    # Double precision keeps rounding in a batch of another size from flipping a comparison.
    model = torch.nn.Sequential(harness.bpda(lambda images: images), linear_model().double())
    here = measure(model, data, **options)
    away = measure(model, data, scheduler=scheduler, batch_size=5, **options)
    assert len(set(here.robustness["threat"])) == 7
    pd.testing.assert_frame_equal(here.robustness, away.robustness)


def test_a_cluster_that_shares_no_files_gets_the_plugins(cli, without_figures, scheduler):
    command = f"{KNOWN_RUN} --attacks fgsm idle noise square:queries=50 --eps 0.05 0.1"
    assert cli(f"{command} --out here").status == 0
    outcome = cli(f"{command} --out there --scheduler {scheduler}")
    assert outcome.status == 0, outcome.err
    pd.testing.assert_frame_equal(all_records("here"), all_records("there"))


def test_a_staged_run_is_the_same_on_a_worker_and_can_be_verified(cli, without_figures, scheduler):
    command = f"{KNOWN_RUN} --preset standard --eps 0.05 0.1 --save-adversarial"
    assert cli(f"{command} --out here").status == 0
    assert cli(f"{command} --out there --scheduler {scheduler}").status == 0
    pd.testing.assert_frame_equal(all_records("here"), all_records("there"))
    assert json_counts("there", "square") == [6, 4]
    verified = cli("verify there")
    assert verified.status == 0
    assert "square: 6 images" in verified.out


def test_a_cluster_whose_workers_never_come_back_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT", 0.2)
    options = {"n_workers": 1, "processes": False, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(protocol="tcp", **options) as local:
        run_jobs = cluster.Cluster.map

        def lose_the_worker(jobs):
            for tag, work in jobs:
                if work.attack == "pgd":
                    local.sync(local.workers[0].close)
                yield tag, work

        monkeypatch.setattr(
            cluster.Cluster, "map", lambda self, jobs: run_jobs(self, lose_the_worker(jobs))
        )
        results = run(["known"], scheduler=local.scheduler_address)
    assert "none came back" in failures(results)["known"]


@pytest.mark.parametrize(("gpus_seen", "device"), [(1, None), (3, "cuda:1")])
def test_a_worker_that_started_cuda_early_still_takes_its_own_gpu(monkeypatch, gpus_seen, device):
    current = []
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: gpus_seen, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for variable in ("CUDA_VISIBLE_DEVICES", "HARNESS_WORKER_GPU"):
        monkeypatch.setenv(variable, "5")
    assert cluster.claim_gpu(["2", "5", "7"]) == device
    expected = ([1], "2,5,7") if device else ([], "5")
    assert (current, os.environ["CUDA_VISIBLE_DEVICES"]) == expected
