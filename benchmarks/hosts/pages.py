"""Run each browser contestant in a page of its own."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from playwright.sync_api import Browser, BrowserContext, Page

from benchmarks.measure import Host
from benchmarks.memory import measure_chromium_pss_mb
from benchmarks.row import OURS, STOCK_PYODIDE_PEERS, Row
from benchmarks.stores import create_disk_directory
from tools.chromium import chromium, open_profile
from tools.static_server import ISOLATION_HEADERS, static_server

ROOT = Path(__file__).parents[2]
SERVED = ("node_modules", "benchmarks", "web")
OUR_PYODIDE, STOCK_PYODIDE = ".build/bench-site/pyodide", ".build/stock-site/pyodide"
NPM_PACKAGES = ("pyodide", "@pyscript/core", "comlink")
START = "async (details) => (await import('./contestant.mjs')).startTrial(...details)"
COLD_START = "async (name) => (await import('./cold_start.mjs')).timeFirstResult(name)"
WAIT_FOR_SNAPSHOT = "async () => (await import('./snapshot.mjs')).waitForSnapshot()"
SETTLE_MS = 2000  # For memory that is released asynchronously.


@contextmanager
def open_pages() -> Iterator[tuple[Host, dict[str, str]]]:
    with chromium() as browser:
        versions = {"Chromium": browser.version, "anyworker": version("anyworker")}
        yield partial(open_contestant, browser), versions | {name: npm_version(name) for name in NPM_PACKAGES}


@contextmanager
def open_contestant(browser: Browser, row: Row, contestant: str) -> Iterator[Callable[[], tuple]]:
    """Each has an origin of its own, on which /pyodide/ is either ours or the stock one."""
    is_stock = row.uses_stock_pyodide or contestant in STOCK_PYODIDE_PEERS
    open_trial = open_visits if row.visit else open_memory_trial if row.measures_memory else open_one_page
    with TemporaryDirectory() as directory:
        for path in *SERVED, STOCK_PYODIDE if is_stock else OUR_PYODIDE:
            if not (ROOT / path).exists():
                sys.exit(f"{path} is missing: run ./build.sh bench.")
            Path(directory, Path(path).name).symlink_to(ROOT / path)
        with (
            static_server(directory, ISOLATION_HEADERS if row.is_isolated else {}) as url,
            open_trial(browser, f"{url}/benchmarks/page/", row, contestant) as next_figure,
        ):
            yield lambda: (next_figure(), None)


def start_trial(page: Page, url: str, row: Row, contestant: str) -> Callable[[], Any]:
    page.goto(url)
    if row.trials[contestant] is None:
        return partial(page.evaluate, COLD_START, contestant)
    paths = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")]
    files = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}
    trial = page.evaluate_handle(START, [files, row.name, contestant])
    return partial(trial.evaluate, "(trial) => trial.next()")


@contextmanager
def open_visits(browser: Browser, url: str, row: Row, contestant: str) -> Iterator[Callable[[], float]]:
    def time_first_visit() -> float:
        with browser.new_context() as context:
            return start_trial(context.new_page(), url, row, contestant)()

    def time_later_visit(profile: BrowserContext) -> float:
        with profile.new_page() as page:
            figure = start_trial(page, url, row, contestant)()
            if contestant == OURS:
                page.evaluate(WAIT_FOR_SNAPSHOT)
            return figure

    if row.visit == "first":
        yield time_first_visit
    else:
        with create_disk_directory() as directory, open_profile(browser, directory) as profile:
            yield partial(time_later_visit, profile)


@contextmanager
def open_one_page(browser: Browser, url: str, row: Row, contestant: str) -> Iterator[Callable[[], float]]:
    with (
        create_disk_directory() as directory,
        # Contexts share no process and no cache.
        open_profile(browser, directory) if row.on_disk else browser.new_context() as context,
    ):
        yield start_trial(context.new_page(), url, row, contestant)


@contextmanager
def open_memory_trial(browser: Browser, url: str, row: Row, contestant: str) -> Iterator[Callable[[], tuple]]:
    """Gives the MB for each added worker after a garbage collection in every thread, and before it."""

    def measure_memory(should_collect: bool) -> float:
        for thread in (page, *page.workers) if should_collect else ():
            thread.evaluate("() => { gc(); gc(); }")
        page.wait_for_timeout(SETTLE_MS)
        return measure_chromium_pss_mb(directory)

    def measure_growth() -> tuple[float, ...]:
        initial_count, initial_mb = add_workers(), measure_memory(True)
        added_count = add_workers() - initial_count
        uncollected_mb, collected_mb = measure_memory(False), measure_memory(True)
        return tuple((total_mb - initial_mb) / added_count for total_mb in (collected_mb, uncollected_mb))

    with (
        create_disk_directory() as directory,
        open_profile(browser, directory, "--js-flags=--expose-gc") as profile,
    ):
        page = profile.new_page()
        add_workers = start_trial(page, url, row, contestant)
        yield measure_growth


def npm_version(name: str) -> str:
    return json.loads((ROOT / "node_modules" / name / "package.json").read_text("utf-8"))["version"]
