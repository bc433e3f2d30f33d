"""A plugin may take a built-in name, but is never passed off as the built-in."""

from pathlib import Path

import pytest

import harness
from harness.core.registry import ATTACKS, MODELS
from tests.support import KNOWN_DATA, counts, digits, known_model, linear_model, measure


class Idle(harness.Attack):
    """Changes nothing."""

    def perturb(self, task, eps):
        return task.images


def test_list_shows_the_plugin_and_says_so_until_the_plugin_gives_the_name_up(cli):
    Path("mine.py").write_text("import harness\nharness.register_model('CNN', lambda d: None)")
    outcome = cli("list models --plugin mine.py")
    assert "default surrogate" not in outcome.out
    assert "The model 'CNN' is the one from mine.py and" in outcome.err

    Path("mine.py").write_text("")
    outcome = cli("list models --plugin mine.py")
    assert "default surrogate" in outcome.out
    assert not outcome.err


def test_a_registry_is_restored_and_can_prefer_its_built_ins():
    with ATTACKS.temporary():
        harness.register_attack("pgd", Idle)
        with ATTACKS.unshadowed():
            assert ATTACKS.choose("pgd").entry.is_built_in
        assert ATTACKS.choose("pgd").entry.load() is Idle
    assert ATTACKS.choose("pgd").entry.is_built_in


def test_a_plugins_file_format_comes_before_a_built_in_one():
    harness.register_model("*.int8.onnx", lambda dataset, path: None)
    assert not MODELS.choose("net.int8.onnx").entry.is_built_in


def test_the_harnesss_own_class_under_another_built_in_name_is_a_plugin():
    harness.register_attack("apgd", ATTACKS.choose("fgsm").entry.source)
    assert [entry.name for entry in ATTACKS.shadowing] == ["apgd"]


@pytest.mark.slow
def test_the_report_neither_cites_nor_describes_the_built_in():
    harness.register_attack("apgd", Idle)
    harness.register_model("kcn", lambda dataset: known_model())
    results = harness.evaluate("kcn", KNOWN_DATA, attacks="apgd", eps=0.1)
    assert counts(results) == [8]
    cited = (results.path / "methods.bib").read_text()
    assert "croce2020reliable" not in cited
    assert "killian2019kernelized" not in cited
    report = (results.path / "report.md").read_text()
    assert "Changes nothing" in report
    assert "Auto-PGD" not in report


def test_the_preset_runs_the_plugin_and_keeps_the_built_in_for_its_own_options():
    harness.register_attack("multi-target", Idle)
    data = KNOWN_DATA[0][[2]], KNOWN_DATA[1][[2]]
    results = measure(known_model(), data, preset="standard", eps=0.1)
    attacks = results.manifest.entries[0].attacks
    is_built_in = {name: a.is_built_in for name, a in attacks.items() if "multi-target" in name}
    longer_search = "multi-target:classes=99,restarts=1,steps=36"
    assert is_built_in == {"multi-target": False, longer_search: True}


def test_a_run_notes_the_shadowed_name_and_keeps_the_built_in_default_surrogate():
    harness.register_model("cnn", lambda dataset: linear_model())
    results = measure("cnn", digits(), epochs=1, samples=10, eps=0.1)
    notes = " ".join(results.manifest.notes)
    assert "The model 'cnn' is the one from" in notes
    assert "on itself a transfer attack is white-box" not in notes
    assert counts(results, "fgsm-transfer") > counts(results, "fgsm")
