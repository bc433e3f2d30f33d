"""Reruns that are refused or interrupted, and `verify` on another person's run."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.cli.evaluate import note_refusal
from harness.core.registry import MODELS
from harness.records.folder import RunFolder
from harness.records.replay import agrees
from tests.support import KNOWN_DATA, KNOWN_PLUGIN, KNOWN_RUN, counts, measure, write_known

pytestmark = pytest.mark.usefixtures("without_figures")
RUN = f"{KNOWN_RUN} --attacks fgsm --eps 0.1"
GATE = "gate run --min-clean 0.5"


def brightness(images):
    return images.mean((1, 2, 3))


def refused_in_python(cli):
    with pytest.raises(harness.InputError, match="Pass names in a list"):
        harness.evaluate({"a": "b"}, out="run")


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*.*")}


@pytest.fixture
def finished(cli):
    write_known()
    assert cli(f"{RUN} --out run").status == cli(GATE).status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "refuse",
    [
        lambda cli: cli(f"{RUN} --dataset absent.npz --out run").refused("absent"),
        lambda cli: cli(f"{RUN} --samples 0 --out run").refused("samples"),
        lambda cli: cli("evaluate --config broken.toml").refused("broken.toml"),
        lambda cli: cli("evaluate --epps 0.1 --out run"),
        refused_in_python,
    ],
)
def test_no_gate_passes_after_a_refused_rerun(cli, finished, refuse):
    Path("broken.toml").write_text('eps = [\nout = "run"\n')
    before = contents()
    refuse(cli)

    assert cli(GATE).status == 1
    assert contents() == before
    assert counts(harness.load("run")) == [4]


def test_a_dry_run_leaves_no_mark(cli, finished):
    cli(f"{RUN} --samples 0 --out run --dry-run").refused("samples")
    cli(f"{RUN} --seed 1 --out run --dry-run").refused("different run")
    note_refusal(["evaluate", "--epps", "--dry-run", "--out", "run"])
    assert cli(GATE).status == 0


def test_a_plan_that_is_refused_under_fresh_costs_no_record():
    options = {"attacks": "square:queries=20", "eps": 0.1, "out": "run"}
    wanted = counts(measure({"f": brightness}, KNOWN_DATA, **options))
    with pytest.raises(harness.InputError, match="needs at least"):
        measure({"f": brightness}, KNOWN_DATA, fresh=True, max_queries=500, **options)
    assert counts(harness.load("run")) == wanted


@pytest.mark.slow
def test_an_interrupted_extension_leaves_the_finished_run_readable(cli, finished):
    @harness.register_attack("stop")
    class Stop(harness.Attack):
        def perturb(self, task, eps):
            raise KeyboardInterrupt

    config = Path("run/config.toml").read_text()
    assert cli(f"{RUN} --eps 0.2 --attacks stop --out run").status == 130

    assert counts(harness.load("run")) == [4]
    assert Path("run/config.toml").read_text() == config
    assert cli(GATE).status == 1
    assert cli(f"{RUN} --out run").status == cli(GATE).status == 0


def test_verify_imports_only_what_plugin_names(cli):
    write_known()
    Path("known.py").write_text(f"open('imported', 'w').close()\n{KNOWN_PLUGIN}")
    cli(f"{RUN} --save-adversarial --out run")
    Path("imported").unlink()
    MODELS.forget(MODELS.choose("known").entry.module)

    cli("verify run").refused("known.py", "--plugin")
    assert not Path("imported").exists()
    assert cli("verify run --plugin known.py").status == 0


@pytest.mark.slow
def test_verify_covers_the_main_jobs_fgsm(cli):
    write_known()
    cli(f"{RUN} --save-adversarial --out run")
    shutil.copytree("run", "copy")
    Path("copy").rename("run/paper")
    folder = RunFolder("run")
    manifest = folder.manifest()
    manifest.has_paper_run = True
    folder.save_manifest(manifest)
    assert cli("verify run --plugin known.py").status == 0

    next(Path("run/paper/adversarial").iterdir()).write_bytes(b"")
    outcome = cli("verify run --plugin known.py")
    assert (outcome.status, "FAIL  paper/" in outcome.out) == (1, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--eps", *np.linspace(0, 1, 2000)], "2,000 budgets are too many"),
        (["--threats", *(f"linf:{n}/9999" for n in range(1001))], "1,001 budgets are too many"),
        (["--norm", "l2", "--certify", f"smoothing:draws={10**12}"], "at most 10,000,000"),
    ],
)
def test_a_run_that_could_never_end_is_refused(cli, options, words):
    write_known()
    cli(KNOWN_RUN, *options).refused(words)


def test_only_on_cuda_may_a_replay_take_a_few_more_passes():
    stored, near, far = ({"passes": np.array(count)} for count in (1000, 1030, 1500))
    assert agrees(stored, near, "cuda")
    assert not agrees(stored, near, "cpu")
    assert not agrees(stored, far, "cuda")
