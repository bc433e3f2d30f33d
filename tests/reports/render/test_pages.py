"""Tests of the report in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import harness
from harness.analysis.results import select
from harness.reports.figures.plotting import model_colours
from tests.reports.names import CLASSES, MODELS

pytestmark = pytest.mark.slow

RUNS = ["wide", "joint", "binary", "many-classes"]
LINF = "#dataset=two&threat=linf&eps=0.1"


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
    """Open a copy with no files beside it. Any console message or request fails the test."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on(
        "request",
        lambda r: (
            r.url.startswith("data:") or r.url.endswith("alone.html") or problems.append(r.url)
        ),
    )

    def open_report(name, address=""):
        copy = Path(shutil.copy(reports / name / "report.html", f"{name}-alone.html"))
        page.goto(copy.absolute().as_uri() + address)
        return drawn(page)

    yield open_report
    page.close()
    assert problems == []


def drawn(page):
    page.wait_for_selector("body[data-charts=drawn]")
    return page


def column(page, table, number):
    return page.locator(f"#{table} tbody tr:visible td:nth-child({number})").all_inner_texts()


def shown(page):
    """Return the first visible element of each kind that follows the choices."""
    kinds = (
        "#verdict .verdict",
        "#verdict table",
        "#verdict .card",
        "#classes svg",
        "#classes table",
    )
    return [page.locator(f"{kind}:visible").first.inner_html() for kind in kinds]


@pytest.mark.parametrize("name", RUNS)
def test_nothing_overflows_on_a_desktop_a_phone_or_paper(visit, name):
    page = visit(name, LINF)
    for width, media in ((1280, "screen"), (360, "screen"), (718, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.locator(".chart:visible").count() == page.locator(".chart:has(svg):visible").count()


@pytest.mark.parametrize("address", ["", LINF])
def test_an_accessibility_check_finds_nothing_serious(visit, address):
    page = visit("joint", address)
    page.locator(".legend button:visible").first.click()
    # The dark scheme changes only the colours, so only the rules on colour run again.
    for scheme, rules in (("light", {}), ("dark", {"runOnly": ["cat.color"]})):
        page.emulate_media(color_scheme=scheme)
        options = {"resultTypes": ["violations"], **rules}
        found = Axe().run(drawn(page), options=options).response["violations"]
        assert [rule["id"] for rule in found if rule["impact"] in ("serious", "critical")] == []
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") is (scheme == "light")


def test_the_first_screen_has_the_verdict_its_trust_and_an_image(visit):
    page = visit("joint", LINF)
    trust = page.locator("#verdict .text:visible", has_text="How far to trust it")
    parts = (page.locator(".verdict:visible"), page.locator("#verdict .card:visible"), trust)
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert all(part.bounding_box()["y"] < 700 for part in parts), width
        assert "each pixel by up to 0.1, where black is 0" in page.inner_text("#verdict")
        assert "at ε = 0.1 pixel units" in page.inner_text("#verdict .card:visible")


def test_each_choice_drives_the_whole_page_and_lives_in_the_address(visit, reports):
    page, rows = visit("joint"), harness.load(reports / "joint").robustness
    assert "over all threats" in page.inner_text(".verdict:visible")
    assert not page.is_visible("#eps")
    page.select_option("#threat", "linf")
    for picker, value in (("dataset", "two"), ("eps", "0.03"), ("threat", "l2")):
        before = shown(drawn(page))
        page.select_option(f"#{picker}", value)
        assert all(map(str.__ne__, before, shown(drawn(page)))), picker
        choice = {name: page.input_value(f"#{name}") for name in ("dataset", "threat", "eps")}
        assert page.url.endswith(
            "#" + "&".join(f"{name}={value}" for name, value in choice.items())
        )
        row = select(
            rows, model="good", attack="worst-case", **choice | {"eps": float(choice["eps"])}
        )
        assert f"{row['accuracy'].item():.1%}" in page.inner_text("#verdict table:visible")
    last = shown(page)
    page.click("nav >> text=Classes")
    page.reload()
    assert shown(drawn(page))[0] == last[0]
    assert page.input_value("#threat") == "l2"
    page.evaluate("location.hash = 'dataset=gone&threat=linf&eps=7&sort=x'")
    page.wait_for_function("document.querySelector('#threat').value == 'linf'")
    assert page.input_value("#dataset") == "one"


def test_a_sort_order_is_by_value_and_survives_the_choices(visit):
    page = visit("wide")

    def values():
        return [float(text.partition("%")[0]) for text in column(page, "ranking-odd", 3)]

    page.click("#ranking-odd th:nth-child(3) button")
    assert values() == sorted(values())
    for change in (lambda: page.select_option("#eps", index=0), page.reload):
        change()
        assert values() == sorted(values())
        assert len(set(values())) > 2
    page.click("#ranking-odd th:nth-child(3) button")
    assert values() == sorted(values(), reverse=True)

    page.evaluate("document.querySelector('#headline-odd td:nth-child(2)').textContent = '–'")
    for _ in range(2):
        page.click("#headline-odd th:nth-child(2) button")
        assert column(page, "headline-odd", 2)[-1] == "–"

    page = visit("joint", LINF)
    for _ in range(2):
        page.click("#ranking-two-linf th:nth-child(1) button")
    page.select_option("#dataset", "one")
    page.select_option("#threat", "l2")
    assert column(page, "ranking-one-l2", 1) == ["worn", "good"]


def test_charts_give_values_on_hover_and_hide_models_by_keyboard(visit, reports):
    page, rows = visit("joint", LINF), harness.load(reports / "joint").robustness
    chart = page.locator("#accuracy .chart:visible").first
    points = chart.locator("svg .mark-symbol").last.locator("path")
    assert points.count() == 6
    points.nth(2).hover(force=True)
    row = select(rows, model="good", dataset="two", threat="linf", eps=0.1, attack="worst-case")
    words = page.inner_text("#vg-tooltip-element")
    assert f"Accuracy: {row['accuracy'].item():.1%}" in words
    assert "strongest attack: fgsm" in words
    chart.get_by_role("button", name="good").focus()
    page.keyboard.press("Enter")
    drawn(page)
    assert points.count() == 3
    assert page.url.endswith("hide=good")
    page.keyboard.press("Space")
    drawn(page)
    assert points.count() == 6
    page.focus("#eps")
    page.keyboard.press("ArrowUp")
    assert "eps=0.03" in page.url


def test_twelve_models_keep_colours_of_their_own(visit):
    page = visit("wide")
    lines = page.locator("#accuracy .chart").first.locator("svg .mark-line path")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        strokes = lines.evaluate_all("lines => lines.map(line => getComputedStyle(line).stroke)")
        assert len(set(strokes)) == 12, scheme
    as_hex = {"#{:02x}{:02x}{:02x}".format(*map(int, rgb[4:-1].split(","))) for rgb in strokes}
    assert as_hex == set(model_colours(MODELS).values())


def test_fragile_images_and_classes_are_those_of_the_results(visit, reports):
    page, results = visit("wide", "#eps=0.1"), harness.load(reports / "wide")
    rows = [row.split("\t") for row in page.locator("#fragile-odd tbody tr").all_inner_texts()]
    images = results.images.set_index(["model", "file"])
    assert len(rows) > 50
    for model, file, true, _, after, attack, _ in rows:
        image = images.loc[model, file]
        assert (true, after, attack) == (
            image["class"],
            CLASSES[image["attacked_prediction"]],
            image["attack"],
        )
    titles = page.locator("#fragile-images .card:visible figcaption").all_inner_texts()
    assert titles[0].startswith(f"{rows[0][0]} on {rows[0][1]}, of the class {rows[0][2]}")
    classes = results.classes
    assert column(page, "by-class-odd", 6) == [
        f"{value:.1%}" for value in classes["worst_case_accuracy"]
    ]
    mistaken_for = [text.rpartition(" (")[0] for text in column(page, "by-class-odd", 3)]
    assert mistaken_for == classes["turns_into"].fillna("").tolist()


def test_hostile_names_stay_text_on_the_page_and_in_markdown(visit, reports):
    page = visit("wide")
    assert column(page, "headline-odd", 1) == MODELS
    assert sorted(column(page, "ranking-odd", 1)) == sorted(MODELS)
    assert sorted(column(page, "mapping-odd", 1)) == sorted(CLASSES)
    chart = page.locator("#classes .chart")
    assert [text[2:] for text in chart.locator("button").all_inner_texts()] == MODELS
    chart.locator("svg .mark-symbol path").first.hover(force=True)
    assert page.inner_text("#vg-tooltip-element").split("\n")[:2] == [MODELS[0], CLASSES[0]]
    markdown = (
        MarkdownIt("commonmark").enable("table").render((reports / "wide/report.md").read_text())
    )
    page.set_content(markdown.replace('<img src="figures', '<br title="'))
    names = page.locator("table").first.locator("td:first-child").all_inner_texts()
    assert sorted(names) == sorted(MODELS)
