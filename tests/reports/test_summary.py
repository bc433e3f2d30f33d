"""`summary.md`, and what the report says of a series of checkpoints."""

from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import harness
from harness.records.folder import RunFolder
from harness.reports.render.writing import write_reports
from harness.reports.run_report import dataset_views, summary
from harness.reports.sections import checkpoints
from tests.support import Wrapped, digits, exactly_robust, first, linear_model, measure

pytestmark = pytest.mark.slow


def data():
    return first(digits()["test"], 100)


def shown(results):
    """Return the summary as a reader sees it, and the kinds of its inline markup."""
    write_reports(results)
    tokens = (
        MarkdownIt("js-default").enable("table").parse(Path(results.path, "summary.md").read_text())
    )
    inline = [child for token in tokens for child in token.children or ()]
    return "".join(token.content for token in inline), {token.type for token in inline}


def save_series(noises):
    """Save checkpoints with this much noise in their weights, and return their robust accuracy."""
    robust = []
    for epoch, noise in enumerate(noises, 1):
        model, generator = linear_model(), torch.Generator().manual_seed(0)
        model[1].weight.data += noise * torch.randn(10, 144, generator=generator)
        torch.save(model.state_dict(), f"epoch{epoch}.pt")
        robust.append(exactly_robust(model, *data(), 0.05).mean())
    return robust


@pytest.mark.usefixtures("without_figures")
def test_it_has_the_verdict_and_every_kind_of_warning_with_names_as_text():
    name = "<b>*a*|[x](y) `z` @team #1"
    broken = Wrapped(linear_model(), lambda net, x: 1 / 0)
    results = measure({name: linear_model(), "broken": broken}, data(), eps=0.05, attacks="fgsm")
    RunFolder(results.path).mark_outdated()
    text, markup = shown(results)
    assert markup == {"text", "strong_open", "strong_close"}
    assert "@team" not in text
    text = text.replace("\N{WORD JOINER}", "")
    assert name in text
    assert summary(dataset_views(results)[0])[0][0].text in text
    assert "outdated" in text
    serious = results.findings.query("severity != 'info'")
    assert "error" in set(serious["severity"])
    assert all(message.partition(". ")[0] in text for message in serious["message"])


@pytest.mark.usefixtures("without_figures")
def test_a_long_series_stays_short_and_keeps_its_best_and_last():
    robust = save_series([5, 0.9, 0.8, 0.7, 0.6, 0.5, 0, 0.4, 0.45, 0.55, 0.65, 1])
    results = measure(
        linear_model(), data(), weights="*.pt", eps=0.05, attacks="multi-target:steps=3"
    )
    text, _ = shown(results)
    assert "epoch7 is the best" in text
    assert f"robust accuracy of {max(robust):.1%} (" in text
    assert "biased" in text
    lines = Path(results.path, "summary.md").read_text().splitlines()
    assert len(lines) < 35
    assert any(line.startswith("| m@epoch12") for line in lines)


@pytest.mark.parametrize("threats", [["linf:0.05"], ["linf:0.05", "l2:0.01"]])
def test_the_curve_is_drawn_from_the_stored_run(threats):
    robust = save_series([0.6, 0, 0.3])
    run = measure(linear_model(), data(), weights="*.pt", threats=threats, attacks="multi-target")
    for file in Path().glob("*.pt"):
        file.unlink()
    chart, figure = checkpoints.blocks(dataset_views(harness.load(run.path))[0])
    (panel,) = chart.panels
    assert (panel.x, panel.rule) == (["epoch1", "epoch2", "epoch3"], "epoch2")
    assert panel.series[0].y == robust
    assert panel.series[1].y == run.clean["accuracy"].tolist()
    assert figure.png
