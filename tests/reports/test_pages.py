"""The report in a real browser, and hostile names in every format."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from torch import nn

import harness
from harness.reports.document import Table
from harness.reports.formatting import latex_table

HOSTILE = ["<script>alert(1)</script>", "a|b", "$x^$", "=1+1", "../x", "_under", '"><img src=x>']


def linear(seed, classes):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, classes))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, images = (
        tmp_path_factory.mktemp("reports"),
        np.random.default_rng(0).random((1000, 4, 4)),
    )
    for name in ("one", "two"):
        np.savez(folder / name, x=images[:70] ** len(name), y=HOSTILE * 10)
    names = [*HOSTILE, "a-very-long-name-" * 5, *"wxyz"]
    runs = {
        "wide": ({name: linear(at, 7) for at, name in enumerate(names)}, folder / "one.npz"),
        "two-sets": (linear(0, 7), [folder / "one.npz", folder / "two.npz"]),
        "binary": (linear(0, 2), (images[:3], [0, 1, 0])),
        "many-classes": (linear(0, 1000), (images, np.arange(1000))),
    }
    for name, (models, data) in runs.items():
        harness.evaluate(
            models, data, eps="2/255 0.1", attacks=["fgsm", "noise"], out=folder / name, quiet=True
        )
    return folder


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def visit(browser, reports):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on(
        "request",
        lambda r: (
            r.url.startswith("data:") or r.url.endswith("alone.html") or trouble.append(r.url)
        ),
    )

    def open_report(name):
        page.goto(
            Path(shutil.copy(reports / name / "report.html", "alone.html")).absolute().as_uri()
        )
        return page

    yield open_report
    page.close()
    assert trouble == []


@pytest.mark.parametrize("name", ["wide", "two-sets", "binary", "many-classes"])
def test_nothing_overflows_on_a_desktop_a_phone_or_paper(visit, name):
    page = visit(name)
    for width, media in ((1280, "screen"), (360, "screen"), (718, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


def test_the_pickers_choose_data_set_and_budget(visit):
    page = visit("two-sets")
    page.select_option("#dataset", "two")
    assert not page.is_visible("#attacks-one")
    for words in ("2/255 pixel units", "0.1 pixel units"):
        page.locator(".eps:visible").select_option(label=words)
        assert (
            page.locator("#attacks-two tbody tr:visible td:nth-child(3)").all_inner_texts()
            == [words] * 3
        )


def test_tables_sort_by_value(visit):
    page = visit("wide")
    for falling in (False, True):
        page.click("#headline-one th:nth-child(2) button")
        values = [
            float(text.partition("%")[0])
            for text in page.locator("#headline-one td:nth-child(2)").all_inner_texts()
        ]
        assert values == sorted(values, reverse=falling)
        assert len(set(values)) > 2


def test_hostile_names_stay_text_and_pick_no_path(visit, reports):
    page, run = visit("wide"), reports / "wide"
    assert page.locator("#headline-one td:first-child").all_inner_texts()[:7] == HOSTILE
    assert page.locator("#mapping-one td:first-child").all_inner_texts() == sorted(HOSTILE)
    page.set_content(
        MarkdownIt("commonmark")
        .enable("table")
        .render((run / "report.md").read_text())
        .replace('<img src="figures', '<br title="')
    )
    assert page.locator("table").first.locator("td:first-child").all_inner_texts()[:7] == HOSTILE
    for table in run.glob("tables/*.csv"):
        assert "=1+1" not in pd.read_csv(table, header=None, dtype=str).to_numpy()
    assert len(list(run.glob("figures/gallery-*.png"))) == 12
    assert len(list(reports.iterdir())) == 6


def test_latex_is_booktabs_with_everything_escaped():
    table = Table("t", "Caption", ["Model", "ε = 0.3 σ"], [["a_b&$x$", "9% (1–2)"]])
    assert latex_table(table).splitlines()[1:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Model & $\varepsilon$ = 0.3 $\sigma$ \\",
        r"\midrule",
        r"a\_b\&\$x\$ & 9\% (1--2) \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
