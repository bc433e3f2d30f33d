"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast

import pytest

import harness
from harness import toolkit
from harness.core.registry import ATTACKS, THREATS
from harness.core.task_names import TASKS
from tests.support import ROOT

PUBLIC = {"harness": harness.__all__, "harness.toolkit": toolkit.__all__}
PLUGIN_FOLDERS = ("attacks", "models", "harness/threats")
MAY_COMPARE_NAMES = (
    "attacks",
    "harness/threats",
    "harness/protocol/presets.py",
    "harness/config/migration.py",
    "harness/records/migration.py",  # format 1 stored nothing but names
)


def nodes_in(*folders):
    for file in sorted({f.resolve() for folder in folders for f in (ROOT / folder).rglob("*.py")}):
        for node in ast.walk(ast.parse(file.read_text())):
            yield file.relative_to(ROOT.resolve()).as_posix(), node


@pytest.mark.slow
@pytest.mark.parametrize("folder", PLUGIN_FOLDERS)
def test_built_ins_import_only_what_a_plugin_may(folder):
    own = (f"harness.{folder.rpartition('/')[2]}.",)
    own += ("harness.threats.",) * (folder == "attacks")  # an attack may name its threat's class
    imported = [
        (file, getattr(node, "module", None) or alias.name, alias.name)
        for file, node in nodes_in(folder)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    ours = [item for item in imported if item[1].partition(".")[0] == "harness"]
    assert ours
    for file, module, name in ours:
        assert module.startswith(own) or name in PUBLIC.get(module, ()), (file, module, name)


@pytest.mark.slow
def test_no_code_compares_the_name_of_a_threat_or_an_attack():
    names = {entry.name for registry in (ATTACKS, THREATS) for entry in registry.entries.values()}
    comparing = {
        file
        for file, node in nodes_in("harness", "models", "reports")
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    }
    assert "harness/protocol/presets.py" in comparing
    assert not [file for file in comparing if not file.startswith(MAY_COMPARE_NAMES)]


@pytest.mark.slow
def test_only_a_tasks_own_folder_compares_its_name():
    comparing = {
        file
        for file, node in nodes_in("harness", "attacks", "models", "reports")
        if isinstance(node, ast.Compare | ast.MatchValue)
        for part in ast.walk(node)
        if (isinstance(part, ast.Constant) and part.value in TASKS)
        or getattr(part, "id", "") == "CLASSIFICATION"
    }
    # Loaders that multi-label models share with classifiers read sigmoids and refuse CLIP.
    assert {file for file in comparing if not file.startswith("harness/tasks/")} == {
        "models/onnx/adapter.py",
        "models/hubs/hugging_face.py",
    }
