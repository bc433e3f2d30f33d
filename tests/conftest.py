import gc
import os
import tempfile
from functools import partialmethod, wraps

import pytest
import torch
from hypothesis import settings

from harness.attacks.decision_based.rays import RayS
from harness.attacks.gradient.apgd import APGD
from harness.attacks.gradient.fab import FAB
from harness.attacks.gradient.fab_fmn import FABThenFMN
from harness.attacks.gradient.multi_target import MultiTarget
from harness.attacks.gradient.shrinking_pgd import ShrinkingPGD
from harness.attacks.score_based.patch_rs import PatchRS
from harness.attacks.score_based.sparse_rs import SparseRS
from harness.attacks.score_based.square import Square
from harness.cli.main import keep_freed_memory, main
from harness.core.registry import ATTACKS, MODELS, THREATS
from tests.support import Outcome

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import onnxruntime before the harness does
keep_freed_memory()
gc.set_threshold(50_000)  # By default, Python keeps searching the libraries' objects for cycles.


_SLOWEST = (
    "test_docs.py",
    "test_main_job.py",
    "test_reproduce.py",
    "test_release.py",
    "test_pages.py",
)


def pytest_collection_modifyitems(items):
    """The slowest files come first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in _SLOWEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_folders():
    """No test reads the user's data or weights, downloads a data set, or waits for a retry."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_DATA", f"{folder}/data")
        patch.setenv("HARNESS_CACHE", f"{folder}/cache")
        patch.setenv("HARNESS_OFFLINE", "1")
        patch.setattr("harness.core.inference.service.RETRY_PAUSES", lambda _: 0)
        yield


@pytest.fixture(autouse=True)
def _own_registry_and_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with MODELS.temporary(), ATTACKS.temporary(), THREATS.temporary():
        yield


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def without_figures(monkeypatch):
    """For tests of other things: drawing takes most of a small run's time."""
    monkeypatch.setattr("harness.reports.render.writing.run_document", lambda results: None)
    monkeypatch.setattr("harness.reports.render.writing.write_document", lambda *_: None)


@pytest.fixture
def few_queries(monkeypatch):
    """Shorten the query attacks of a preset, which otherwise take most of a small run's time."""
    for attack, queries in {Square: 200, SparseRS: 200, PatchRS: 200, RayS: 2000}.items():
        monkeypatch.setattr(attack, "__init__", partialmethod(attack.__init__, queries=queries))


@pytest.fixture
def few_steps(monkeypatch):
    """Shorten the full gradient attacks of a preset, for models that need few steps."""
    for attack in APGD, FAB, FABThenFMN, MultiTarget, ShrinkingPGD:
        monkeypatch.setattr(attack, "__init__", with_default_steps(attack.__init__, 18))


def with_default_steps(init, default):
    @wraps(init)
    def shortened(self, steps=default, *arguments, **options):
        init(self, steps, *arguments, **options)

    return shortened
