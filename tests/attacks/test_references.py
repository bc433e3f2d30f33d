"""Each attack against another library's, on a small trained network."""

import copy
import functools

import foolbox
import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

from harness.attacks.gradient.apgd import APGD, APGDRun, checkpoints
from harness.attacks.gradient.fab import FAB
from harness.attacks.gradient.min_norm import MinNorm
from harness.attacks.gradient.pgd import PGD
from harness.attacks.score_based.square import Square
from harness.toolkit import aimed_odds, targeted_dlr
from tests.support import digits, first, task_for

EPS = {"linf": 0.06, "l2": 0.75}
QUERIES = 1500
FAB_STEPS = 25


@functools.cache
def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 48), nn.ReLU(), nn.Linear(48, 10))
    images, labels = map(torch.as_tensor, digits(16)["train"])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


@pytest.fixture(params=["linf", "l2"])
def task(request):
    return task_for(network(), first(digits(16)["test"], 80), request.param)


def count_robust(task, images):
    assert (task.threat.size(images - task.images) <= EPS[task.threat.norm] + 1e-4).all()
    return int((network()(images).argmax(1) == task.labels).sum())


def ours(attack, task):
    count = count_robust(task, next(attack.sweep(task, [EPS[task.threat.norm]])).images)
    assert 8 < count < 72
    return count


def reference(task, attacks):
    norm = task.threat.norm
    attack = AutoAttack(network(), norm=norm.capitalize(), eps=EPS[norm], seed=0, device="cpu")
    attack.attacks_to_run = attacks
    attack.square.n_queries, attack.fab.n_iter = QUERIES, FAB_STEPS
    return attack


@pytest.mark.slow
def test_pgd_is_as_strong_as_foolboxs(task):
    theirs = foolbox.attacks.LinfPGD() if task.threat.norm == "linf" else foolbox.attacks.L2PGD()
    model = foolbox.PyTorchModel(network(), (0, 1), device="cpu")
    _, images, _ = theirs(model, task.images, task.labels, epsilons=EPS[task.threat.norm])
    assert ours(PGD(), task) <= count_robust(task, images)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "names", "tolerance"),
    [
        (APGD(), ["apgd-ce", "apgd-t"], 0),
        (Square(queries=QUERIES), ["square"], 2),
        (FAB(FAB_STEPS), ["fab-t"], 1),
    ],
)
def test_apgd_square_and_fab_are_as_strong_as_autoattacks(task, attack, names, tolerance):
    images, _ = reference(task, names).run_standard_evaluation(task.images, task.labels)
    assert ours(attack, task) <= count_robust(task, images) + tolerance


@pytest.mark.slow
@pytest.mark.parametrize("is_targeted", [False, True])
def test_apgds_iterates_are_the_references(task, is_targeted):
    """The first 45 steps pass two checkpoints. Double precision keeps ties rare."""
    model, images = copy.deepcopy(network()).double(), task.images.double()
    task, seen = task_for(model, (images, task.labels), task.threat.norm), []
    task.model.dtype, attack = torch.float64, reference(task, [])
    theirs = attack.apgd_targeted if is_targeted else attack.apgd
    theirs.model = lambda images: seen.append(images.detach().clone()) or model(images)
    theirs.loss = "dlr-targeted" if is_targeted else "ce"
    theirs.y_target = (task.labels + 3) % 10
    theirs.init_hyperparam(images)
    theirs.attack_single_run(images, task.labels)

    loss, targets = (targeted_dlr, theirs.y_target) if is_targeted else (aimed_odds, task.labels)
    walk = APGDRun(task, theirs.eps, 100, images, task.goal, seen[0], loss, targets)
    last = [walk.advance(step)[0] for step in range(46)][-1]
    assert ((last - seen[45]).flatten(1).abs().amax(1) < 1e-5).float().mean() > 0.9


def test_targeted_dlr_equals_autoattacks(task):
    theirs, logits = reference(task, []).apgd_targeted, network()(task.images)
    theirs.y_target = (task.labels + 3) % 10
    expected = theirs.dlr_loss_targeted(logits, task.labels)
    torch.testing.assert_close(targeted_dlr(logits, task.labels, theirs.y_target), expected)


def test_the_checkpoints_are_the_papers():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.slow
def test_min_norm_is_as_small_as_foolboxs_fmn(task):
    theirs = (
        foolbox.attacks.LInfFMNAttack()
        if task.threat.norm == "linf"
        else foolbox.attacks.L2FMNAttack()
    )
    images, _, _ = theirs(
        foolbox.PyTorchModel(network(), (0, 1), device="cpu"),
        task.images,
        task.labels,
        epsilons=None,
    )
    radius = next(MinNorm().sweep(task, [1])).radius
    assert radius.median() <= 1.02 * task.threat.size(images - task.images).median()
