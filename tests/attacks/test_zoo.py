"""Known answers on classifiers that other people trained.

HARNESS_ZOO names the folder with their weights and `zoo.py`, the plugin that registers them.
MNIST must be on disk already, where the harness keeps it outside the tests.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from harness.data.loading import Loader
from tests.support import counts, measure

ZOO = os.environ.get("HARNESS_ZOO")
PLUGIN = str(Path(ZOO or "", "zoo.py").resolve())
USERS_DATA = os.environ.get("HARNESS_DATA")
pytestmark = pytest.mark.skipif(not ZOO, reason="needs the folder HARNESS_ZOO")


@pytest.fixture
def mnist(monkeypatch):
    if USERS_DATA:
        monkeypatch.setenv("HARNESS_DATA", USERS_DATA)
    else:
        monkeypatch.delenv("HARNESS_DATA")
    split = Loader().load("mnist").test
    return lambda count: (split.read(np.arange(count)), split.labels[:count])


@pytest.mark.parametrize(("model", "autoattack"), [("mnist-cnn-a-adv", 47), ("wk17a", 13)])
def test_in_l2_fab_alone_leaves_no_more_than_all_of_autoattack(mnist, model, autoattack):
    results = measure(model, mnist(100), plugin=[PLUGIN], attacks="fab", norm="l2", eps=1.5)
    assert counts(results)[0] <= autoattack


def test_in_linf_apgd_leaves_exactly_the_images_that_are_proved_robust(mnist):
    """MIPVerify (Tjeng, Xiao and Tedrake, 2019) proves 476 of the first 500."""
    results = measure("wk17a", mnist(500), plugin=[PLUGIN], attacks="apgd", eps=0.1)
    assert counts(results) == [476]
