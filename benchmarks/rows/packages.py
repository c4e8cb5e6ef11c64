"""The start-up time and the memory of a Web Worker whose jobs import large packages."""

from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contestants.page_pools import anyworker_pool, peer_pool
from benchmarks.jobs import sum_with_numpy, sum_with_sympy, sum_without_packages
from benchmarks.row import OURS, PLAIN_WORKER, Row, check, for_each
from benchmarks.stopwatch import Stopwatch

ADDED_WORKER_COUNT = 4
MEMORY_BUDGET_MB = 77  # A third less than the 115 MB that this row measured at commit f5072a1.
CONTESTANTS = {OURS: anyworker_pool, PLAIN_WORKER: partial(peer_pool, "plain")}
NO_PACKAGES = [], sum_without_packages
NUMPY = ["numpy"], sum_with_numpy
NUMPY_AND_SYMPY = ["numpy", "sympy"], sum_with_sympy


async def start_worker(stack, open_pool, workload):
    """Returns the milliseconds to its first result. It runs until `stack` is closed."""
    packages, job = workload
    with Stopwatch() as watch:
        pool = await stack.enter_async_context(open_pool(1, packages))
        result = await pool.submit(job, 100)
    check(result == 4950)
    return watch.seconds * 1e3


async def warm_up(stack, open_pool, workload):
    from pyodide.code import run_js

    await start_worker(stack, open_pool, workload)
    if open_pool is anyworker_pool:
        await (await run_js("import('/benchmarks/page/snapshot.mjs')")).waitForSnapshot()


async def load_in_page(workload):
    """As an application that also uses the packages does. It is not timed, for any contestant."""
    import pyodide_js

    await pyodide_js.loadPackage(workload[0])


async def time_added_workers(workload, open_pool):
    await load_in_page(workload)
    async with AsyncExitStack() as first_stack:
        await warm_up(first_stack, open_pool, workload)
        while True:
            async with AsyncExitStack() as stack:
                milliseconds = await start_worker(stack, open_pool, workload)
            yield milliseconds


async def time_first_worker(workload, open_pool, is_loaded_in_page=True):
    if is_loaded_in_page:
        await load_in_page(workload)
    async with AsyncExitStack() as stack:
        yield await start_worker(stack, open_pool, workload)


async def add_workers(workload, open_pool):
    async with AsyncExitStack() as stack:
        await warm_up(stack, open_pool, workload)
        await start_worker(stack, open_pool, workload)  # The first restore has one-time costs.
        yield 2
        for _ in range(ADDED_WORKER_COUNT):
            await start_worker(stack, open_pool, workload)
        yield 2 + ADDED_WORKER_COUNT


def create_start_rows(name, description, workload, goal):
    title = f"a new worker's first result with {description}"
    same_visit = for_each(partial(time_added_workers, workload), CONTESTANTS)
    later_visit = for_each(partial(time_first_worker, workload), CONTESTANTS)
    return [
        Row(name, "browser", title, "ms", same_visit, goal, on_disk=True),
        Row(f"{name}-later", "browser", f"{title}, on a later visit", "ms", later_visit, goal, visit="later"),
    ]


def create_memory_row(name, description, workload, budget=None):
    title = f"memory for each worker {description}"
    trials = for_each(partial(add_workers, workload), CONTESTANTS)
    second = f"{title}, before garbage collection", "MB"
    return Row(
        name, "browser", title, "MB", trials, repeat=False, budget=budget, second=second, measures_memory=True
    )


ROWS = [
    *create_start_rows("start-sympy", "numpy and sympy", NUMPY_AND_SYMPY, 5),
    *create_start_rows("start-numpy", "numpy", NUMPY, 4),
    Row(
        "start-numpy-later-workers-only",
        "browser",
        "a new worker's first result with numpy in workers only, on a later visit",
        "ms",
        for_each(partial(time_first_worker, NUMPY, is_loaded_in_page=False), CONTESTANTS),
        4,
        visit="later",
    ),
    create_memory_row("memory-numpy", "with numpy", NUMPY, MEMORY_BUDGET_MB),
    create_memory_row("memory-plain", "without packages", NO_PACKAGES),
]
