"""The docs' commands. Blocks marked `sh` or `python` are run, in order. Blocks marked `bash`
need hours, real data or other machines, so their options are only checked."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import harness
from harness import toolkit
from harness.analysis.findings.rules import RULES
from harness.cli.main import main, parse_arguments
from harness.cli.options import read_settings
from harness.config.settings import HardenSettings, Settings
from harness.core.registry import MODELS
from tests.support import KNOWN_DATA, ROOT, known_model, task_for

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
PREFIX = "python -m harness "
KINDS = {"harden": HardenSettings}
TUTORIAL_SAMPLES = {"evaluate": ["--samples", "4"], "harden": ["--samples", "30"]}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures", "few_queries", "few_steps")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_work(page, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend("examples/tutorial")  # as running a script in that folder does
    for language, text in blocks(page):
        if language == "python":
            exec(text, {"__name__": __name__})
        elif language == "toml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        for line in text.replace("\\\n", "").splitlines():
            words = shlex.split(line.partition(PREFIX)[2], comments=True)
            if language == "sh" and words:
                if page.name == "tutorial.md":  # all of its images would take minutes
                    words += TUTORIAL_SAMPLES.get(words[0], [])
                with MODELS.temporary():  # each command has a process of its own
                    assert main(words) == 0, line
            elif language == "sh":
                with MODELS.temporary():  # and so has a script
                    runpy.run_path(line.removeprefix("python "))
            elif words and language != "python":
                read_settings(parse_arguments(words), KINDS.get(words[0], Settings))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    for path in re.findall(r"`((?:harness|attacks|reports|tests)/[\w/.]*)`", text):
        assert (ROOT / path).exists(), path


def test_the_tutorial_and_the_task_pages_stay_short():
    pages = [ROOT / "docs/tutorial.md", *ROOT.glob("docs/tasks/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 8000


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f"\n{command}\n" in (ROOT / "README.md").read_text()


def rows_of(text):
    """Each table row's code spans in the first cell, and its other cells."""
    for line in re.findall(r"^\| (`.*) \|$", text, re.MULTILINE):
        first, *others = (cell.strip() for cell in line.split("|"))
        yield re.findall("`(.+?)`", first), others


def test_the_list_of_findings_is_that_of_the_code():
    text = (ROOT / "docs/reference/report.md").read_text().partition("## Findings")[2]
    text = text.partition("\n## ")[0]
    listed = {code: (row[0], row[1] == "yes") for codes, row in rows_of(text) for code in codes}
    assert listed == {code: (rule.severity, rule.masking) for code, rule in RULES.items()}


def test_the_python_reference_has_every_public_name_with_its_arguments():
    public = {name: getattr(part, name) for part in (harness, toolkit) for name in part.__all__}
    roots, listed = public | {"task": task_for(known_model(), KNOWN_DATA)}, {"AttackTask"}
    for spans, _ in rows_of((ROOT / "docs/reference/python.md").read_text()):
        for path, bracket, arguments in (span.partition("(") for span in spans):
            root, *members = path.split(".")
            listed.add(root)
            found = roots[root]
            for member in members:
                is_field = member in getattr(found, "__dataclass_fields__", ())
                found = getattr(found, member, None) if is_field else getattr(found, member)
            if bracket:
                names = [name for name in inspect.signature(found).parameters if name != "self"]
                assert names == re.findall(r"\w+", arguments), path
    assert listed == set(roots)
