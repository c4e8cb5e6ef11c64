"""Run tests/core and tests/both inside Pyodide, in Chromium."""

import pytest
from suite_page import (
    PAGES,
    SECONDS_PER_PAGE,
    PlaywrightRunner,
    files_in,
    run_files,
    serve_managers,
    serve_suite,
)

FILES = {"core": files_in("core"), **PAGES}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    with serve_suite(folder) as port, serve_managers(folder, port) as managers:
        yield port, managers


@pytest.mark.timeout(SECONDS_PER_PAGE + 60)
@pytest.mark.parametrize("page", FILES)
def test_in_pyodide(browser, servers, page):
    port, managers = servers
    # The page "tasks" covers the store in memory, and `build.sh test matrix` has all its cases.
    arguments = ["-k", "not memory"] if page == "stores" else []
    run_files(PlaywrightRunner(browser, port), FILES[page], managers, arguments)
