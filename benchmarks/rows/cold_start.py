"""From a new interpreter, or a newly loaded page, to a first result."""

import subprocess
import sys
from functools import partial

from benchmarks.contestants.page_pools import POOLS
from benchmarks.row import COMLINK_IN_SEQUENCE, OURS, Row, for_each

TIMED = """
{before}
from time import perf_counter
started = perf_counter()
{timed}
print(perf_counter() - started)
{after}
"""
# Each leaves a `pool` and a `result`, and is followed by the call that closes it.
PROGRAMS = {
    OURS: ("import anyworker; pool = anyworker.Pool(1); result = pool.submit(abs, -2).result()", "close"),
    "loky": (
        "import loky; pool = loky.ProcessPoolExecutor(1); result = pool.submit(abs, -2).result()",
        "shutdown",
    ),
}
EXECUTOR = "from concurrent.futures import ProcessPoolExecutor; pool = ProcessPoolExecutor(1, context)"
for method in "spawn", "forkserver":
    context = f"import multiprocessing; context = multiprocessing.get_context({method!r})"
    PROGRAMS[f"multiprocessing.Pool ({method})"] = (
        f"{context}; pool = context.Pool(1); result = pool.apply(abs, (-2,))",
        "terminate",
    )
    PROGRAMS[f"ProcessPoolExecutor ({method})"] = (
        f"{context}; {EXECUTOR}; result = pool.submit(abs, -2).result()",
        "shutdown",
    )
MODULES = {
    OURS: "anyworker",
    "ProcessPoolExecutor": "concurrent.futures.process",
    "multiprocessing.Pool": "multiprocessing.pool",
    "loky": "loky",
    "pebble": "pebble",
}


def in_new_interpreters(timed, before="", after=""):
    program = TIMED.format(before=before, timed=timed, after=after)
    while True:
        seconds = float(subprocess.check_output([sys.executable, "-c", program]))
        yield seconds * 1e3


def first_results(program):
    timed, close = program
    return in_new_interpreters(timed, after=f"assert result == 2; pool.{close}()")


def create_visit_row(name, title, goal, **options):
    contestants = dict.fromkeys([*POOLS, COMLINK_IN_SEQUENCE])
    return Row(name, "browser", f"navigation to first result, {title}", "ms", contestants, goal, **options)


IMPORTS = {
    name: partial(in_new_interpreters, f"import {it}", "import asyncio") for name, it in MODULES.items()
}
ROWS = [
    Row(
        "cold",
        "cpython",
        "first result from a cold start, without `fork`",
        "ms",
        for_each(first_results, PROGRAMS),
        1,
    ),
    Row("import", "cpython", "importing it, after asyncio", "ms", IMPORTS, budget=30),
    create_visit_row("first-visit", "first visit", 2, visit="first"),
    create_visit_row(
        "first-visit-stock", "first visit, on stock Pyodide", 1, visit="first", uses_stock_pyodide=True
    ),
    create_visit_row("later-visit", "later visit", 3, visit="later"),
]
