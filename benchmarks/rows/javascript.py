"""The JavaScript module against the same calls from Python on the page."""

from functools import partial

from benchmarks.contestants.page_pools import anyworker_pool
from benchmarks.row import OURS, WORKERS, Row
from benchmarks.rows import pool_browser
from benchmarks.rows.pool_browser import CALLS, SUBMITS

PYTHON = "anyworker from Python"
GOAL = 0.67  # Within 1.5x the time.


async def open_pool():
    from pyodide.code import run_js

    return await (await run_js("import('/benchmarks/page/module_calls.mjs')")).openPool(WORKERS)


async def round_trip():
    pool = await open_pool()
    while True:
        yield await pool.oneByOne(CALLS) / CALLS * 1e6


async def submits():
    pool = await open_pool()
    while True:
        yield SUBMITS / await pool.allAtOnce(SUBMITS)


def trials(from_javascript, from_python):
    return {OURS: from_javascript, PYTHON: partial(from_python, anyworker_pool)}


ROWS = [
    Row(
        "js-await",
        "browser",
        "one call from JavaScript, awaited",
        "µs",
        trials(round_trip, pool_browser.round_trip),
        GOAL,
    ),
    Row(
        "js-submit",
        "browser",
        "many tiny calls from JavaScript",
        "jobs/s",
        trials(submits, pool_browser.submits),
        GOAL,
    ),
]
