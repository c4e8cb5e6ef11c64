"""The Mandelbrot page, against pictures that numpy computes here."""

import json
import math

import numpy as np
import pytest
from playwright.sync_api import expect

from examples.mandelbrot import INSIDE, PALETTE

# Notes each tile as it is drawn, with the view that the page shows at that moment.
RECORD_TILES = """
window.drawn = [];
window.hex = ({ data }) => Array.from(data, (byte) => byte.toString(16).padStart(2, "0")).join("");
const { putImageData } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.putImageData = function (image, left, top) {
    const { view } = this.canvas.parentElement.dataset;
    const step = new DOMMatrix(this.canvas.style.transform).a;
    drawn.push([view, step, left, top, image.width, image.height, hex(image)]);
    putImageData.call(this, image, left, top);
};
"""
NEXT_FRAME = "() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
READ_CANVAS = "(canvas) => hex(canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height))"
# Moves the view at the first frame that finds a picture part drawn, so that tiles are on their way.
INTERRUPT = """async (picture, keys) => {
    const bar = document.querySelector("progress");
    let interrupted = 0;
    for (const key of keys) {
        picture.dispatchEvent(new KeyboardEvent("keydown", { key }));
        do await new Promise(requestAnimationFrame);
        while (bar.position <= 0);
        interrupted += bar.position < 1;
    }
    return interrupted;
}"""


def expected_pixels(view, step, left, top, width, height):
    rows, columns = np.mgrid[top : top + height, left : left + width]
    real = view["x"] + ((columns + 0.5) * step - view["width"] / 2) * view["scale"]
    imag = view["y"] - ((rows + 0.5) * step - view["height"] / 2) * view["scale"]
    colours = np.array([*PALETTE, INSIDE], "V4")
    choice = np.full(real.size, -1)
    alive, real, imag = np.arange(real.size), real.ravel(), imag.ravel()
    a = b = np.zeros(real.size)
    for count in range(max(100, round(-40 * math.log2(view["scale"])) - 200)):
        a, b = a * a - b * b + real, 2 * a * b + imag
        if (gone := (size := np.hypot(a, b)) > 16).any():
            smooth = np.maximum(0, count + 3 - np.log2(np.log2(size[gone])))
            choice[alive[gone]] = (100 * np.sqrt(smooth) - 60).astype(int) % len(PALETTE)
            alive, a, b, real, imag = (each[~gone] for each in (alive, a, b, real, imag))
    return colours[choice].tobytes()


@pytest.fixture(scope="module")
def explorer(watched_page):
    with watched_page("mandelbrot.html", RECORD_TILES, viewport={"width": 400, "height": 900}) as page:
        finish(page)
        yield page


def view_of(page):
    page.evaluate(NEXT_FRAME)
    return json.loads(page.locator("#picture").get_attribute("data-view"))


def finish(page):
    page.evaluate(NEXT_FRAME)
    expect(page.get_by_role("status")).to_have_text("Done.")


def point_at(view, right, down):
    return pytest.approx((view["x"] + right * view["scale"], view["y"] - down * view["scale"]))


def start_at(page, place):
    """Returns the view, and the picture's centre in the window."""
    page.get_by_role("button", name=place).click()
    box = page.locator("#picture").bounding_box()
    return view_of(page), box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def check_the_picture_and_every_tile(page):
    finish(page)
    view = view_of(page)
    picture = bytes.fromhex(page.locator("canvas").last.evaluate(READ_CANVAS))
    is_right = picture == expected_pixels(view, 1, 0, 0, view["width"], view["height"])
    assert is_right
    frame = page.locator("#picture").bounding_box()
    assert page.locator("canvas").last.bounding_box() == pytest.approx(frame, abs=0.5)

    tiles = page.evaluate("drawn.splice(0)")
    assert tiles
    for shown, *tile, pixels in tiles:
        is_fresh = bytes.fromhex(pixels) == expected_pixels(json.loads(shown), *tile)
        assert is_fresh, (shown, tile)


def test_rapid_drags_and_zooms_draw_no_stale_tile_and_end_in_the_right_picture(explorer):
    _, x, y = start_at(explorer, "Whole set")
    for right, down, wheel in (60, 70, -300), (-40, 25, -500), (15, -30, 200), (-20, 10, -100):
        explorer.mouse.move(x, y)
        explorer.mouse.down()
        explorer.mouse.move(x + right, y + down, steps=10)
        explorer.mouse.up()
        explorer.mouse.wheel(0, wheel)

    check_the_picture_and_every_tile(explorer)


def test_the_page_draws_frames_and_takes_keys_while_tiles_are_on_their_way(explorer):
    start_at(explorer, "Seahorses")
    keys = ["ArrowLeft", "+", "ArrowUp", "-"] * 2 + ["Home"]

    assert explorer.locator("#picture").evaluate(INTERRUPT, keys) > 1

    check_the_picture_and_every_tile(explorer)


def test_the_point_under_the_pointer_stays_under_it(explorer):
    home, x, y = start_at(explorer, "Whole set")
    x, y, right, down = round(x), round(y), round(x) - x, round(y) - y
    held = point_at(home, right, down).expected

    explorer.mouse.move(x, y)
    explorer.mouse.down()
    explorer.mouse.move(x + 50, y - 30)
    explorer.mouse.up()
    assert held == point_at(view_of(explorer), right + 50, down - 30)

    explorer.mouse.wheel(0, -480)
    expect(explorer.locator("#zoom")).to_have_text("4\N{MULTIPLICATION SIGN}")
    assert held == point_at(view_of(explorer), right + 50, down - 30)


def test_two_fingers_zoom(explorer):
    home, x, y = start_at(explorer, "Whole set")
    debugger = explorer.context.new_cdp_session(explorer)

    for kind, reaches in ("touchStart", [-30, 30]), ("touchMove", [-90, 90]), ("touchEnd", []):
        fingers = [{"x": x + reach, "y": y, "id": number} for number, reach in enumerate(reaches)]
        debugger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

    assert view_of(explorer)["scale"] == pytest.approx(home["scale"] / 3)


def test_buttons_and_keys_move_the_view_within_limits(explorer):
    home, *_ = start_at(explorer, "Whole set")

    explorer.get_by_role("button", name="Zoom in").click()
    explorer.locator("#picture").press("ArrowRight")
    view = view_of(explorer)
    assert (view["scale"], view["x"] > home["x"]) == (home["scale"] / 2, True)

    for _ in range(4):
        explorer.get_by_role("button", name="Zoom out").click()
    assert view_of(explorer)["scale"] == home["scale"] * 2

    explorer.locator("#picture").dispatch_event("wheel", {"deltaY": -1e6})
    assert view_of(explorer)["scale"] == pytest.approx(home["scale"] / 1e11, abs=0, rel=1e-9)

    explorer.locator("#picture").press("Home")
    assert view_of(explorer) == home


def test_a_resized_window_gets_a_new_picture(explorer):
    home, *_ = start_at(explorer, "Whole set")
    explorer.evaluate("drawn.length = 0")

    explorer.set_viewport_size({"width": 340, "height": 900})

    assert view_of(explorer)["width"] < home["width"]
    check_the_picture_and_every_tile(explorer)
    assert explorer.evaluate("document.documentElement.scrollWidth") == 340


def test_the_pages_link_to_each_other(browser, serve, site):
    pages = ("Pool", "Python on every core"), ("StateWorker", "One state"), ("Queue", "Uploads that")
    pages += (("Files", "A large CSV file"),)
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(serve(site))
        for link, title in [pages[number] for number in (1, 2, 0, 2, 1, 0, 3, 1, 3, 2, 3, 0)]:
            page.get_by_role("link", name=link, exact=True).click()
            expect(page.get_by_role("heading", level=1)).to_contain_text(title)
