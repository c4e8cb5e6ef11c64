"""What makes one suite run on both runtimes. This file is loaded on CPython and inside Pyodide."""

import asyncio
import contextlib
import gc
import inspect
import sys
import time

import pytest

from waiting import CAN_BLOCK, IN_BROWSER, start_test, unfinished

SECONDS_FOR_WORKERS_TO_END = 3

if IN_BROWSER:
    from live_web_workers import kill, live_workers
else:
    from live_processes import kill, live_workers

with contextlib.suppress(ModuleNotFoundError):  # a page loads Hypothesis only for files that import it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    if IN_BROWSER:  # pytest-timeout needs signals or threads, so pytest_pyfunc_call stands in for it
        parser.addini("timeout", "seconds that an async test may take")


def pytest_configure(config):
    if IN_BROWSER:
        config.addinivalue_line("markers", "timeout(seconds): how long an async test may take")


def pytest_collection_modifyitems(config, items):
    unfit = {"cpython_only" if IN_BROWSER else "browser_only", "without_jspi" if CAN_BLOCK else "blocks"}
    if sys.platform == "win32":
        unfit.add("not_under_wine")
    left_out = [item for item in items if any(map(item.get_closest_marker, unfit))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run `async def` tests. The usual plugins for that fail inside Pyodide."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    asyncio.run(start_test(pyfuncitem))
    return True


@pytest.fixture(scope="session")
def postgres_server():
    """Shared between tests, each of which uses a schema of its own. Its commits are not synced."""
    from tools.postgres_server import PostgresServer

    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture(autouse=True)
def no_leftover_workers():
    earlier = live_workers()
    yield
    if not CAN_BLOCK:
        unfinished.append(check_for_leftovers(earlier))
    elif live_workers() - earlier:
        asyncio.run(check_for_leftovers(earlier))


async def check_for_leftovers(earlier):
    if live_workers() - earlier:
        gc.collect()
    deadline = time.monotonic() + SECONDS_FOR_WORKERS_TO_END
    while (leftovers := live_workers() - earlier) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for worker in leftovers:
        kill(worker)
    if leftovers:
        pytest.fail(f"The test left workers running: {leftovers}", pytrace=False)
