"""Each pairing of a host and a Pyodide that the suite runs on."""

import contextlib
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
from node import NodeRunner
from playwright.sync_api import sync_playwright
from webkit import WebKitRunner, virtual_screen

from tests.browser.suite_page import PlaywrightRunner, serve_suite
from tools.chromium import chromium


class Engine(NamedTuple):
    name: str
    port: int
    open_page: Callable


@contextlib.contextmanager
def firefox():
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        raise FileNotFoundError("Firefox is not on PATH. On Debian: sudo apt-get install firefox-esr")
    with (
        sync_playwright() as playwright,
        # This channel drives a stock Firefox, so that Playwright downloads none of its own.
        playwright.firefox.launch(channel="moz-firefox", executable_path=executable) as browser,
    ):
        yield browser


ENGINES = {
    "chromium": (chromium, PlaywrightRunner, "test-site"),
    "firefox": (firefox, PlaywrightRunner, "test-site"),
    "webkit": (virtual_screen, WebKitRunner, "test-site"),
    "node": (contextlib.nullcontext, NodeRunner, "test-site"),
    "pyodide029": (chromium, PlaywrightRunner, "test-site-029"),
}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tmp_path_factory):
    start, runner, site = ENGINES[request.param]
    with serve_suite(tmp_path_factory.mktemp("suite"), site) as port, start() as host:
        yield Engine(request.param, port, partial(runner, host, port))


@pytest.fixture
def no_leftover_workers():
    """Switched off: the processes here are the browsers', and a page's workers end with the page."""
