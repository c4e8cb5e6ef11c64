"""The page that runs the example."""

import re

import pytest
from playwright.sync_api import expect

GOOD = "def tide():\n    if moon:\n        return 1\n"
DROP = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# Starts a run, and resolves with the bar's values at the frames that were drawn while it was part full.
WATCH_FRAMES = """(button) => new Promise((resolve) => {
    const bar = document.querySelector("progress"), seen = new Set();
    button.click();
    requestAnimationFrame(function frame() {
        if (0 < bar.position && bar.position < 1) seen.add(bar.value);
        document.getElementById("results").hidden ? requestAnimationFrame(frame) : resolve([...seen]);
    });
})"""


@pytest.fixture(scope="module")
def demo(watched_page, pytestconfig):
    with watched_page("", folder=pytestconfig.rootpath / "site") as page:
        yield page


def expect_finished(demo, parsed):
    expect(demo.locator("#parsed")).to_have_text(parsed)
    expect(demo.get_by_role("status")).to_contain_text("Done")


def test_the_page_parses_over_500_files_of_the_standard_library_on_load(demo):
    expect_finished(demo, re.compile(r"^\d{3}$"))

    assert int(demo.locator("#parsed").inner_text()) > 500
    expect(demo.locator("#parsed-note")).to_have_text("with no errors")
    expect(demo.locator("#longest tr")).to_have_count(10)
    expect(demo.locator("#deepest tr")).to_have_count(10)
    expect(demo.locator("#speed-up")).to_have_text(re.compile(r"\d\.\d\d"))
    expect(demo.locator("#problems")).to_be_hidden()


def test_the_page_draws_and_takes_input_while_workers_parse(demo):
    library = demo.get_by_role("button", name="Parse the standard library")

    assert len(library.evaluate(WATCH_FRAMES)) > 1

    demo.wait_for_function("document.getElementById('workers').textContent.includes('.py')", timeout=60_000)
    demo.evaluate(DROP, [["instead.py", GOOD]])
    expect_finished(demo, "1")
    expect(demo.locator("#longest")).to_contain_text("instead.py:1")


def test_a_chosen_folder_is_parsed_and_a_bad_file_is_listed(demo, tmp_path):
    (tmp_path / "inner").mkdir()
    for name, text in {"a.py": GOOD, "inner/b.py": GOOD, "bad.py": "def (", "notes.txt": "def ("}.items():
        (tmp_path / name).write_text(text)

    with demo.expect_file_chooser() as chooser:
        demo.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(tmp_path)

    expect_finished(demo, "2")
    expect(demo.locator("#longest")).to_contain_text("inner/b.py:1")
    expect(demo.locator("#problem-list li")).to_have_text([re.compile(r"bad\.py.*line 1")])


def test_chosen_files_are_parsed(demo):
    files = [{"name": f"{n}.py", "mimeType": "text/x-python", "buffer": GOOD.encode()} for n in range(4)]

    with demo.expect_file_chooser() as chooser:
        demo.get_by_role("button", name="Choose files").click()
    chooser.value.set_files(files)

    expect_finished(demo, "4")


def test_dropped_files_all_count_and_their_names_stay_text(demo):
    demo.evaluate(DROP, [["same.py", GOOD], ["same.py", GOOD], ["<b>.py", GOOD]])

    expect_finished(demo, "3")
    expect(demo.locator("#longest")).to_contain_text("<b>.py:1")


def test_a_dropped_folder_is_walked(demo, tmp_path):
    (tmp_path / "inner").mkdir()
    for number in range(120):  # A browser lists a folder a hundred entries at a time.
        (tmp_path / "inner" / f"{number}.py").write_text(GOOD)
    drag = {"x": 50, "y": 50, "data": {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}}

    debugger = demo.context.new_cdp_session(demo)
    for step in "dragEnter", "dragOver", "drop":
        debugger.send("Input.dispatchDragEvent", {"type": step, **drag})

    expect_finished(demo, "120")


def test_a_run_that_parses_no_file_shows_an_error_and_no_speed_up(demo):
    demo.evaluate(DROP, [["bad.py", "def ("]])

    expect(demo.locator("#status.error")).to_have_text("No file could be parsed.")
    expect(demo.locator("#problem-list li")).to_have_count(1)
    expect(demo.locator("#speed-up")).to_have_text("\N{EN DASH}")


def test_a_drop_without_python_files_says_so(demo):
    demo.evaluate(DROP, [["notes.txt", GOOD]])

    expect(demo.get_by_role("status")).to_contain_text("no Python files")


def test_a_library_error_is_shown_as_such_with_no_speed_up(page, serve, site):
    """Not on `demo`, which must log no error. Parsing deep.py overflows the stack and crashes the worker."""
    page.goto(serve(site))
    page.evaluate(DROP, [["good.py", GOOD], ["deep.py", f"x = {'-' * 100_000}1"]])

    expect(page.locator("#status.error")).to_contain_text("WorkerLost")
    expect(page.locator("#problems")).to_be_hidden()
    expect(page.locator("#speed-up")).to_have_text("\N{EN DASH}")
