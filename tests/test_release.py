"""Tests of the package as users get it: from a wheel or a git URL, far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, results_json

pytestmark = pytest.mark.slow


def shell(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(*words):
    shell(sys.executable, "-m", "pip", *words, "--no-deps", "--quiet")


@pytest.fixture
def clone():
    """Copy the current files into a new repository, so that no build litters the checkout."""
    for name in shell(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if os.path.lexists(ROOT / name):
            Path("clone", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("clone", name), follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        shell("git", *command, cwd="clone")
    return Path("clone").absolute()


def contents(site):
    files = (file for file in Path(site, "harness").rglob("*.*") if file.suffix != ".pyc")
    return {file.relative_to(site): file.read_bytes() for file in files}


def test_a_wheel_and_a_git_url_install_alike_and_evaluate_the_main_jobs_models(clone):
    shell(sys.executable, "-m", "build", "--outdir", "dist", clone)
    pip("install", "--target", "site", *Path("dist").glob("*.whl"))
    pip("install", "--target", "from-git", f"git+{clone.as_uri()}")
    assert contents("site") == contents("from-git")
    assert {path.name for path in Path("site").iterdir() if "dist-info" not in path.name} == {
        "harness",
        "bin",
    }

    Path("project").mkdir()
    for name in ("models", "attacks", "reports"):
        Path("project", f"{name}.py").write_text("raise SystemExit('the wrong module')")
    site = Path("site").absolute()
    options = {"cwd": "project", "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in shell(
        sys.executable, "-c", "import harness.reports as r; print(r)", **options
    )
    assert "kcn-gp" in shell(site / "bin/advharness", "list", **options)
    command = "-m harness evaluate --models kcn capsnet --quick --epochs 8 --samples 3 --out run"
    # The first attacks break every image at this budget, so the slow ones have nothing to do.
    shell(sys.executable, *command.split(), "--eps", "0.6", **options)
    assert all(row["correct"] >= 2 for row in results_json("project/run")["clean"])
    page = Path("project/run/report.html").read_text()
    assert "data:image/png" in page
    assert "function sortTable" in page
    assert "window.vegaEmbed" in page
    assert "killian2019kernelized" in Path("project/run/methods.bib").read_text()


@pytest.mark.usefixtures("without_figures")
def test_an_installed_plugin_registers_through_entry_points(cli, monkeypatch):
    shutil.copytree(ROOT / "examples/plugin_package", "package")
    pip("install", "--target", "site", "./package")
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert cli("evaluate --models mlp --attacks brighten --eps 0.9 --out run").status == 0
    results = results_json("run")
    assert results["clean"][0]["accuracy"] > 0.85 > results["robustness"][0]["accuracy"]
