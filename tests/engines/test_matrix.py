"""All of tests/both, on every engine."""

import pytest

from tests.browser.suite_page import PAGES, SECONDS_PER_PAGE, run_files, serve_managers

LEFT_OUT = {
    ("pyodide029", "arrays"): "PyPI has no numpy for Pyodide 0.29",
    ("pyodide029", "tasks"): "PyPI has no pydantic-core for Pyodide 0.29",
    ("webkit", "drop_ins"): "every test blocks",
    ("node", "drop_ins"): "every test blocks",
}
DESELECTED = {
    "node": "indexeddb or manager",
    # WebKit cannot stop an endless call into C, which would keep a core from every later test.
    "webkit": "spare_the_others and call",
}


@pytest.fixture(scope="module")
def managers(engine, tmp_path_factory):
    with serve_managers(tmp_path_factory.mktemp("managers"), engine.port) as managers:
        yield managers


@pytest.mark.timeout(SECONDS_PER_PAGE + 60)
@pytest.mark.parametrize("page", PAGES)
def test_both(engine, managers, page):
    if reason := LEFT_OUT.get((engine.name, page)):
        pytest.skip(reason)
    arguments = ["-k", f"not ({DESELECTED[engine.name]})"] if engine.name in DESELECTED else []
    run_files(engine.open_page(), PAGES[page], managers, arguments)
