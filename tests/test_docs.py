"""The docs' commands. Blocks marked `sh` or `python` are run, in order. Blocks marked `bash`
need hours, real data or other machines, so their options are only checked."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from harness.cli.main import _parse, main
from harness.cli.options import read_settings
from tests.support import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
PREFIX = "python -m harness "


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_work_and_links_lead_somewhere(page):
    shutil.copytree(ROOT / "examples", "examples")
    for language, text in blocks(page):
        if language == "python":
            exec(text, {"__name__": __name__})
        elif language == "toml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        for line in text.replace("\\\n", "").splitlines():
            words = shlex.split(line.partition(PREFIX)[2], comments=True)
            if language == "sh" and words:
                assert main(words) == 0, line
            elif language == "sh":
                runpy.run_path(line.removeprefix("python "))
            elif words and language != "python":
                read_settings(_parse(words))
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f"\n{command}\n" in (ROOT / "README.md").read_text()
