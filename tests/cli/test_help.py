import re
from dataclasses import fields

import pytest

from harness.cli.main import main
from harness.config.settings import Settings, flag


def help_text(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    return capsys.readouterr().out


def flags_in(text):
    return re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)


def test_evaluate_shows_examples_then_the_common_flags_then_every_other_setting(capsys):
    text = help_text(capsys, "evaluate")
    examples, _, options = text.partition("common options:")
    assert "advharness evaluate --models cnn" in examples
    common = flags_in(options.partition("\n\n")[0])
    assert common[:2] == ["--models", "--dataset"]
    assert len(common) <= 13
    settings = [flag(field.name) for field in fields(Settings)]
    assert sorted(flags_in(text)) == sorted([*settings, "--config", "--dry-run", "--debug"])


@pytest.mark.parametrize(
    "command",
    ["harden", "train", "report", "reproduce", "list", "check", "compare", "gate", "verify"],
)
def test_every_command_has_help_that_fits_a_narrow_terminal(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "60")
    assert help_text(capsys, command).startswith(f"usage: advharness {command}")
