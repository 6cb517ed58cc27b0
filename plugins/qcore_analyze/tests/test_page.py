"""The report in a real browser, with no network."""

import json
import shutil

import pytest

from qcore_analyze import analyze
from qcore_analyze.report.page import render

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")

MARKUP = '</script><b id="made">$style</b><img src=x onerror="document.title=1">'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    faults = []

    def load(html):
        path = tmp_path_factory.mktemp("report") / "report.html"
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 1500})
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield load
        browser.close()
    assert faults == []


@pytest.fixture(scope="module")
def analysis(deep):
    return analyze(*deep(2, depth=12, names=["layer0", "layer1", MARKUP]))


@pytest.fixture(scope="module")
def page(analysis, visit, tmp_path_factory):
    analysis.write_html(path := tmp_path_factory.mktemp("written") / "report.html")
    return visit(path.read_text(encoding="utf-8"))


def names(page):
    return page.locator("#rows td:nth-child(2)").all_text_contents()


def test_the_verdict_comes_first_with_its_flag(page, analysis):
    text, verdict = page.locator("section").first.inner_text(), analysis.report["verdict"]
    assert verdict["headline"] in text
    assert verdict["flags"] in text
    assert page.locator("#saturation .bars .point").count() == 12


def test_the_table_sorts_and_searches(page):
    page.get_by_role("button", name="#").click()
    assert names(page)[:3] == ["layer0", "layer1", MARKUP]
    page.get_by_role("button", name="#").click()
    page.fill("#search", "LAYER1 conv")
    assert names(page) == ["layer11", "layer10", "layer1"]
    page.fill("#search", "")
    page.get_by_role("button", name="Effect").click()
    assert names(page)[0] == MARKUP


def test_a_chosen_layer_shows_its_histogram_on_its_grid_and_its_channels(page, analysis):
    page.locator("#rows tr", has_text="layer7").click()
    assert page.inner_text("#name") == "layer7"
    bins, ends, _ = page.evaluate("histogram.data")
    assert sum(bins["y"]) == analysis.report["samples"] * 16 * 8 * 8
    assert ends["x"][3] == pytest.approx(255 * float(analysis.result.config.input("layer8").scale), rel=1e-4)
    assert page.locator("#channels .bars .point").count() == 16
    page.select_option("#tensor", "weights")
    assert sum(page.evaluate("histogram.data[0].y")) == 16 * 16 * 3 * 3


def test_a_name_stays_text_in_the_table_and_in_the_charts(page):
    box = page.locator("#depth .scatterlayer .trace").last.locator(".point").nth(2).bounding_box()
    page.mouse.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2, steps=3)
    assert page.locator("#depth .hovertext").text_content().startswith(MARKUP)
    page.mouse.click(x, y)
    assert page.inner_text("#name") == MARKUP
    assert page.locator("#made, img:not(#turns)").count() == 0


def test_two_thousand_layers_are_drawn_a_page_at_a_time(page, visit):
    content = json.loads(page.text_content("#data"))
    layers = [content["layers"][at % 12] | {"name": f"block.{at}.conv", "depth": at} for at in range(2000)]
    built_up = {"final": [30] * 2000, "earlier": None}
    large = visit(render(content | {"layers": layers, "charts": content["charts"][:1] * 2000, "built_up": built_up}))
    assert len(names(large)) == 100
    large.click("#more")
    assert len(names(large)) == 300
    large.fill("#search", "block.1999.")
    assert names(large) == ["block.1999.conv"]


def test_an_npus_partitions_are_drawn(deep, page, visit, tmp_path):
    pytest.importorskip("qcore_targets")
    analyze(*deep(2, depth=3), backend="dpu").write_html(path := tmp_path / "report.html")
    picture = visit(path.read_text(encoding="utf-8")).locator("#turns")
    assert picture.is_visible()
    assert picture.evaluate("image => image.naturalWidth") > 0
    assert not page.locator("#turns").is_visible()
