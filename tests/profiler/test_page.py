"""The HTML page, in a real browser."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

import tilework as tw
import toolchains
from command_line import invoke
from profiles import convolutions, images, spend
from tilework import profiler
from tilework.profiler import limits

pytestmark = pytest.mark.toolchain
HOSTILE = "</script><!--<img src=x onerror=\"document.title='ran'\">$DATA & \u2028 '"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    chromium, folder = toolchains.require("chromium"), tmp_path_factory.mktemp("page")
    model, feeds = tw.compile(convolutions(second=HOSTILE), device="cpu"), images(16)
    profiler.start(folder / "p", mode="pcsampling:interval=200")
    with profiler.scope("network"):
        spend(0.15, lambda: model.run(feeds))
    with profiler.scope("own kernel"):
        spend(0.15)
    profiler.finalize()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_READ_BYTES", 8 << 20)
        arguments = ["view", str(folder / "p.hatchet"), "--html", str(folder / "p.html")]
        assert invoke(*arguments).exit_code == 0
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser, (folder / "p.html").as_uri()


@pytest.fixture
def page(opened):
    """It must give no error, and ask for nothing else."""
    browser, address = opened
    complaints, requests = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
    assert (complaints, requests) == ([], [address])


def column(page, number):
    return page.locator(f"#nodes td:nth-child({number})").all_text_contents()


def test_names_stay_text(page):
    assert any(name.startswith(HOSTILE) for name in column(page, 1))
    assert any(HOSTILE in title for title in page.locator("#roofline title").all_text_contents())
    page.locator("#nodes tbody tr", has_text="onerror").first.click()
    assert HOSTILE in page.locator("#chosen").text_content()
    assert (page.title(), page.locator("img").count()) == ("p", 0)


def test_the_table_sorts_and_filters(page):
    def shares():
        return [float(text.rstrip("%") or 0) for text in column(page, 3)]

    assert shares() == sorted(shares(), reverse=True) != sorted(shares())
    page.get_by_role("button", name="Time").click()
    assert shares() == sorted(shares())
    page.get_by_role("button", name="Nodes").click()
    names = [name for name in column(page, 1) if name[0].isalpha()]
    assert names == sorted(names)
    page.get_by_label("Filter the nodes").fill("RELU1")
    assert column(page, 1) == ["first, relu1 [matmul]"]


def test_the_flame_graph_zooms(page):
    def box(name):
        return page.locator(f'#flame div[title^="{name}"]')

    def share(name):
        return box(name).bounding_box()["width"] / box("ROOT").bounding_box()["width"]

    assert share("network") + share("own kernel") == pytest.approx(1, abs=0.01)
    box("own kernel").click()
    assert (share("own kernel"), box("network").count()) == (1, 0)
    box("ROOT").click()
    expect(box("network")).to_be_visible()


def test_the_roofline_has_a_roof_and_points_within_the_plot(page):
    assert page.locator("#roofline .roof").count() == 1
    assert "NaN" not in page.locator("#roofline").inner_html()
    points = page.locator("#roofline circle").all()
    assert len(points) >= 3
    assert all(0 < float(x.get_attribute("cx")) < 460 and 0 < float(x.get_attribute("cy")) < 280 for x in points)


def test_source_is_coloured_with_its_assembly_beside_it(page):
    page.locator("#nodes tbody tr", has_text="costly").click()
    hot, cold = page.locator("#source tr.chosen"), page.locator("#source tr", has_text="def costly")
    expect(hot).to_contain_text("# the costly line")
    colours = [row.evaluate("row => getComputedStyle(row).backgroundColor") for row in (hot, cold)]
    assert [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours] == [pytest.approx(0.68, abs=0.01), 0]
    instructions = page.locator("#assembly tr.chosen td:last-child").all_text_contents()
    assert any("mul" in text for text in instructions)
    source, assembly = (page.locator(f"#code .scroll:has({name})").bounding_box() for name in ("#source", "#assembly"))
    assert (assembly["y"], assembly["x"] >= source["x"] + source["width"]) == (source["y"], True)
