"""Tests of the report in a real browser."""

import functools
import os
import re
import shutil
from collections import Counter
from urllib.parse import quote

import pytest
from axe_playwright_python.sync_playwright import Axe
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from harness.analysis.results import select
from harness.reports.figures.plotting import model_colours
from tests.reports.names import CLASSES, MODELS

pytestmark = pytest.mark.slow

RUNS = ["wide", "joint", "binary", "many-classes"]
LINF = "#dataset=two&threat=linf&eps=0.1"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 800}
START_AGAIN = """address => {
    history.replaceState(null, "", address || "#");
    dispatchEvent(new Event("hashchange"));
    scrollTo(0, 0);
}"""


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


@pytest.fixture(scope="module")
def problems():
    return []


@pytest.fixture(scope="module")
def page_of(browser, reports, problems, tmp_path_factory):
    """Return the one page of a run, since loading it costs more than most tests do."""

    @functools.cache
    def load(name):
        page = browser.new_page(viewport=DESKTOP, has_touch=True)
        alone = tmp_path_factory.mktemp("page") / "alone.html"
        address = shutil.copy(reports / name / "report.html", alone).as_uri()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda r: r.url.startswith(("data:", address)) or problems.append(r.url))
        page.goto(address)
        return page

    return load


@pytest.fixture
def visit(page_of, problems):
    """Open a copy with no files beside it. Any console message or request fails the test."""

    def open_report(name, address="", size=DESKTOP):
        page = page_of(name)
        page.emulate_media(media="screen", color_scheme="light")
        page.evaluate(START_AGAIN, address)
        return resized(page, size)

    problems.clear()
    yield open_report
    assert problems == []


def resized(page, size):
    page.set_viewport_size(size)
    page.evaluate("new Promise(requestAnimationFrame)")
    return drawn(page)


def centre(locator):
    """Return a point to click or tap as a person does, with none of Playwright's own scrolling."""
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def top(page, selector):
    return page.locator(selector).bounding_box()["y"]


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
    # The charts are not awaited at each width, because they must fit before they are redrawn too.
    for width, media in ((360, "screen"), (718, "print"), (1280, "screen")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.locator(".chart:visible").count() == page.locator(".chart:has(svg):visible").count()


@pytest.mark.parametrize("name", RUNS)
def test_no_two_elements_share_an_id(visit, name):
    ids = visit(name).locator("[id]:not(svg *)").evaluate_all("all => all.map(e => e.id)")
    assert [key for key, count in Counter(ids).items() if count > 1] == []


def test_an_accessibility_check_finds_nothing_serious(visit):
    page = visit("joint", f"{LINF}&hide=worn")
    page.click("#model-count")
    # One row of a table stands for all, and the dark scheme changes only the colours.
    context = {"exclude": ["svg", "tbody tr + tr", "[hidden]"]}
    for scheme, rules in (("light", {}), ("dark", {"runOnly": ["cat.color"]})):
        page.emulate_media(color_scheme=scheme)
        options = {"resultTypes": ["violations"], **rules}
        found = Axe().run(page, context, options).response["violations"]
        assert [rule["id"] for rule in found if rule["impact"] in ("serious", "critical")] == []
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") is (scheme == "light")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_the_first_screen_has_the_verdict_its_trust_and_an_image(visit, size):
    page = visit("joint", LINF, size)
    trust = page.locator("#verdict .text:visible", has_text="How far to trust it")
    parts = (page.locator(".verdict:visible"), page.locator("#verdict .card:visible"), trust)
    assert all(part.bounding_box()["y"] < 700 for part in parts)
    assert "each pixel by up to 0.1, where black is 0" in page.inner_text("#verdict")
    assert "at ε = 0.1 pixel units" in page.inner_text("#verdict .card:visible")


def test_the_page_stays_where_it_is_while_the_reader_chooses(visit):
    page = visit("joint", LINF)
    page.click("nav >> text=Classes")
    before = top(page, "#classes")
    page.mouse.click(*centre(page.locator("#eps")))
    page.keyboard.press("Escape")
    assert top(page, "#classes") == before
    for picker, value in (("eps", "0.03"), ("dataset", "one"), ("threat", "")):
        page.select_option(f"#{picker}", value)
        assert top(drawn(page), "#classes") == pytest.approx(before, abs=2), picker


def test_findings_follow_the_choice(visit):
    page = visit("joint", "#dataset=two&threat=l2")
    assert "on two under ℓ2" in page.inner_text("#findings")
    assert "on one" not in page.inner_text("#findings")
    assert "under ℓ2" not in visit("joint", LINF).inner_text("#findings")


def test_all_threats_have_fragile_images_and_classes_that_an_address_reaches(visit, results_of):
    page, results = visit("joint"), results_of("joint")
    page.evaluate("location.hash = 'classes'")
    page.reload()
    assert 0 < top(drawn(page), "#classes") < 100
    contents = page.locator("nav a:visible").all_inner_texts()
    assert {"Fragile images", "Classes"} <= set(contents)
    assert "under contrast" in page.inner_text("#fragile-images .album:visible")
    images = select(results.images, dataset="one", model="good", threat="contrast")
    rows = [row.split("\t") for row in page.locator("#fragile-one tr").all_inner_texts()]
    listed = [int(row[2].split()[1]) for row in rows if row[:2] == ["good", "contrast"]]
    assert images.set_index("index")["eps"][listed].tolist() == [1, 1, 1]
    classes = select(results.classes, dataset="one", model="worn", threat="contrast")
    weakest = classes["worst_case_accuracy"].nsmallest(3)
    assert column(page, "weakest-classes-one", 7)[-3:] == [f"{value:.1%}" for value in weakest]


def test_each_choice_drives_the_whole_page_and_lives_in_the_address(visit, results_of):
    page, rows = visit("joint"), results_of("joint").robustness
    assert "the 3 threats together" in page.inner_text(".verdict:visible")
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
    address = "#" + page.url.partition("#")[2]
    assert shown(visit("joint", LINF))[0] != last[0]
    assert shown(visit("joint", address))[0] == last[0]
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
    page.select_option("#eps", index=0)
    assert values() == sorted(values())
    assert len(set(values())) > 2
    assert "sort=3" in page.url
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
    address = "#" + page.url.partition("#")[2]
    assert column(visit("joint", "#threat=l2"), "ranking-one-l2", 1) == ["good", "worn"]
    assert column(visit("joint", address), "ranking-one-l2", 1) == ["worn", "good"]


def test_budgets_sort_by_value_and_attacks_by_name(visit):
    page = visit("joint")
    page.click("#threats-one th:nth-child(2) button")
    budgets = [text.split()[0] for text in column(page, "threats-one", 2)[:6]]
    assert budgets == ["0.03", "0.1", "0.5", "1", "3", "20"]
    page, orders = visit("joint", LINF), []
    for _ in range(2):
        page.click("#ranking-two-linf th:last-child button")
        orders.append(page.locator("#ranking-two-linf td:last-child").all_inner_texts())
    assert orders[0] == sorted(set(orders[0])) == orders[1][::-1]


@pytest.mark.parametrize("is_tap", [False, True], ids=["hover", "tap"])
def test_a_point_gives_every_model_at_its_budget(visit, results_of, is_tap):
    page, rows = visit("wide"), results_of("wide").robustness
    chart = page.locator("#accuracy .chart").first
    chart.scroll_into_view_if_needed()
    point_at = page.touchscreen.tap if is_tap else page.mouse.move
    for i, eps in ((1, 2 / 255), (2, 0.1)):
        point_at(*centre(chart.locator("svg .mark-symbol path").nth(i)))
        worst = select(rows, eps=eps, attack="worst-case").to_dict("records")
        assert page.locator("#values p:not(.caption):visible").all_inner_texts() == [
            f"{r['model']}: {r['accuracy']:.1%} ({r['low']:.1%} to {r['high']:.1%})"
            + (f", strongest attack: {r['strongest']}" if isinstance(r["strongest"], str) else "")
            for r in worst
        ]
    point_at(5, 400)
    assert not page.is_visible("#values")


def test_the_keyboard_hides_a_model_and_chooses_a_budget(visit):
    page = visit("joint", LINF)
    chart = page.locator("#accuracy .chart:visible").first
    points = chart.locator("svg .mark-symbol path")
    assert points.count() == 6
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


def test_the_model_filter_drives_tables_pictures_and_charts(visit):
    page, kept = visit("wide"), MODELS[-2:]
    cards, bands = page.locator("#gallery .card:visible"), page.locator("#accuracy .mark-area")
    assert (cards.count(), bands.count()) == (6, 0)
    page.click("#gallery .more:visible")
    assert cards.count() > 12
    page.click("#gallery .more:visible")
    page.click("#model-count")
    page.click("#model-filter >> text=None")
    for name in kept:
        page.locator("#model-filter input").nth(MODELS.index(name)).check()
    page.keyboard.press("Escape")
    assert drawn(page).inner_text("#model-count") == "2 of 12"
    assert column(page, "headline-odd", 1) == kept
    assert page.locator("#mapping-odd th:visible").all_inner_texts() == ["Class", *kept]
    assert set(cards.locator("b").all_inner_texts()) == set(kept)
    titles = page.locator(".histograms .panels p:visible").all_inner_texts()
    assert titles == [f"{name}: max-softmax" for name in kept]
    assert bands.count() > 0
    # The notes on a detector are about the first model alone, and one on weak attacks is about all.
    assert "signal l2" not in page.inner_text("#findings")
    assert page.locator("#findings .info:visible").count() == 1


def test_on_a_phone_headings_names_and_the_main_column_stay_while_a_table_scrolls(visit):
    page = visit("wide", "&".join(["#eps=0.1", *(f"hide={quote(m)}" for m in MODELS[3:])]), PHONE)
    table = page.locator("#thresholds-odd")
    box = table.locator(".scroll")
    assert table.get_attribute("data-more") == "rows and columns"
    assert table.locator("th.main").inner_text() == "Wrong and unflagged"
    for offset in (0, 200):
        box.evaluate("(box, offset) => box.scrollTo(offset, offset)", offset)
        frame = box.bounding_box()
        assert frame["height"] < PHONE["height"]
        for cell in ("th:first-child", "th.main", "td:first-child", "td.main"):
            edges = table.locator(cell).first.bounding_box()
            assert 0 <= edges["x"] <= PHONE["width"] - edges["width"], cell
        assert table.locator("th").first.bounding_box()["y"] == pytest.approx(frame["y"], abs=1)


def test_detection_has_filled_histograms_and_the_aucs_of_the_results(visit, results_of):
    page, rows = visit("wide", "#eps=0.1"), results_of("wide").detection
    histogram = page.locator(".histograms .plot").first
    assert histogram.bounding_box()["width"] > 400
    areas = histogram.locator(".mark-area path")
    assert len(set(areas.evaluate_all("all => all.map(a => getComputedStyle(a).fill)"))) == 2
    assert "1 − top probability" in page.locator(".histograms .plot").nth(1).text_content()
    # This model's l2 is its own, and so is not the reconstruction error of the capsule models.
    assert "“l2” is defined by the model's own code." in page.inner_text("#detection")
    aucs = select(rows, attack="fgsm", signal="max-softmax", eps=0.1)["auc"]
    remarks = page.locator(".curves .plot").nth(1).locator(".remarks span").all_inner_texts()
    assert remarks == [f"AUC {auc:.3f}" for auc in aucs]
    page.locator("#detection .budgets .plot").nth(1).locator(".mark-symbol path").last.hover(
        force=True
    )
    on_hover = re.findall(r": (\d\.\d{3}) \(", page.inner_text("#values"))
    assert [*map(float, on_hover)] == pytest.approx(aucs.tolist(), abs=6e-4)


def test_one_model_without_a_detector_has_no_rank_and_its_detection_is_folded_away(visit):
    page = visit("binary")
    assert "Rank" not in page.inner_text("#verdict table")
    assert page.locator("nav a").last.inner_text() == "Detection"
    assert page.locator("#detection :is(table, svg):visible").count() == 0
    page.click("#detection summary")
    page.wait_for_selector("#detection svg")


def test_twelve_models_keep_colours_of_their_own(visit):
    page = visit("wide")
    lines = page.locator("#accuracy .chart").first.locator("svg .mark-line path")
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        strokes = lines.evaluate_all("lines => lines.map(line => getComputedStyle(line).stroke)")
        assert len(set(strokes)) == 12, scheme
    as_hex = {"#{:02x}{:02x}{:02x}".format(*map(int, rgb[4:-1].split(","))) for rgb in strokes}
    assert as_hex == set(model_colours(MODELS).values())


def test_fragile_images_and_classes_are_those_of_the_results(visit, results_of):
    page, results = visit("wide", "#eps=0.1"), results_of("wide")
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


def test_hostile_names_stay_text_on_the_page_and_in_markdown(visit, reports, browser):
    page = visit("wide")
    assert column(page, "headline-odd", 1) == MODELS
    assert sorted(column(page, "ranking-odd", 1)) == sorted(MODELS)
    assert sorted(column(page, "mapping-odd", 1)) == sorted(CLASSES)
    chart = page.locator("#classes .chart")
    assert [text[2:] for text in chart.locator("button").all_inner_texts()] == MODELS
    chart.locator("svg .mark-symbol path").first.hover(force=True)
    assert page.inner_text("#values b") == CLASSES[0]
    assert page.locator("#values p").nth(1).inner_text().startswith(f"{MODELS[0]}: ")
    markdown = (
        MarkdownIt("commonmark").enable("table").render((reports / "wide/report.md").read_text())
    )
    page = browser.new_page()
    page.set_content(markdown.replace('<img src="figures', '<br title="'))
    names = page.locator("table").first.locator("td:first-child").all_inner_texts()
    assert sorted(names) == sorted(MODELS)
