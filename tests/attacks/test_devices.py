from dataclasses import replace

import numpy as np
import pytest
import torch

import harness
from harness.config.settings import Settings
from harness.core.attack import AttackTask
from harness.core.inference.frozen_model import FrozenModel
from harness.core.registry import MODELS
from harness.engine.executors.work import SharedObjects
from harness.protocol.attacks import make_attack
from harness.protocol.threats import make_threat
from harness.threats.linf import Linf
from harness.training.augment import augment
from harness.training.backward import BackwardPass
from harness.training.inner_attack import maximise
from tests.support import counts, digits, first, linear_model, measure, task_for

INFO = harness.DatasetInfo("tiny", (3, 4, 4), 10, (0.5,) * 3, (0.2,) * 3)
ATTACKS = ["fgsm", "noise", "pgd:steps=3", "apgd:steps=5", "square:queries=9", "min-norm:steps=3"]
ATTACKS += ["finite-difference:steps=1", "adaptive:steps=2", "fab:steps=3"]
ATTACKS += ["multi-target:steps=9", "fab-fmn:steps=6", "short-search"]


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ATTACKS)
def test_no_attack_makes_a_tensor_on_the_default_device(name, norm):
    """With "meta" as the default, a tensor that would be left on the CPU of a GPU machine fails."""
    target = FrozenModel(MODELS.choose("kcn-gp").entry.load()(INFO).eval())
    images, attack = torch.rand(3, 3, 4, 4), make_attack(name).attack
    labels, threat = target.logits(images).argmax(1), make_threat(norm).in_units_of((0.1, 0.2, 0.3))
    task = AttackTask(target, images, labels, threat, np.arange(3), limits={"entropy": 0.1})
    with torch.device("meta"):
        proposal = next(attack.sweep(task, [0.01]))
    assert (threat.size(proposal.images - images) <= 0.01001).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "threat"),
    [("grid", "rotation"), ("grid", "translation")]
    + [("adaptive:steps=3", threat) for threat in ("rotation", "l0", "patch")],
)
def test_no_attack_outside_a_ball_makes_a_tensor_on_the_default_device(name, threat):
    task = task_for(MODELS.choose("kcn-gp").entry.load()(INFO), (torch.rand(3, 3, 4, 4), [0, 1, 2]))
    task = replace(task, threat=make_threat(threat), limits={"entropy": 0.1})
    with torch.device("meta"):
        proposal = next(make_attack(name).attack.sweep(task, [2]))
        legal = task.threat.realize(task.images, proposal.images, 2)
    assert not legal.repaired.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kcn", "capsnet", "capsnet-sabour", "cnn"])
def test_models_run_without_reading_a_value_back(name):
    """A meta tensor has no values, so any copy to the host raises."""
    model = MODELS.choose(name).entry.load()(INFO).to("meta")
    images = augment(torch.rand(2, 3, 4, 4, device="meta"), harness.Recipe(shift=1, flip=True))
    assert maximise(lambda x: model(x)[:, 0], Linf(), images, 0.1, [1, 1]).is_meta
    assert all(signal.is_meta for signal in model.predict(images).signals.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["square:queries=400", "pgd", "apgd", "fab"])
def test_dropping_images_less_often_as_on_a_gpu_changes_nothing(monkeypatch, name):
    # Double precision keeps the rounding of another batch size from flipping a comparison.
    task = task_for(linear_model().double(), first(digits()["test"], 50))
    task.model.dtype = torch.float64

    def images():
        return torch.stack([p.images for p in make_attack(name).attack.sweep(task, [0.05, 0.1])])

    often = images()
    monkeypatch.setattr("harness.toolkit.search.STEPS_BETWEEN_DROPS", {"cpu": 10})
    torch.testing.assert_close(often, images())


class HostReads(torch.overrides.TorchFunctionMode):
    """This mode counts the calls that would make the host wait for a GPU."""

    READS = ("cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__")
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        masked = func.__name__ in ("__getitem__", "__setitem__") and (
            getattr(args[1], "dtype", None) == torch.bool
        )
        self.count += masked or func.__name__ in self.READS
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "name",
    ["pgd:steps", "apgd:steps", "fab:steps", "square:queries", "min-norm:steps", "adaptive:steps"],
)
def test_the_only_read_inside_a_loop_is_the_check_for_finished_images(monkeypatch, name, norm):
    target = FrozenModel(MODELS.choose("kcn-gp").entry.load()(INFO).eval().requires_grad_(False))
    images = torch.rand(3, 3, 4, 4)
    labels = target.logits(images).argmax(1)
    task = AttackTask(
        target, images, labels, make_threat(norm), np.arange(3), limits={"entropy": 0.1}
    )
    monkeypatch.setattr("harness.toolkit.search.time_to_drop", lambda *_: False)

    def reads(steps):
        with HostReads() as mode:
            next(make_attack(f"{name}={steps}").attack.sweep(task, [1e-6]))
        return mode.count

    assert 0 < reads(6) == reads(12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kcn", "capsnet", "capsnet-sabour", "cnn"])
def test_a_built_in_training_pass_reads_nothing_back(name):
    backward = BackwardPass(MODELS.choose(name).entry.load()(INFO), bfloat16=False)
    with HostReads() as mode:
        backward(torch.rand(2, 3, 4, 4), torch.arange(2), 0)
    assert mode.count == 0


class EarlyReturns(torch.overrides.TorchFunctionMode):
    """This mode spoils a non-blocking copy, as `mps` does if the source is freed too soon."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0 if (kwargs or {}).get("non_blocking") else result


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 0.7)])
def test_square_waits_for_its_copies_on_devices_other_than_cuda(norm, eps):
    task = task_for(linear_model(), first(digits()["test"], 10), norm)
    attack = make_attack("square:queries=50").attack
    with EarlyReturns():
        images = next(attack.sweep(task, [eps])).images
    assert torch.equal(images, next(attack.sweep(task, [eps])).images)


def test_models_return_to_their_device_after_a_cluster_is_closed():
    from harness.engine.executors.cluster import Cluster  # The GPU tests must load without Dask.

    target = task_for(linear_model(), first(digits()["test"], 1)).model
    cluster = Cluster(
        Settings(), SharedObjects({("data", "model"): target}, {}, {}), torch.device("meta")
    )
    cluster.close()
    assert all(weight.is_meta for weight in target.adapter.parameters())


def test_each_worker_gets_one_of_the_visible_gpus(monkeypatch):
    from harness.engine.executors.cluster import gpu_for

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert [gpu_for(worker, torch.device("cuda")) for worker in range(3)] == ["2", "5", "2"]
    assert gpu_for(0, torch.device("cuda:1")) == "5"


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["kcn", "capsnet", "cnn-adv"])
def test_cpu_and_gpu_agree_on_weights_trained_on_the_gpu(model):
    options = {"preset": "standard", "samples": 100, "eps": 0.05}
    gpu, cpu = (measure(model, "digits", device=device, **options) for device in ("cuda", "cpu"))
    assert gpu.clean["correct"].item() == cpu.clean["correct"].item() > 85
    assert abs(counts(gpu)[0] - counts(cpu)[0]) <= 1
