"""Fixtures for tests that drive Chromium from outside."""

import contextlib
from pathlib import Path

import pytest
from caller import Caller, lay_out
from playwright.sync_api import expect

from tools.chromium import chromium
from tools.static_server import static_server

expect.set_options(timeout=60_000)


def pytest_collection_modifyitems(items):
    for item in items:  # A page boots Pyodide several times, which is slow on a busy machine.
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(180))


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page with storage of its own."""
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def site(pytestconfig) -> Path:
    """The built site, with bytecode for the whole standard library. Users' site has it for start-up only."""
    return pytestconfig.rootpath / ".build" / "test-site"


@pytest.fixture(scope="session")
def watched_page(browser, site):
    """`with watched_page(path)` opens a page of the site, which must log no error and ask no other host."""

    @contextlib.contextmanager
    def watch(path, first_script="", uploads=False, folder=site, **options):
        with static_server(folder, uploads=uploads) as url, browser.new_context(**options) as context:
            page, trouble = context.new_page(), []
            page.on("pageerror", lambda error: trouble.append(error.message))
            page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
            context.on("request", lambda request: url in request.url or trouble.append(request.url))
            page.add_init_script(first_script)
            page.goto(f"{url}/{path}")
            yield page
            assert trouble == []

    return watch


@pytest.fixture
def serve():
    """`serve(directory, headers={})` starts a static server and returns its URL, with no final slash."""
    with contextlib.ExitStack() as servers:
        yield lambda directory, headers={}: servers.enter_context(static_server(directory, headers))


@pytest.fixture(scope="module")
def served(request, tmp_path_factory, site) -> Path:
    """The folder of the `caller`'s site. It also holds the test module's `SERVED_FILES`."""
    return lay_out(tmp_path_factory.mktemp("served"), site, getattr(request.module, "SERVED_FILES", {}))


@pytest.fixture(scope="module")
def caller(browser, served):
    """One page for all the tests of a module, since Pyodide is slow to boot."""
    with static_server(served) as url, browser.new_context() as context:
        yield Caller(context.new_page(), url)


@pytest.fixture
def no_leftover_workers():
    """Switched off: the processes here are Chromium's, and a page's workers end with the page."""
